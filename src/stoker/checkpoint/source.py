"""What a model asks of wherever its tensors come from."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from stoker.formats import Format, Planes


@dataclass(frozen=True)
class Stacked:
    """Where a matrix lies in a tensor of [count, rows, cols]."""

    index: int
    count: int
    first_row: int
    rows: int


@dataclass(frozen=True)
class MatrixRef:
    """A matrix as the config describes it."""

    module: str  # its published name, without ".weight"
    rows: int
    cols: int
    role: str = "linear"  # or "expert", or "embedding"
    stacked: Stacked | None = None


class TensorSource(Protocol):
    def format_of(self, ref: MatrixRef) -> Format:
        """Checks from headers alone that the matrix is there, in the shape asked for."""

    def matrix(self, ref: MatrixRef) -> Planes:
        """Read-only host tensors."""

    def vector(self, name: str, size: int) -> Tensor:
        """A float32 host tensor."""
