"""Describes where a matrix and its fields lie in memory, as the constants that a kernel is compiled for."""

from dataclasses import dataclass
from functools import cache
from itertools import chain, islice

import torch
from torch import Tensor

from stoker.formats import ExpertLayout, Format
from stoker.formats.base import CHUNK_COLS
from stoker.formats.field import ALL, FLOAT_KINDS, Field, Kind

# Codes are read as the bits of a float32 without being converted, which scales them by these factors.
_CODE_UNITS = {Kind.INT: 2.0**-149, Kind.E2M1: 2.0**-126, Kind.E4M3: 2.0**-120}
_BOOST = 2.0**100


@dataclass(frozen=True)
class FieldView:
    kind: int
    bits: int
    cols: int
    rows: int
    zero: float
    step: float
    parts: tuple[int, ...]
    starts: tuple[int, ...]  # the byte offset of each part's plane


@dataclass(frozen=True, eq=False)  # views are cached, so identity is enough, and it keeps hashing at each launch cheap
class View:
    """A matrix that is cut into slices by rows or by columns, or not at all. Each slice is packed separately."""

    rows: int
    cols: int
    slice_rows: int
    slice_cols: int
    slice_bytes: int
    codes: FieldView
    signs: FieldView | None
    scales: tuple[FieldView, ...]
    offsets: tuple[FieldView, ...]
    multipliers: tuple[FieldView, ...]  # the scales that cover whole rows
    zero_point: bool
    has_offsets: bool  # in its fields, or from the codes' own zero
    order_start: int | None
    bias_start: int | None
    plain: bool  # the codes are the weights themselves, with no scales
    chunk: int  # columns that one thread decodes
    group: int  # columns of a chunk that share all their scales
    boost: float  # scales or inputs are multiplied by this before the codes, so that products are not subnormal
    unit: float  # the factor by which the boosted products differ from the true ones


@cache
def dense_view(fmt: Format, rows: int, cols: int) -> View:
    return _view(fmt, (rows, cols), (rows, cols), 0, 0, None)


@cache
def expert_views(layout: ExpertLayout) -> tuple[View, View, View]:
    """Returns the views of an expert's gate, up and down matrices."""
    hidden, width, part, step = layout.hidden, layout.width, layout.slice_width, layout.slice_bytes
    biases = [layout.bias_offset + 4 * part * index if layout.biased else None for index in range(3)]
    return (
        _view(layout.gate, (width, hidden), (part, hidden), step, 0, biases[0]),
        _view(layout.up, (width, hidden), (part, hidden), step, layout.up_offset, biases[1]),
        _view(layout.down, (hidden, width), (hidden, part), step, layout.down_offset, biases[2]),
    )


@cache
def code_table(fmt: Format, device: torch.device) -> Tensor | None:
    return torch.tensor(_paired(fmt.codes).table, dtype=torch.bfloat16, device=device) if fmt.codes.table else None


def _paired(codes: Field) -> Field:
    """Reads a plane of 4-bit table codes as bytes that hold two codes each, which halves the look-ups."""
    if codes.kind != Kind.TABLE or codes.bits != 4:
        return codes
    pairs = ((low, high) for high in codes.table for low in codes.table)
    return Field(Kind.TABLE, 8, 2, table=tuple(chain.from_iterable(pairs)))


def _view(
    fmt: Format, shape: tuple[int, int], piece: tuple[int, int], slice_bytes: int, start: int, bias_start: int | None
) -> View:
    starts = (start + offset for offset in fmt.plane_offsets(*piece))

    def placed(field: Field) -> FieldView:
        numbers = int(field.kind), field.bits, field.cols, field.rows, field.zero, field.step, field.parts
        return FieldView(*numbers, tuple(islice(starts, len(field.parts))))

    codes, signs = placed(_paired(fmt.codes)), placed(fmt.signs) if fmt.signs else None
    scales, offsets = tuple(map(placed, fmt.scales)), tuple(map(placed, fmt.offsets))
    chunk = min(CHUNK_COLS, 128 * codes.cols // codes.parts[0])  # a thread loads 16 bytes at once
    boost = _BOOST if fmt.codes.kind in _CODE_UNITS else 1.0
    return View(
        *shape,
        *piece,
        slice_bytes,
        codes,
        signs,
        scales=tuple(field for field in scales if field.cols != ALL),
        offsets=offsets,
        multipliers=tuple(field for field in scales if field.cols == ALL),
        zero_point=fmt.zero_point,
        has_offsets=bool(offsets or codes.zero),
        order_start=next(starts) if fmt.ordered and piece[1] == shape[1] else None,  # see `ExpertLayout.pack`
        bias_start=bias_start,
        plain=fmt.codes.kind in FLOAT_KINDS,
        chunk=chunk,
        group=min([chunk, *(field.cols for field in scales + offsets)]),
        boost=boost,
        unit=boost * _CODE_UNITS.get(fmt.codes.kind, 1.0),
    )
