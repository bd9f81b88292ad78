"""What those ops compute. `recent` is what `LatentOps.keep_recent` has kept of the first tensor that an op returns."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from stoker.kernels.ops import Batch


@dataclass(frozen=True)
class Hashing:
    """Equally many heads hash the last two tokens, the last three, and so on. None sees past the end of a text."""

    end_id: int
    multipliers: Tensor  # int64, by a token's age
    sizes: Tensor  # each head's rows
    offsets: Tensor  # and its first


@dataclass(frozen=True)
class Injection:
    """A stream takes as much of the value as it agrees with its key, and then the silu of a convolution over that."""

    agreement: Tensor  # [N, H]: weighs the products of a normed stream and its normed key
    norm: Tensor  # [N, H], of the convolution's inputs
    filters: Tensor  # [taps, N * H], the newest first
    spacing: int  # in tokens, between taps
    eps: float


class NgramOps(Protocol):
    def find_rows(self, batch: Batch, recent: Tensor, hashing: Hashing) -> tuple[Tensor, Tensor]:
        """The tokens' ids as [T, 1] in float32, which holds them exactly, and their rows as [T, heads]."""

    def inject(self, streams: Tensor, projected: Tensor, batch: Batch, recent: Tensor, injection: Injection) -> Tensor:
        """Adds to the streams, and returns the convolution's inputs. `projected` is N keys and a value for a token."""
