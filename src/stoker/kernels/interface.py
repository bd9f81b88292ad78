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
from stoker.kernels.placement import CacheTables, Demand, Placement, Source
from stoker.kernels.tables import Shape, Table, Target


class Kernels(Protocol):
    """The ops of one device. `CpuKernels` and `GpuKernels` implement this protocol."""

    target: Target
    # Tuned tiles for `group_routes` and `experts`; a graph keeps those it was captured with.
    tables: dict[ExpertLayout, Table]

    @property
    def latent(self) -> LatentOps: ...

    @property
    def hyper_connections(self) -> HyperConnectionOps: ...

    @property
    def ngrams(self) -> NgramOps: ...

    def check_table(self, shape: Shape, table: Table) -> None:
        """Raises ValueError if this device cannot run every entry of the tuning table."""

    def resolve_batch(self, batch: Batch, last_tokens: Tensor, lengths: Tensor) -> None:
        """Fills in, in place, what the host did not know when it packed the batch. It runs before the forward pass.

        `last_tokens` and `lengths` are [state rows]. If a sequence's first id is -1, that id becomes last_tokens[row],
        and both kinds of its positions are shifted alike so that `positions` starts at lengths[row]. Then lengths[row]
        becomes each sequence's last position + 1. Empty sequences and padding are skipped.
        """

    def embed(self, table: Matrix, ids: Tensor, scale: float) -> Tensor:
        """Returns scale * the table's rows at `ids`, in float32. The members of a stack count as one long table."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Normalises `x` over its last dimension. `weight` is [H], or [N, H] for an `x` of [T, N, H]."""

    def add_normed(self, x: Tensor, weight: Tensor, eps: float, plus: Tensor | None, scale: float) -> None:
        """Replaces `x` by scale * (rms_norm(x) + plus)."""

    def linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, bias: Tensor | None, scale: float, accumulate: bool
    ) -> None:
        """Writes or adds scale * (x · matrixᵀ + bias) to `out`, which may be some columns of a wider tensor."""

    def stacked_linear(self, x: Tensor, stack: Matrix, out: Tensor) -> None:
        """Writes out[t, i] = x[t, i] · stack[i]ᵀ, in FP16 or BF16.

        `x` and `out` may be the first columns of wider tensors.
        """

    def gated(
        self, x: Tensor, gate: Matrix, up: Matrix, logits: Tensor | None, activation: Activation = Activation()
    ) -> Tensor:
        """Returns the first half of a dense MLP, in BF16: activation(x · gateᵀ, x · upᵀ) * sigmoid(logits).

        `logits` is [T], and may be a column of a wider tensor.
        """

    def rope_store(self, qkv: Tensor, batch: Batch, kv: KvPages, rotary: Rotary, norm: QkNorm | None) -> Tensor:
        """Applies the norm and RoPE to queries and keys, stores keys and values, and returns the queries.

        The queries are [T, heads, D]. `qkv` may be some columns of a wider tensor.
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
        """Returns causal attention times sigmoid(gates), as [T, heads * D]. A padding sequence gives zeros.

        A head's sink is an extra score in its softmax that has no value. `gates` may be some columns of a wider tensor.
        """

    def delta_net(self, projected: Tensor, batch: Batch, recurrent: Tensor, rule: DeltaRule) -> Tensor:
        """Runs a Gated DeltaNet's convolution, recurrence and gated norm, and returns [T, value_width] in BF16.

        The op advances each sequence's row of `recurrent`, unless the batch has drafts. A sequence at position 0 starts
        from zeros, whatever its row holds. A padding sequence, or padding at the end of a decode sequence, touches no
        row and gives zeros. A token may have a snapshot row only if its sequence has several tokens and the next
        position is a multiple of DELTA_CHUNK_TOKENS.
        """

    def route(
        self, logits: Tensor, batch: Batch, top_k: int, renormalise: bool, forced: Tensor | None, log: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns each token's top experts, best first, and their softmax weights. Padding gets routes of -1.

        `logits` may be the first columns of a wider tensor. Row t of `forced`, [T or more, K], replaces token t's
        experts but not its weights. The first T rows of `log` get a copy of the routes.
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
        """Works as `route` does, but by the rule in `scoring`. Ties between experts or groups go to the lower index."""

    def group_routes(self, routes: Tensor, layout: ExpertLayout, experts: int) -> Tensor | None:
        """Groups the routes by expert, if `experts` needs that. The result stays valid once routes become slots."""

    def experts(self, routed: Routed, layout: ExpertLayout, slots: Slots, groups: Tensor | None, out: Tensor) -> None:
        """Writes each route's weighted output to its row of `out`, [T, K, H] BF16. Slot -1 leaves the row alone.

        `routed.share` applies only without `groups`. On a GPU, the share must start at the first slice, as a fetch
        does.
        """

    def combine(
        self, rows: Tensor, routes: Tensor, host: tuple[Mailbox, Tensor] | None, residual: Tensor, scale: float
    ) -> None:
        """Adds scale * the sum of each token's rows to `residual`, in route order whichever side computed a row.

        A route that is not -1 takes its row from `rows`. `host` is a mailbox and the routes that were posted to it. The
        op waits for the mailbox's answer, and adds those routes' rows from there.
        """

    def assign(self, tables: CacheTables, demand: Demand, record_bytes: int) -> Placement:
        """Decides where each routed expert runs, and updates the cache's tables. `placement.py` has the rules."""

    def fetch(self, placement: Placement, addresses: Tensor, slots: Slots, record_bytes: int, source: Source) -> None:
        """Copies the placement's fetches to their slots."""

    def promote(self, placement: Placement, addresses: Tensor, slots: Slots) -> None:
        """Copies this placement's part of a promoted expert.

        That expert may be an earlier layer's, so `addresses` is [layers, E].
        """

    def gather(self, memory: Tensor, extents: Tensor, staging: Tensor) -> None:
        """Copies parts of the device's `memory` to pinned `staging`. Any thread may call this op.

        `extents` is pinned too, and is [N, 3] int64: an offset in `memory`, an offset in `staging` and a length. All
        three are in bytes, and multiples of 16.
        """

    def scatter(self, memory: Tensor, extents: Tensor, staging: Tensor) -> None:
        """Copies parts of `staging` to `memory`, with `extents` as for `gather`. They may be on the device too."""

    def add_clock(self, counters: Tensor, placement: Placement, weight: int) -> None:
        """Adds weight * the time to a layer's WAITED_NS counter, if the placement has a miss. The sum may wrap."""

    def address_of(self, host: Tensor) -> int:
        """Returns the address at which kernels find this pinned memory. This op waits for the device."""

    def post(self, mailbox: Mailbox, layer: int, routed: Routed, needed: Tensor | None) -> None:
        """Hands the routes to the CPU threads through the mailbox, unless `needed` holds zero."""

    def await_answer(self, mailbox: Mailbox) -> None:
        """Makes the device wait until the CPU threads have answered the last post, or have failed."""

    def in_torch(self, work: Callable[[], object]) -> None:
        """Runs torch ops, also in a graph. They must write to existing tensors, and no shape may depend on a value."""

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Records the ops that `work` calls, without running them, and returns a function that replays them."""

    def compiling(self, rehearsal: Callable[[], None]) -> AbstractContextManager[None]:
        """Compiles the ops that `rehearsal` calls in the background, while the `with` block runs. No op is run."""

    def check(self, rehearsal: Callable[[], None], workspace: Workspace) -> None:
        """Compares the ops that `rehearsal` calls with their references, if they were compiled on this machine.

        A tile that gives wrong results is replaced. A kernel that cannot be mended that way raises StokerError.
        """
