"""Dense matrices that are cut out of others: one for each head, or the shards of a large table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from stoker.checkpoint.parallel import Task
from stoker.checkpoint.source import MatrixRef, Piece, TensorSource
from stoker.formats import Format, Matrix
from stoker.formats.base import round_up
from stoker.formats.record import ROW_MULTIPLE


@dataclass(frozen=True)
class Cut:
    ref: MatrixRef
    rows: range

    @classmethod
    def whole(cls, ref: MatrixRef) -> "Cut":
        return cls(ref, range(ref.rows))


@dataclass(frozen=True, eq=False)
class Stack:
    matrix: Matrix
    cuts: Sequence[Cut]  # the last may be shorter than the others
    stored: Format
    transposed: bool

    @property
    def nbytes(self) -> int:
        return self.matrix.count * self.matrix.stride

    def tasks(self, source: TensorSource, piece_bytes: int) -> Iterator[Task]:
        rows = len(self.cuts[0].rows)
        step = rows if self.transposed else round_up(max(1, piece_bytes * rows // self.matrix.stride), ROW_MULTIPLE)
        for index, cut in enumerate(self.cuts):
            for first in range(0, len(cut.rows), step):
                yield partial(self._load, source, index, first, cut.rows[first : first + step])

    def _load(self, source: TensorSource, index: int, first: int, rows: range) -> int:
        member, start = self.matrix.member(index), rows.start // ROW_MULTIPLE * ROW_MULTIPLE
        [stacks] = source.read(Piece([self.cuts[index].ref], range(start, rows.stop)))
        planes = tuple(stack[0] for stack in stacks)
        if member.format is self.stored and not self.transposed:
            views = member.format.row_range(member.planes, first, len(rows))
            for view, plane in zip(views, self.stored.row_range(planes, rows.start - start, len(rows)), strict=True):
                view.copy_(plane)
        else:
            values = self.stored.decode(planes)[rows.start - start :]
            (member.planes[0].T if self.transposed else member.planes[0][first : first + len(rows)]).copy_(values)
        return member.stride * len(rows) // len(self.cuts[0].rows)
