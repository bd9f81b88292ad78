"""The arguments and the interface of the n-gram ops.

Each op's `recent` is the ring in which `LatentOps.keep_recent` has saved the first tensor that the op returns.
"""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from stoker.kernels.ops import Batch


@dataclass(frozen=True)
class Hashing:
    """How a token's n-grams are hashed to rows of the table.

    Equally many heads hash the last two tokens, the last three, and so on. No n-gram reaches back past an `end_id`.
    """

    end_id: int
    multipliers: Tensor  # int64, indexed by how many tokens back
    sizes: Tensor  # each head's number of rows
    offsets: Tensor  # each head's first row


@dataclass(frozen=True)
class Injection:
    """The weights with which an n-gram embedding is added to the residual streams.

    Each stream adds the value, gated by how well the stream agrees with its key. It then adds the SiLU of a causal
    convolution over those gated values.
    """

    agreement: Tensor  # [N, H]: weighs the elementwise product of a normed stream and its normed key
    norm: Tensor  # [N, H], the RMS norm of the convolution's inputs
    filters: Tensor  # [taps, N * H], the newest tap first
    spacing: int  # the convolution's dilation, in tokens
    eps: float


class NgramOps(Protocol):
    def find_rows(self, batch: Batch, recent: Tensor, hashing: Hashing) -> tuple[Tensor, Tensor]:
        """Returns the token ids as [T, 1] in float32, which holds them exactly, and their table rows as [T, heads]."""

    def inject(self, streams: Tensor, projected: Tensor, batch: Batch, recent: Tensor, injection: Injection) -> Tensor:
        """Adds to the streams, and returns the convolution's inputs. `projected` is N keys and a value per token."""
