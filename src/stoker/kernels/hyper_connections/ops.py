"""What those ops compute. The streams are [T, N, H] in float32.

A block reads one mix of them. Its output goes back by `weights`, [T, 1 or 1 + N, N]: stream i gets weights[0, i] of
the output and, if there are more rows, weights[1 + j, i] of stream j in place of what it held.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from stoker.formats import Matrix


@dataclass(frozen=True)
class Blending:
    """A token's logits are N for reading and, unless the streams end there, N for writing and N * N for mixing."""

    scales: Tensor  # for each logit
    biases: Tensor
    rounds: int  # of Sinkhorn's, which bring the mixing's rows and columns to sums of one
    eps: float


class HyperConnectionOps(Protocol):
    def blend(self, streams: Tensor, logits: Tensor, blending: Blending) -> tuple[Tensor, Tensor]:
        """The streams' sum by sigmoid(logit) + eps, in float32, and the weights, which are not written at the end."""

    def squeeze(self, projected: Tensor, rank: int, count: int) -> tuple[Tensor, Tensor]:
        """Of `projected` / count: silu of the first `rank` columns in BF16, and 2 * sigmoid of the rest as weights."""

    def gate(self, normed: Tensor, logits: Tensor) -> Tensor:
        """The mean over the streams of normed * sigmoid(logits), in BF16."""

    def mix_token(
        self, streams: Tensor, norm: Tensor, eps: float, matrices: Sequence[Matrix]
    ) -> tuple[Tensor, Tensor] | None:
        """An RMS norm, the first matrix, `squeeze`, the last matrix and `gate` at once: the mix and the weights.

        None where it would be no faster than they are.
        """

    def update(self, streams: Tensor, out: Tensor, weights: Tensor) -> None:
        """It also clears `out` for the next block to add to, which saves a launch."""
