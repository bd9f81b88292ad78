"""What every format has in common.

A matrix is [rows, cols]: outputs by inputs. A format holds it as a few row-major planes, such as codes and scales,
and packs these one after another. The CPU and the GPU read the same packed bytes.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

Planes = tuple[Tensor, ...]

PLANE_ALIGNMENT = 64


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@dataclass(frozen=True)
class Plane:
    """One entry covers `rows` by `cols` weights; `cols` None is a whole row."""

    dtype: torch.dtype
    rows: int = 1
    cols: int | None = 1

    def shape(self, rows: int, cols: int) -> tuple[int, int]:
        return -(-rows // self.rows), cols // self.cols if self.cols else 1

    def nbytes(self, rows: int, cols: int) -> int:
        height, width = self.shape(rows, cols)
        return height * width * self.dtype.itemsize


class Format(ABC):
    name: str
    id: int  # how the kernels know it
    planes: tuple[Plane, ...]
    col_multiple: int

    @abstractmethod
    def decode(self, planes: Planes) -> Tensor:
        """The weights in float32. This is the reference for the kernels; the engine never expands a weight."""

    @abstractmethod
    def random(self, rows: int, cols: int, std: float, seed: int) -> Planes:
        """Random weights of about this deviation. It must be cheap: a model has thousands of matrices."""

    @property
    def row_multiple(self) -> int:
        """Matrices can be cut or stacked at multiples of this many rows."""
        return max(plane.rows for plane in self.planes)

    def nbytes(self, rows: int, cols: int) -> int:
        return sum(round_up(plane.nbytes(rows, cols), PLANE_ALIGNMENT) for plane in self.planes)

    def views(self, packed: Tensor, rows: int, cols: int) -> Planes:
        """The planes inside `packed`, whose last dimension is a matrix's bytes. Other dimensions are kept."""
        views, offset = [], 0
        for plane in self.planes:
            nbytes = plane.nbytes(rows, cols)
            views.append(packed[..., offset : offset + nbytes].view(plane.dtype).unflatten(-1, plane.shape(rows, cols)))
            offset += round_up(nbytes, PLANE_ALIGNMENT)
        return tuple(views)

    def row_range(self, planes: Planes, first: int, count: int) -> Planes:
        return tuple(
            data[first // plane.rows : -(-(first + count) // plane.rows)]
            for plane, data in zip(self.planes, planes, strict=True)
        )


@dataclass(eq=False)
class Matrix:
    """A packed dense matrix."""

    format: Format
    rows: int
    cols: int
    data: Tensor  # uint8

    @property
    def planes(self) -> Planes:
        return self.format.views(self.data, self.rows, self.cols)
