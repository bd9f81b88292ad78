"""The ops that layers are built from, and their arguments.

Shapes use T tokens, H the hidden size, D a head's size, E experts and K routes per token. The residual stream and
the outputs of dense matrices are float32; what a matrix reads is BF16; indices are int32.
No op waits for the device, and each can be captured in a graph.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from stoker.formats import Activation, ExpertLayout, Matrix
from stoker.kernels.mailbox import Mailbox
from stoker.kernels.placement import CacheTables, Demand, Placement
from stoker.kernels.tables import Shape, Table, Target

if TYPE_CHECKING:  # they build on this module
    from stoker.kernels.lines.ops import LineOps
    from stoker.kernels.ngrams.ops import NgramOps
    from stoker.kernels.streams.ops import StreamOps

# Of queries, keys and values, which saturate. Rounding its keys to BF16 is the largest error in real Granite.
KV_DTYPE = torch.float16
PAGE_TOKENS = 32
PAGE_UNIT = 128  # page tables hold offsets in units of this many elements, so that int32 spans any card
FP8_SCALES = 2.0**-14, 2.0**15  # the least and the greatest; see `KvPages`
MAX_HEAD_DIM = 512
MAX_HEAD_GROUP = 64  # query heads per KV head
DELTA_HEAD_DIMS = (16, 32, 64, 128)
DELTA_CHUNK_TOKENS = 64


@dataclass(frozen=True)
class Batch:
    """The device form of a step: its tokens, sequence after sequence. Sequences of one token come first.

    A CUDA graph's batch is padded with tokens whose position is -1 and whose id and row are 0. In decode, each of them
    is a sequence of its own. After a prompt they lie past `starts[-1]`, and ops may leave their outputs unwritten.
    """

    ids: Tensor  # [T]; until `resolve_batch` has run, a sequence's first id is -1 if only the device knows that token
    positions: Tensor  # [T], the token's position in its sequence's KV cache; -1 is padding
    rope_positions: Tensor  # [T], the position by which RoPE rotates the token
    rows: Tensor  # [T], the sequence's state row, which indexes the page tables and the recurrent state
    starts: Tensor  # [sequences + 1], where each sequence starts among the tokens
    snapshot_rows: Tensor  # [T]; unless -1, a state row that gets a copy of the recurrent state after this token
    single_token_sequences: int
    max_query_len: int

    @property
    def sequences(self) -> int:
        return len(self.starts) - 1


@dataclass(frozen=True)
class KvPages:
    """One layer's view of the KV pool. Its part of a page is [keys or values, heads, PAGE_TOKENS, D].

    With `fp8` those are E4M3 bytes, and an FP16 scale for each D of them follows. An entry stands for
    code / 256 * scale, since a code's bits are then an FP16 number's, and a scale makes the largest code 448.

    `latent` keys are their own values. If a line stands for `every` so many tokens, it is in the page of the last.
    """

    memory: Tensor  # starting at this layer's part of the page at offset zero
    table: Tensor  # [rows, pages], offsets
    heads: int
    dim: int
    window: int = 0  # unless 0, a token sees this many keys, its own included, and earlier pages may be gone
    fp8: bool = False
    latent: bool = False
    every: int = 1

    @property
    def head_lines(self) -> int:
        return max(1, PAGE_TOKENS // self.every)

    @property
    def page_lines(self) -> int:
        return (1 if self.latent else 2) * self.heads * self.head_lines


@dataclass(frozen=True)
class Rotary:
    """Of a head's first R columns, column i turns with column i + R/2. The others stay as they are."""

    inverse_frequencies: Tensor  # [R/2]
    magnitude: float = 1.0


@dataclass(frozen=True)
class QkNorm:
    """An RMS norm over each head (weights are [D]) or over the whole projection."""

    q: Tensor
    k: Tensor
    per_head: bool
    eps: float
    v: Tensor | None = None


