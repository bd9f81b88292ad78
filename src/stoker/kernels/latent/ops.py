"""What those ops compute. Shapes and types are as in `kernels/ops.py`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from stoker.kernels.ops import Batch, KvPages, Rotary

MAX_LATENT_DIM = 576  # kMaxHeadDim in csrc/attention.cpp
SCORE_BYTES = 32 << 10  # that `select` holds for each token of a step, however long the context is


@dataclass(frozen=True)
class NormRope:
    """What is done to a head: an RMS norm of its first `normed` columns, then a rotation of those from `first` on."""

    normed: int = 0
    weight: Tensor | None = None  # [normed]
    eps: float = 0.0
    rotary: Rotary | None = None
    first: int = 0
    interleaved: bool = False  # neighbouring columns turn together, rather than the two halves


@dataclass(frozen=True)
class Pooling:
    """How each `tokens_per_entry` tokens become one vector: as their mean or, with a `bias`, by a softmax in each column.

    A token's inputs are its values and then, with a bias, as many logits. With `overlaps` both are twice as wide, and
    a group takes the second halves from its own tokens and the first halves from those of the group before.
    """

    dim: int
    tokens_per_entry: int
    overlaps: bool = False
    bias: Tensor | None = None  # [every, the logits' width], by a token's place in its group

    @property
    def tokens(self) -> int:
        return self.tokens_per_entry * (1 + self.overlaps)

    @property
    def width(self) -> int:
        return self.dim * (1 + self.overlaps) * (1 if self.bias is None else 2)


@dataclass(frozen=True)
class KeySet:
    """Lines to attend to. A token sees those that are complete by its own position."""

    kv: KvPages
    selected: Tensor | None = None  # from `select`: only these blocks, and the one that is not yet full
    block: int = 1  # lines


class LatentOps(Protocol):
    def norm_rope(self, x: Tensor, batch: Batch, transform: NormRope, out: Tensor) -> None:
        """[T, heads, D] in float32 or BF16, to FP16 or BF16. Either may be a part of a wider tensor."""

    def store(self, x: Tensor, batch: Batch, transform: NormRope, kv: KvPages) -> None:
        """Keeps the rows of `x`, [T, D], whose tokens end a line. Each is turned as the line's first token."""

    def pool(self, x: Tensor, batch: Batch, recent: Tensor, pooling: Pooling) -> Tensor:
        """[T, dim] in float32. Only the rows of tokens that end a group are written."""

    def keep_recent(self, x: Tensor, batch: Batch, recent: Tensor) -> None:
        """Keeps each sequence's last rows of `x` for later steps, and for its checkpoints. Call it after their readers.

        `recent` is [rows, R, the width of x], and position p is at p % R.
        """

    def select(self, queries: Tensor, weights: Tensor | None, batch: Batch, kv: KvPages, top_k: int) -> Tensor:
        """[T, most + 1]: up to `top_k` of the lines that a token sees, in order, and then the number of all those.

        A line's score is the sum over heads of weight * relu(query · line). Of equal ones, the earlier wins.
        """

    def attend(
        self,
        queries: Tensor,
        batch: Batch,
        keys: Sequence[KeySet],
        scale: float,
        value_dim: int,
        sinks: Tensor | None = None,
        gates: Tensor | None = None,
    ) -> Tensor:
        """As `Kernels.attention`, with one softmax over one or two sets of keys. A latent line's value is its start.

        [T, heads, value_dim], perhaps as a part of a wider tensor.
        """
