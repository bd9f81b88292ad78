"""The argument types of the ops in `interface.py`, and the limits that all their implementations share.

In shapes, T is the step's tokens, H the hidden size, D the head size, E the experts and K the routes per token. The
residual stream and the outputs of dense matrices are float32, a matrix's input is BF16, and indices are int32.
"""

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

# The type of queries, keys and values; conversions to it saturate. It is not BF16, because rounding keys to BF16 was
# the largest error in the real Granite model.
KV_DTYPE = torch.float16
PAGE_TOKENS = 32
PAGE_UNIT = 128  # page tables hold offsets in units of this many elements, so that int32 spans any GPU's memory
FP8_SCALES = 2.0**-14, 2.0**15  # the smallest and the largest scale of an FP8 KV entry; see `KvPages`
MAX_HEAD_DIM = 512
MAX_HEAD_GROUP = 64  # query heads per KV head
DELTA_HEAD_DIMS = (16, 32, 64, 128)
DELTA_CHUNK_TOKENS = 64


@dataclass(frozen=True)
class Batch:
    """The device form of a step: its tokens, sequence after sequence.

    The first `decode_sequences` take the decode kernels, whose result for a token is the same in any step of a few
    tokens. In a decode step that is every sequence, with up to 8 tokens and no snapshot. In a
    prefill step it is the sequences of one token, which come first.

    A CUDA graph's batch is padded with tokens whose position is -1 and whose id and row are 0. In decode, they form
    sequences of their own. After a prompt they lie past `starts[-1]`, and ops may leave their outputs unwritten.

    A batch that `has_drafts` leaves recurrent state as it is. Once the drafts have been judged, `delta_net` and
    `keep_recent` run again on the same inputs without that flag, and with position -1 for each rejected token.
    """

    ids: Tensor  # [T]; until `resolve_batch` has run, a sequence's first id is -1 if only the device knows that token
    positions: Tensor  # [T], the token's position in its sequence's KV cache; -1 is padding
    rope_positions: Tensor  # [T], the position by which RoPE rotates the token
    rows: Tensor  # [T], the sequence's state row, which indexes the page tables and the recurrent state
    starts: Tensor  # [sequences + 1], where each sequence starts among the tokens
    snapshot_rows: Tensor  # [T]; unless -1, a state row that gets a copy of the recurrent state after this token
    decode_sequences: int
    decode_tokens: int  # the tokens of those sequences
    max_query_len: int
    has_drafts: bool = False

    @property
    def sequences(self) -> int:
        return len(self.starts) - 1

    @property
    def has_prompts(self) -> bool:
        return self.decode_sequences < self.sequences

    @property
    def max_decode_query_len(self) -> int:
        return self.max_query_len if self.decode_tokens > self.decode_sequences else 1


@dataclass(frozen=True)
class KvPages:
    """One layer's view of the paged KV cache. A KV entry is one cached vector of D elements.

    The layer's part of a page is [keys or values, heads, PAGE_TOKENS, D]. With `fp8`, the elements are E4M3 codes, and
    one FP16 scale per entry follows them. An element's value is code / 256 * scale, because a code's bits can then be
    read as an FP16 number. Each scale is chosen so that the entry's largest code is 448.

    With `latent`, the keys also serve as the values. A compressed entry stands for `tokens_per_entry` tokens, and lies
    in the page of the last of them.
    """

    memory: Tensor  # starts at this layer's part of the page whose offset is zero
    table: Tensor  # [state rows, pages]: each page's offset in `memory`, in PAGE_UNITs
    heads: int
    dim: int
    window: int = 0  # unless 0, a token sees this many keys, its own included, and earlier pages may be freed
    fp8: bool = False
    latent: bool = False
    tokens_per_entry: int = 1

    @property
    def head_entries(self) -> int:
        """The number of entries that one head has in a page."""
        return max(1, PAGE_TOKENS // self.tokens_per_entry)

    @property
    def page_entries(self) -> int:
        return (1 if self.latent else 2) * self.heads * self.head_entries


@dataclass(frozen=True)
class Rotary:
    """RoPE over a head's first R columns, in which column i is paired with column i + R/2."""

    inverse_frequencies: Tensor  # [R/2]
    magnitude: float = 1.0


@dataclass(frozen=True)
class QkNorm:
    """The RMS norms of queries and keys, either over each head (weights are [D]) or over the whole projection."""

    q: Tensor
    k: Tensor
    per_head: bool
    eps: float
    v: Tensor | None = None


class Score(IntEnum):
    """The function that turns a router's logits into scores."""

    SOFTMAX = 0
    SIGMOID = 1
    SQRT_SOFTPLUS = 2


@dataclass(frozen=True)
class Scoring:
    """How a router chooses and weighs experts, where a plain softmax is not enough.

    A route's weight is its expert's score, divided by the sum of the chosen scores if `renormalise`, times the expert's
    scale.
    """

    score: Score
    renormalise: bool
    scales: Tensor  # [E]
    bias: Tensor | None = None  # [E]; added to the scores when experts are chosen, but not to the weights
    groups: int = 1  # groups of consecutive experts, each ranked by the sum of its two best scores
    kept_groups: int = 1
    by_token: Tensor | None = None  # [vocabulary, K]: a fixed choice of experts for each token id


@dataclass(frozen=True)
class DeltaShape:
    """The sizes of a Gated DeltaNet, and the layouts that follow from them.

    A token's projections are its queries, keys and values (together, the convolution's channels), then its output
    gates, then each value head's beta logit, then each value head's decay logit.

    A sequence's recurrent state is float32: the state matrices, [value heads, value_dim, key_dim], then the
    convolution's tail of recent inputs, [taps - 1, channels]. Position p is in row p % (taps - 1) of the tail, so that
    a new token moves no older one.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    tiled: bool = False  # value head i reads key head i % key_heads, rather than key head i // (heads per key head)
    sigmoid_gate: bool = False  # the output gate is a sigmoid instead of SiLU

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
        """The GPU scratch per prompt token: FP16 channels and readouts, and each head's rows of the chunk matrices."""
        return 2 * (self.channels + self.value_width) + self.value_heads * (4 * DELTA_CHUNK_TOKENS + 4)


@dataclass(frozen=True)
class DeltaRule:
    """A Gated DeltaNet's small weights. A head's state decays by exp(-rate * softplus(logit + bias)) per token."""

    shape: DeltaShape
    filters: Tensor  # [taps, channels], the oldest tap first
    rates: Tensor  # [value heads]
    biases: Tensor  # [value heads]
    norm: Tensor  # [value_dim]
    eps: float


@dataclass(frozen=True)
class Slots:
    """Expert records that the device can read. Slot i starts at memory[offsets[i]]."""

    memory: Tensor  # uint8
    offsets: Tensor  # int64


@dataclass(frozen=True)
class Routed:
    """A layer's tokens, with the experts that they are routed to."""

    x: Tensor  # [T, H]
    routes: Tensor  # [T, K]: expert ids, or slots once the experts are placed; -1 is no route
    weights: Tensor  # [T, K], float32
    weight_on_input: bool = False  # expert(weight * x) rather than weight * expert(x)
    share: Tensor | None = None  # (route, first, end): routes with that value run only slices first:end of their expert


@dataclass(frozen=True)
class Workspace:
    """The device memory that `Kernels.check` may overwrite, because no request has used it yet."""

    pool: Tensor  # uint8: the KV pages
    has_cache: bool  # whether `Kernels.experts` is given the slots of an empty cache, rather than the model's weights
