"""The ops that layers are built from, and their arguments.

Shapes use T tokens, H the hidden size, D a head's size, E experts and K routes per token. The residual stream and
the outputs of dense matrices are float32; what a matrix reads is BF16; indices are int32.
No op waits for the device, and each can be captured in a graph.
"""

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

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

    `latent` keys are their own values. If a line stands for `tokens_per_entry` so many tokens, it is in the page of the last.
    """

    memory: Tensor  # starting at this layer's part of the page at offset zero
    table: Tensor  # [rows, pages], offsets
    heads: int
    dim: int
    window: int = 0  # unless 0, a token sees this many keys, its own included, and earlier pages may be gone
    fp8: bool = False
    latent: bool = False
    tokens_per_entry: int = 1

    @property
    def head_entries(self) -> int:
        return max(1, PAGE_TOKENS // self.tokens_per_entry)

    @property
    def page_entries(self) -> int:
        return (1 if self.latent else 2) * self.heads * self.head_entries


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