class Score(IntEnum):
    SOFTMAX = 0
    SIGMOID = 1
    SQRT_SOFTPLUS = 2


@dataclass(frozen=True)
class Scoring:
    """A route's weight is its expert's score, perhaps over the sum of the chosen ones, times the expert's scale."""

    score: Score
    renormalise: bool
    scales: Tensor  # [E]
    bias: Tensor | None = None  # [E]; it is added to the scores only to choose
    groups: int = 1  # of neighbouring experts, each ranked by the sum of its best two
    kept_groups: int = 1
    by_token: Tensor | None = None  # [vocabulary, K]: the choice itself


@dataclass(frozen=True)
class DeltaShape:
    """A Gated DeltaNet's sizes.

    A token's projections are its queries, keys and values (the convolution's channels), then its output gates, then
    each value head's logit of writing and each one's of forgetting.

    A sequence's slot is float32: the state, [value heads, value_dim, key_dim], then the convolution's last inputs,
    [taps - 1, channels]. Position p is in row p % (taps - 1) of those, so that a new token moves no other.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    tiled: bool = False  # value heads take the key heads in turn, rather than in runs
    sigmoid_gate: bool = False  # of the output, in place of SiLU

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_width + self.value_width

    @property
    def projections(self) -> int:
        return self.channels + self.value_width + 2 * self.value_heads

    @property
    def state_floats(self) -> int:
        return self.value_width * self.key_dim

    @property
    def recurrent_floats(self) -> int:
        return self.state_floats + (self.taps - 1) * self.channels

    @property
    def scratch_bytes(self) -> int:
        """Per token of a prompt, on a GPU: FP16 channels and readings, and each head's part of its chunk's matrices."""
        return 2 * (self.channels + self.value_width) + self.value_heads * (4 * DELTA_CHUNK_TOKENS + 4)


@dataclass(frozen=True)
class DeltaRule:
    """A Gated DeltaNet's small weights. A head's state fades by exp(-rate * softplus(logit + bias)) per token."""

    shape: DeltaShape
    filters: Tensor  # [taps, channels], the oldest tap first
    rates: Tensor  # [value heads]
    biases: Tensor  # [value heads]
    norm: Tensor  # [value_dim]
    eps: float


@dataclass(frozen=True)
class Slots:
    """Expert records in reach of the device: slot i starts at memory[offsets[i]]."""

    memory: Tensor  # uint8
    offsets: Tensor  # int64


@dataclass(frozen=True)
class Routed:
    """A layer's tokens on their way to experts."""

    x: Tensor  # [T, H]
    routes: Tensor  # [T, K]: expert ids, or slots once they are placed; -1 goes nowhere
    weights: Tensor  # [T, K], float32
    weight_on_input: bool = False  # expert(weight * x) rather than weight * expert(x)
    share: Tensor | None = None  # (route, first, end): routes of that value run only those slices of their expert


@dataclass(frozen=True)
class Workspace:
    """The device memory that `Kernels.check` may overwrite, since no request has used it yet."""

    pool: Tensor  # uint8: the KV pages
    has_cache: bool  # whether the slots that `experts` is given are an empty cache's, and not the model's weights


class Kernels(Protocol):
    target: Target
    tables: dict[ExpertLayout, Table]  # for `group_routes` and `experts`; a graph keeps what it was captured with

    @property
    def lines(self) -> "LineOps": ...

    @property
    def streams(self) -> "StreamOps": ...

    @property
    def ngrams(self) -> "NgramOps": ...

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

    def delta_net(self, projected: Tensor, batch: Batch, slots: Tensor, rule: DeltaRule) -> Tensor:
        """All of a Gated DeltaNet between its matrices: convolution, recurrence and gated norm. [T, value_width] BF16.

        It advances the sequences' rows of `slots`. One at position 0 starts from zeros, whatever its row holds.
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
        how: Scoring,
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
