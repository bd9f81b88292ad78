"""The interface through which a model reads its tensors, whether from safetensors, GGUF or random numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from stoker.checkpoint.rows import RowReader
from stoker.errors import StokerError
from stoker.formats import Format, Planes


@dataclass(frozen=True)
class Stacked:
    """Where a matrix lies in a stacked tensor of [count, rows, cols], whose name may lack ".weight"."""

    index: int
    count: int
    first_row: int
    rows: int
    row_step: int = 1  # 2 where gate and up rows alternate
    transposed: bool = False  # the tensor is [count, cols, rows], unless it is quantised


@dataclass(frozen=True)
class MatrixRef:
    """Names a matrix in the checkpoint, with the shape that the config gives it."""

    module: str  # its published name, without ".weight"
    rows: int
    cols: int
    role: str = "linear"  # or "expert", "embedding", "table" (n-grams), or the unquantised "plain" and "float32"
    stacked: Stacked | None = None
    # For a dense matrix: the stored rows and columns to load, in their new order. Columns move in whole blocks.
    row_order: Sequence[int] | None = None
    col_order: Sequence[int] | None = None

    @property
    def loaded_shape(self) -> tuple[int, int]:
        return len(self.row_order or range(self.rows)), len(self.col_order or range(self.cols))


@dataclass(frozen=True)
class ReadRequest:
    """Asks for a range of rows of one dense matrix, or of the same projection in consecutive experts."""

    refs: Sequence[MatrixRef]
    rows: range  # in stored order, ignoring `row_order`; it starts at a multiple of ROW_MULTIPLE


class FormatSource(Protocol):
    def has(self, module: str) -> bool:
        """Whether the module exists, for families published under several sets of names. Random weights have all."""

    def format_of(self, ref: MatrixRef) -> Format:
        """Returns the matrix's format, after checking in the headers that it exists with the shape asked for."""


class TensorSource(FormatSource, Protocol):
    """A checkpoint's tensors. Many threads may call it at once."""

    def read(self, *requests: ReadRequest) -> Iterator[Planes]:
        """Yields read-only host planes for each request, with a first dimension for its matrices."""

    def bias(self, ref: MatrixRef) -> Tensor:
        """Reads the bias of an expert's matrix, in float32."""

    def vector(self, name: str, *shape: int) -> Tensor:
        """Reads a small tensor that is never quantised, in float32."""

    def integers(self, name: str, limit: int, *shape: int) -> Tensor:
        """Reads a small tensor of integers as int64, and checks that all are in range(limit)."""

    def rows(self, ref: MatrixRef) -> RowReader:
        """Returns a reader of single rows, for a matrix that stays on disk."""


def checked_integers(values: Tensor, limit: int, name: str) -> Tensor:
    if values.min() < 0 or values.max() >= limit:
        raise impossible_values(name)
    return values.long()


def impossible_values(name: str) -> StokerError:
    return StokerError(f"{name} holds impossible values. The file is damaged, or was converted wrongly.")
