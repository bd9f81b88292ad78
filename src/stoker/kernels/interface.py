"""The ops that layers are built from. `ops.py` defines their arguments and the letters that shapes use.

No op waits for the device unless it says so, and each can be captured in a CUDA graph.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor

from stoker.formats import Activation, ExpertLayout, Matrix
from stoker.kernels.hyper_connections.ops import HyperConnectionOps
from stoker.kernels.latent.ops import LatentOps
from stoker.kernels.mailbox import Mailbox
from stoker.kernels.ngrams.ops import NgramOps
from stoker.kernels.ops import Batch, DeltaRule, KvPages, QkNorm, Rotary, Routed, Scoring, Slots, Workspace
from stoker.kernels.placement import CacheTables, Demand, Placement
from stoker.kernels.tables import Shape, Table, Target


class Kernels(Protocol):
    target: Target
    tables: dict[ExpertLayout, Table]  # for `group_routes` and `experts`; a graph keeps what it was captured with

    @property
    def latent(self) -> LatentOps: ...

    @property
    def hyper_connections(self) -> HyperConnectionOps: ...

    @property
    def ngrams(self) -> NgramOps: ...

    def check_table(self, shape: Shape, table: Table) -> None:
        """Raises ValueError if this device cannot run all of it."""

    def resolve_batch(self, batch: Batch, last_tokens: Tensor, lengths: Tensor) -> None:
        """Fills in, in place, what the host did not know when it packed the batch. It runs before the forward pass.

        `last_tokens` and `lengths` are [state rows]. If a sequence's first id is -1, that id becomes last_tokens[row],
        and both kinds of its positions are shifted alike so that `positions` starts at lengths[row]. Then lengths[row]
        becomes each sequence's last position + 1. Empty sequences and padding are skipped.
        """

    def embed(self, table: Matrix, ids: Tensor, scale: float) -> Tensor:
        """Returns scale * the table's rows at `ids`, in float32. The members of a stack count as one long table."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Over the last dimension. `weight` is [H], or [N, H] for an `x` of [T, N, H]."""

    def add_normed(self, x: Tensor, weight: Tensor, eps: float, plus: Tensor | None, scale: float) -> None:
        """Replaces `x` by scale * (its norm + plus)."""

    def linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, bias: Tensor | None, scale: float, accumulate: bool
    ) -> None:
        """Writes or adds scale * (x · matrixᵀ + bias) to `out`, which may be some columns of a wider tensor."""

    def stacked_linear(self, x: Tensor, stack: Matrix, out: Tensor) -> None:
        """out[t, i] = x[t, i] · stack[i]ᵀ, in FP16 or BF16. Each may be the first columns of a wider tensor."""

    def gated(
        self, x: Tensor, gate: Matrix, up: Matrix, logits: Tensor | None, activation: Activation = Activation()
    ) -> Tensor:
        """The first half of a dense MLP, in BF16: activation(x · gateᵀ, x · upᵀ) * sigmoid(logits).

        `logits` is [T], and may be a column of a wider tensor.
        """

    def rope_store(self, qkv: Tensor, batch: Batch, kv: KvPages, rotary: Rotary, norm: QkNorm | None) -> Tensor:
        """Normalises and turns queries and keys, stores keys and values, and returns the queries, [T, heads, D].

        `qkv` may be some columns of a wider tensor.
        """

    def attention(
        self,
        queries: Tensor,
        batch: Batch,
        kv: KvPages,
        scale: float,
        sinks: Tensor | None = None,
        gates: Tensor | None = None,
    ) -> Tensor:
        """Causal attention times sigmoid(gates), [T, heads * D]. Padding gives zeros.

        A head's sink is one more score in its softmax, without a value. `gates` may be some columns of a wider tensor.
        """

    def delta_net(self, projected: Tensor, batch: Batch, recurrent: Tensor, rule: DeltaRule) -> Tensor:
        """All of a Gated DeltaNet between its matrices: convolution, recurrence and gated norm. [T, value_width] BF16.

        It advances the sequences' rows of `recurrent`. One at position 0 starts from zeros, whatever its row holds.
        Padding touches no row, and gives zeros. A token with a checkpoint is in a sequence of several, and the next
        position is a multiple of DELTA_CHUNK_TOKENS.
        """

    def route(
        self, logits: Tensor, batch: Batch, top_k: int, renormalise: bool, forced: Tensor | None, log: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The top experts, best first, and their softmax weights. Padding goes nowhere.

        `logits` may be the first columns of a wider tensor. Row t of `forced`, [T or more, K], replaces token t's
        choice once it is made. The first rows of `log` get a copy of the routes.
        """

    def route_scored(
        self,
        logits: Tensor,
        batch: Batch,
        top_k: int,
        scoring: Scoring,
        forced: Tensor | None,
        log: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """As `route`, by another rule. Of equal experts or groups, the lower wins."""

    def group_routes(self, routes: Tensor, layout: ExpertLayout, experts: int) -> Tensor | None:
        """Whatever `experts` needs to know of which routes share an expert. It holds after routes become slots."""

    def experts(self, routed: Routed, layout: ExpertLayout, slots: Slots, groups: Tensor | None, out: Tensor) -> None:
        """Writes each route's weighted output to its row of `out`, [T, K, H] BF16. Slot -1 leaves the row alone.

        A share is honoured only without `groups`. A GPU's starts at the first slice, as a fetch does.
        """

    def combine(
        self, rows: Tensor, routes: Tensor, host: tuple[Mailbox, Tensor] | None, residual: Tensor, scale: float
    ) -> None:
        """Adds scale * the sum of each token's rows to `residual`. The sum is in route order, wherever a row was made.

        Routes that are not -1 take their row from `rows`. `host` is a mailbox and the routes that were posted to
        it; those rows are waited for and added from its answer.
        """

    def assign(self, tables: CacheTables, demand: Demand, record_bytes: int) -> Placement:
        """Decides where each routed expert runs, and updates the cache's tables. `placement.py` has the rules."""

    def fetch(self, placement: Placement, addresses: Tensor, slots: Slots, record_bytes: int) -> None:
        """Copies the placement's fetches from `addresses[expert]` to slots."""

    def promote(self, placement: Placement, addresses: Tensor, slots: Slots) -> None:
        """Copies the placement's part of a promotion, which may be an earlier layer's: `addresses` is [layers, E]."""

    def gather(self, memory: Tensor, extents: Tensor, staging: Tensor) -> None:
        """Copies parts of the device's `memory` to pinned `staging`. Any thread may call it.

        `extents` is pinned too: [N, 3] int64, each an offset there, an offset here and bytes, all multiples of 16.
        """

    def scatter(self, memory: Tensor, extents: Tensor, staging: Tensor) -> None:
        """The reverse of `gather`."""

    def add_clock(self, counters: Tensor, placement: Placement, weight: int) -> None:
        """Adds weight * the time now to a layer's WAITED_NS, if the placement has a miss. The sum may wrap."""

    def address_of(self, host: Tensor) -> int:
        """Where the device's kernels find this pinned memory. It waits for the device."""

    def post(self, mailbox: Mailbox, layer: int, routed: Routed, needed: Tensor | None) -> None:
        """Hands the routes to the CPU, unless `needed` holds zero."""

    def await_answer(self, mailbox: Mailbox) -> None:
        """Holds the device until the CPU has answered the last post, or has failed."""

    def in_torch(self, work: Callable[[], object]) -> None:
        """Runs torch ops, in a graph too. They write to tensors made before, and no shape may depend on a value."""

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Records the ops that `work` calls, without running them, and returns their replay."""

    def compiling(self, rehearsal: Callable[[], None]) -> AbstractContextManager[None]:
        """While its block runs, compiles the ops that `rehearsal` calls, if they need that. None of them is run."""

    def check(self, rehearsal: Callable[[], None], workspace: Workspace) -> None:
        """Compares the ops that `rehearsal` calls with their references, if they were compiled on this machine.

        It replaces a wrong tile, and raises StokerError for a kernel that it cannot mend.
        """
