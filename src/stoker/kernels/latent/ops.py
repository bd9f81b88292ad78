"""The arguments and the interface of the latent attention ops. Shapes and types are as in `kernels/ops.py`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from stoker.kernels.ops import Batch, KvPages, Rotary

MAX_LATENT_DIM = 576  # kMaxHeadDim in csrc/attention.cpp
SCORE_BYTES = 32 << 10  # the scratch that `select` takes for each token of a step, however long the context is


@dataclass(frozen=True)
class NormRope:
    """An RMS norm of a head's first `normed` columns, then RoPE on its columns from `first` on. Both are optional."""

    normed: int = 0
    weight: Tensor | None = None  # [normed]
    eps: float = 0.0
    rotary: Rotary | None = None
    first: int = 0
    interleaved: bool = False  # RoPE pairs adjacent columns, rather than the two halves


@dataclass(frozen=True)
class Pooling:
    """How each group of `tokens_per_entry` tokens is compressed into one KV entry.

    Without a `bias`, the entry is the mean of the tokens' values. With one, a token's inputs are its values and then as
    many logits, and a softmax over the group weighs each column. With `overlaps`, values and logits are twice as wide:
    a group takes the second halves from its own tokens, and the first halves from the previous group's.
    """

    dim: int
    tokens_per_entry: int
    overlaps: bool = False
    bias: Tensor | None = None  # [tokens_per_entry, logits per token], by a token's index in its group

    @property
    def tokens(self) -> int:
        """The number of tokens that contribute to one entry."""
        return self.tokens_per_entry * (1 + self.overlaps)

    @property
    def width(self) -> int:
        """The number of inputs per token."""
        return self.dim * (1 + self.overlaps) * (1 if self.bias is None else 2)


@dataclass(frozen=True)
class KeySet:
    """KV entries to attend to. A token sees the entries that are complete at its own position."""

    kv: KvPages
    selected: Tensor | None = None  # from `select`: a token sees only these blocks, and the block that is not yet full
    block: int = 1  # entries per block


class LatentOps(Protocol):
    def norm_rope(self, x: Tensor, batch: Batch, transform: NormRope, out: Tensor) -> None:
        """Writes the transformed `x`, [T, heads, D] in float32 or BF16, to `out`, in FP16 or BF16.

        Either tensor may be a part of a wider one.
        """

    def store(self, x: Tensor, batch: Batch, transform: NormRope, kv: KvPages) -> None:
        """Transforms and stores the rows of `x`, [T, D], whose tokens complete a KV entry.

        An entry is rotated by the RoPE position of its first token, which is rope_position + 1 - tokens_per_entry.
        """

    def pool(self, x: Tensor, batch: Batch, recent: Tensor, pooling: Pooling) -> Tensor:
        """Returns the pooled entries as [T, dim] in float32. Only the rows of tokens that end a group are written."""

    def keep_recent(self, x: Tensor, batch: Batch, recent: Tensor) -> None:
        """Saves each sequence's last rows of `x` in `recent`, for later steps and for its snapshots.

        `recent` is a ring of [state rows, R, the width of x], with position p at p % R. Call this op after the ops that
        read the ring.
        """

    def select(self, queries: Tensor, weights: Tensor | None, batch: Batch, kv: KvPages, top_k: int) -> Tensor:
        """Returns [T, top_k + 1]: each token's best `top_k` entries in ascending order, then how many it can see.

        An entry's score is the sum over heads of weight * relu(query · entry). A tie goes to the earlier entry. A token
        that sees at most `top_k` entries gets 0, 1, …, top_k.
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
        """Works as `Kernels.attention` does, with one softmax over one or two sets of keys.

        A latent entry's value is its first `value_dim` columns. The result is [T, heads, value_dim], and may be a part
        of a wider tensor.
        """
