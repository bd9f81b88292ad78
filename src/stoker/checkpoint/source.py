"""What a model asks of wherever its tensors come from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from stoker.checkpoint.rows import Rows
from stoker.errors import StokerError
from stoker.formats import Format, Planes


@dataclass(frozen=True)
class Stacked:
    """Where a matrix lies in a tensor of [count, rows, cols], whose name may lack ".weight"."""

    index: int
    count: int
    first_row: int
    rows: int
    row_step: int = 1  # 2 where gate and up rows alternate
    transposed: bool = False  # unless it is quantised, the tensor is [count, cols, rows]


@dataclass(frozen=True)
class MatrixRef:
    """A matrix as the config describes it."""

    module: str  # its published name, without ".weight"
    rows: int
    cols: int
    role: str = "linear"  # "expert", "embedding", "table" (of n-grams); "plain" or "float32" if it is never quantised
    stacked: Stacked | None = None
    # Of a dense matrix, the stored rows and columns that are loaded, in their new order. Columns go in whole blocks.
    row_order: Sequence[int] | None = None
    col_order: Sequence[int] | None = None

    @property
    def loaded_shape(self) -> tuple[int, int]:
        return len(self.row_order or range(self.rows)), len(self.col_order or range(self.cols))


@dataclass(frozen=True)
class Piece:
    """The same rows of one dense matrix, or of one projection of consecutive experts."""

    refs: Sequence[MatrixRef]
    rows: range  # as stored, whatever a ref's `row_order`; they start at a multiple of ROW_MULTIPLE


class Catalogue(Protocol):
    def has(self, module: str) -> bool:
        """For families that are published under several sets of names. Random weights have every name."""

    def format_of(self, ref: MatrixRef) -> Format:
        """Checks from headers alone that the matrix is there, in the shape asked for."""


class TensorSource(Catalogue, Protocol):
    """Many threads call it at once."""

    def read(self, *pieces: Piece) -> Iterator[Planes]:
        """For each piece, read-only host planes with a first dimension for its matrices."""

    def bias(self, ref: MatrixRef) -> Tensor:
        """An expert matrix's, in float32."""

    def vector(self, name: str, *shape: int) -> Tensor:
        """A small tensor that is never quantised, in float32."""

    def integers(self, name: str, limit: int, *shape: int) -> Tensor:
        """Likewise in int64. All are below `limit`."""

    def rows(self, ref: MatrixRef) -> Rows: ...


def checked_integers(values: Tensor, limit: int, place: str) -> Tensor:
    if values.min() < 0 or values.max() >= limit:
        raise StokerError(f"{place} holds impossible values. Download the model again.")
    return values.long()
