"""Fields are the numbers that weights are made of: codes, signs, scales and offsets. Each is stored in planes."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import torch
from torch import Tensor

Planes = tuple[Tensor, ...]
ALL = 1 << 30  # as a number of rows or columns, this means all that the matrix has

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Plane:
    """A row-major array in which one element covers `rows` by `cols` weights."""

    dtype: torch.dtype
    rows: int
    cols: int

    def shape(self, rows: int, cols: int) -> tuple[int, int]:
        return -(-rows // self.rows), -(-cols // self.cols)

    def nbytes(self, rows: int, cols: int) -> int:
        height, width = self.shape(rows, cols)
        return height * width * self.dtype.itemsize


class Kind(IntEnum):
    """What a field's entry n means. csrc/matmul.h has the same list."""

    INT = 0  # step * (n - zero), where n is unsigned
    TABLE = 1  # row n of the field's table: a value for each column that the entry covers
    SIGNS = 2  # bit i negates column i of 8. With 7 bits, the eighth is whatever makes the parity even
    E2M1 = 3
    E4M3 = 4
    E8M0 = 5  # 2^(n - 127)
    BF16 = 6
    F16 = 7
    F32 = 8


FLOAT_KINDS = {Kind.BF16: torch.bfloat16, Kind.F16: torch.float16, Kind.F32: torch.float32}


@dataclass(frozen=True)
class Field:
    """One component of a format. Each entry has `bits` bits, and covers `rows` by `cols` weights.

    A float fills a plane of its own type. Other entries are cut into parts of 8, 4, 2 and 1 bits, the widest part
    taking the lowest bits, with a plane of bytes for each part. Within a byte, the first entry has the lowest bits.
    """

    kind: Kind
    bits: int
    cols: int = 1
    rows: int = 1
    zero: float = 0.0
    step: float = 1.0
    table: tuple[int, ...] = ()  # [2^bits, cols], each within int8

    @cached_property
    def parts(self) -> tuple[int, ...]:
        """How many bits of an entry each of its planes holds."""
        return (self.bits,) if self.kind in FLOAT_KINDS else tuple(part for part in (8, 4, 2, 1) if self.bits & part)

    @cached_property
    def planes(self) -> tuple[Plane, ...]:
        if self.kind in FLOAT_KINDS:
            return (Plane(FLOAT_KINDS[self.kind], self.rows, self.cols),)
        return tuple(Plane(torch.uint8, self.rows, self.cols * 8 // part) for part in self.parts)

    def pack(self, entries: Tensor) -> Planes:
        """Packs a tensor that has one element per entry into planes."""
        if self.kind in FLOAT_KINDS:
            return (entries.to(FLOAT_KINDS[self.kind]),)
        planes = []
        for part in self.parts:
            pieces = (entries & (1 << part) - 1).to(torch.uint8).unflatten(-1, (-1, 8 // part))
            planes.append(sum((pieces[..., i] << part * i for i in range(1, 8 // part)), pieces[..., 0]))
            entries = entries >> part
        return tuple(planes)

    def entries(self, planes: Planes) -> Tensor:
        """Unpacks planes into one element per entry. This is the reverse of `pack`."""
        if self.kind in FLOAT_KINDS:
            return planes[0]
        entries = torch.tensor(0, dtype=torch.int32)
        for part, plane in reversed(list(zip(self.parts, planes, strict=True))):
            entries = entries << part | _split(plane, part)
        return entries

    def decode(self, planes: Planes, rows: int, cols: int) -> Tensor:
        """Returns this field's value for every weight, in float32."""
        values = self.values(self.entries(planes))
        span = 1 if self.kind in (Kind.TABLE, Kind.SIGNS) else self.cols
        return values.repeat_interleave(min(self.rows, rows), 0).repeat_interleave(min(span, cols), 1)[:rows, :cols]

    def values(self, entries: Tensor) -> Tensor:
        match self.kind:
            case Kind.INT:
                return self.step * (entries.float() - self.zero)
            case Kind.TABLE:
                return torch.tensor(self.table, device=entries.device).view(-1, self.cols)[entries].flatten(1).float()
            case Kind.SIGNS:
                bits = _split(entries, 1).unflatten(1, (-1, 8))
                if self.bits == 7:
                    bits[..., 7] = bits.sum(-1) % 2
                return 1.0 - 2 * bits.flatten(1)
            case Kind.E2M1:
                return torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=entries.device)[entries]
            case Kind.E4M3:
                return entries.to(torch.uint8).view(torch.float8_e4m3fn).float()
            case Kind.E8M0:
                return entries.to(torch.uint8).view(torch.float8_e8m0fnu).float()
        return entries.float()


def _split(data: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.int32, device=data.device)
    return (data.int()[..., None] >> shifts & (1 << bits) - 1).flatten(-2)
