"""A format says which fields a weight is made of. The reference decoder and the kernels all work from that.

A matrix is [rows, cols]: outputs by inputs. Its fields' planes are packed one after another, and the CPU and the
GPU read the same packed bytes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor

from stoker.formats.field import ALL, FLOAT_KINDS, Field, Kind, Plane, Planes

PLANE_ALIGNMENT = 64
CHUNK_COLS = 32  # kernels decode this many columns at a time, unless the weights are plain floats

_STACK_ALIGNMENT = 256
_ORDER = Plane(torch.int16, ALL, 1)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@dataclass(frozen=True, eq=False)
class Format:
    """A weight format, in which weight = code * sign * (product of `scales`) - (product of `offsets`).

    Each scale and offset covers 16 columns or more, and E4M3 ones are not negative. A scale may cover ALL columns only
    in a format without offsets.
    """

    name: str
    codes: Field
    scales: tuple[Field, ...] = ()
    offsets: tuple[Field, ...] = ()
    signs: Field | None = None
    zero_point: bool = False  # the offset is subtracted from the code before scaling
    ordered: bool = False  # columns are permuted (act-order), and a last plane gives each one's input column

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        """All the fields, in the order of their planes."""
        return self.codes, *([self.signs] if self.signs else []), *self.scales, *self.offsets

    @cached_property
    def planes(self) -> tuple[Plane, ...]:
        return *(plane for field in self.fields for plane in field.planes), *([_ORDER] if self.ordered else [])

    @cached_property
    def col_multiple(self) -> int:
        if self.codes.kind in FLOAT_KINDS:
            return 1
        return max(CHUNK_COLS, *(plane.cols for plane in self.planes if plane.cols != ALL))

    @cached_property
    def row_multiple(self) -> int:
        """Matrices can be cut or stacked at multiples of this many rows."""
        return max(plane.rows for plane in self.planes)

    def pack(self, *entries: Tensor) -> Planes:
        """Packs one tensor of entries for each field into planes."""
        return tuple(plane for field, own in zip(self.fields, entries, strict=True) for plane in field.pack(own))

    def decode(self, planes: Planes) -> Tensor:
        """Returns the weights in float32. This is the kernels' reference; they never expand a whole matrix."""
        rest, rows, cols = iter(planes), len(planes[0]), planes[0].shape[1] * self.planes[0].cols

        def times(start: Tensor | float, *fields: Field | None) -> Tensor:
            factors = (field.decode(tuple(islice(rest, len(field.planes))), rows, cols) for field in fields if field)
            return torch.as_tensor(math.prod(factors, start=start))

        codes, scales = times(1.0, self.codes, self.signs), times(1.0, *self.scales)
        offsets = times(1.0 if self.offsets else 0.0, *self.offsets)
        weights = (codes - offsets) * scales if self.zero_point else codes * scales - offsets
        return weights[:, planes[-1][0].argsort()] if self.ordered else weights

    def plane_offsets(self, rows: int, cols: int) -> list[int]:
        """Returns where each plane of a packed matrix starts, followed by where the matrix ends."""
        offsets = [0]
        for plane in self.planes:
            offsets.append(offsets[-1] + round_up(plane.nbytes(rows, cols), PLANE_ALIGNMENT))
        return offsets

    def nbytes(self, rows: int, cols: int) -> int:
        return self.plane_offsets(rows, cols)[-1]

    def views(self, packed: Tensor, rows: int, cols: int) -> Planes:
        """Returns the planes in `packed`, whose last dimension is a matrix's bytes. Other dimensions are kept."""
        return tuple(
            packed[..., start : start + plane.nbytes(rows, cols)]
            .view(plane.dtype)
            .unflatten(-1, plane.shape(rows, cols))
            for plane, start in zip(self.planes, self.plane_offsets(rows, cols), strict=False)
        )

    def row_range(self, planes: Planes, first: int, count: int) -> Planes:
        return tuple(
            data[first // plane.rows : -(-(first + count) // plane.rows)]
            for plane, data in zip(self.planes, planes, strict=True)
        )

    def take_rows(self, planes: Planes, rows: Tensor) -> Planes:
        """Selects rows. Rows that end up in one block must have equal scales, as only the first row's are kept."""
        return tuple(data[rows[:: plane.rows] // plane.rows] for plane, data in zip(self.planes, planes, strict=True))

    def covering_cols(self, wanted: Sequence[int], cols: int) -> Sequence[int]:
        """Returns the smallest set of whole column blocks that contains `wanted`, in a matrix of `cols` columns."""
        step = cols if self.ordered else self.col_multiple
        return tuple(block * step + col for block in sorted({col // step for col in wanted}) for col in range(step))

    def take_cols(self, planes: Planes, cols: Sequence[int]) -> Planes:
        """Selects columns, which must come in whole blocks of `col_multiple`. Other dimensions are kept."""
        index = torch.tensor(cols)
        return tuple(
            data if plane.cols == ALL else data.index_select(-1, index[:: plane.cols] // plane.cols)
            for plane, data in zip(self.planes, planes, strict=True)
        )


def floats(kind: Kind, cols: int = 1, rows: int = 1) -> Field:
    return Field(kind, 8 * FLOAT_KINDS[kind].itemsize, cols, rows)


@dataclass(eq=False)
class Matrix:
    """A packed dense matrix, or a stack of `count` matrices that are packed one after another."""

    format: Format
    rows: int
    cols: int
    data: Tensor  # uint8
    count: int = 1

    @property
    def stride(self) -> int:
        """The bytes from one matrix of a stack to the next."""
        return round_up(self.format.nbytes(self.rows, self.cols), _STACK_ALIGNMENT)

    def member(self, index: int) -> "Matrix":
        return Matrix(self.format, self.rows, self.cols, self.data[index * self.stride :][: self.stride])

    @property
    def planes(self) -> Planes:
        return self.format.views(self.data, self.rows, self.cols)
