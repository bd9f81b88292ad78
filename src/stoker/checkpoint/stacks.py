"""Loads stacks of dense matrices that are row ranges of stored ones: a matrix per head, or a large table's shards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from stoker.checkpoint.source import MatrixRef, ReadRequest, TensorSource
from stoker.checkpoint.threads import Task
from stoker.formats import Format, Matrix
from stoker.formats.base import round_up
from stoker.formats.record import ROW_MULTIPLE


@dataclass(frozen=True)
class Submatrix:
    """A range of rows of a stored matrix."""

    ref: MatrixRef
    rows: range

    @classmethod
    def whole(cls, ref: MatrixRef) -> "Submatrix":
        return cls(ref, range(ref.rows))


@dataclass(frozen=True, eq=False)
class MatrixStack:
    """A stack of matrices in memory, and the submatrices that it is loaded from."""

    matrix: Matrix
    submatrices: Sequence[Submatrix]  # the last may be shorter than the others
    stored: Format  # the checkpoint's format; `matrix` has the same one, or BF16
    transposed: bool

    @property
    def nbytes(self) -> int:
        return self.matrix.count * self.matrix.stride

    def tasks(self, source: TensorSource, task_bytes: int) -> Iterator[Task]:
        rows = len(self.submatrices[0].rows)
        step = rows if self.transposed else round_up(max(1, task_bytes * rows // self.matrix.stride), ROW_MULTIPLE)
        for index, submatrix in enumerate(self.submatrices):
            for first in range(0, len(submatrix.rows), step):
                yield partial(self._load, source, index, first, submatrix.rows[first : first + step])

    def _load(self, source: TensorSource, index: int, first: int, rows: range) -> int:
        member, start = self.matrix.member(index), rows.start // ROW_MULTIPLE * ROW_MULTIPLE
        [stacks] = source.read(ReadRequest([self.submatrices[index].ref], range(start, rows.stop)))
        planes = tuple(stack[0] for stack in stacks)
        if member.format is self.stored and not self.transposed:
            views = member.format.row_range(member.planes, first, len(rows))
            for view, plane in zip(views, self.stored.row_range(planes, rows.start - start, len(rows)), strict=True):
                view.copy_(plane)
        else:
            values = self.stored.decode(planes)[rows.start - start :]
            (member.planes[0].T if self.transposed else member.planes[0][first : first + len(rows)]).copy_(values)
        return member.stride * len(rows) // len(self.submatrices[0].rows)
