"""The arguments and the interface of the hyper-connection ops. The N residual streams are [T, N, H] in float32.

A block reads one mix of the streams. Its output is written back by `weights`, [T, 1 or 1 + N, N]: stream i adds
weights[0, i] times the output. If there are more rows, stream i's old value is first replaced by the sum over j of
weights[1 + j, i] times stream j.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from stoker.formats import Matrix


@dataclass(frozen=True)
class Blending:
    """The constants of DeepSeek-V4's hyper-connections.

    A token has N logits for reading the streams. Except before the LM head, it also has N for writing back and N * N
    for mixing the streams with each other.
    """

    scales: Tensor  # one per logit, as are the biases
    biases: Tensor
    rounds: int  # Sinkhorn iterations, which make the mixing matrix's rows and columns sum to one
    eps: float


class HyperConnectionOps(Protocol):
    def blend(self, streams: Tensor, logits: Tensor, blending: Blending) -> tuple[Tensor, Tensor]:
        """Returns the streams' sum, weighted by sigmoid(logit) + eps, in float32, and the write-back weights.

        The write-back weights are left unwritten if there are only N logits.
        """

    def squeeze(self, projected: Tensor, rank: int, count: int) -> tuple[Tensor, Tensor]:
        """Of `projected` / count, returns SiLU of the first `rank` columns in BF16, and 2 * sigmoid of the rest."""

    def gate(self, normed: Tensor, logits: Tensor) -> Tensor:
        """Returns the mean over the streams of normed * sigmoid(logits), in BF16."""

    def mix_token(
        self, streams: Tensor, norm: Tensor, eps: float, matrices: Sequence[Matrix]
    ) -> tuple[Tensor, Tensor] | None:
        """Fuses an RMS norm, a projection, `squeeze`, the last matrix and `gate`. Returns the mix and the weights.

        The other matrices hold the projection's rows, in order. The op is for steps of a few tokens. The result is
        None wherever it would be no faster than the separate ops.
        """

    def update(self, streams: Tensor, out: Tensor, weights: Tensor) -> None:
        """Writes a block's `out` back to the streams. It also zeroes `out` for the next block, which saves a launch."""
