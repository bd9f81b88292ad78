"""Random matrices at no cost: overlapping windows on seeded pools of numbers."""

import math
from functools import cache

import torch
from torch import Tensor

from stoker.formats.base import Format
from stoker.formats.field import FLOAT_KINDS, Field, Kind, Planes

_POOL = 1 << 22
_ROW_STEP = 13  # rows are shifted copies of white noise, and so nearly orthogonal
_SAMPLE = 64, 1024


def normal(rows: int, cols: int, std: float, seed: int) -> Tensor:
    """A read-only BF16 view."""
    return _windows(_normal_pool(std, torch.bfloat16), rows, cols, seed)


def random_planes(fmt: Format, rows: int, cols: int, std: float, seed: int) -> Planes:
    """Read-only planes of weights of about this deviation. Columns of an ordered format stay in order."""
    windows = (
        _windows(pool, *plane.shape(rows, cols), seed + 7919 * index)
        for index, (plane, pool) in enumerate(zip(fmt.planes, _pools(fmt, std), strict=False))
    )
    return *windows, *([torch.arange(cols, dtype=torch.int16)[None]] if fmt.ordered else [])


def _windows(pool: Tensor, rows: int, cols: int, seed: int) -> Tensor:
    step = min(_ROW_STEP, (_POOL // 2 - cols) // rows)
    return pool.as_strided((rows, cols), (step, 1), seed % (_POOL // 2))


@cache
def _pools(fmt: Format, std: float) -> list[Tensor]:
    """A pool for each plane. The last scale sets the deviation, and the last offset takes away the mean."""
    if not fmt.scales:
        return [_normal_pool(std, fmt.planes[0].dtype)]
    codes = _sample(fmt.codes, fmt.signs, is_code=True)
    scales, offsets = _sample(*fmt.scales), _sample(*fmt.offsets).flip(0)
    share = float((codes.mean() * (1 if fmt.zero_point else scales.mean())) / offsets.mean()) if fmt.offsets else 0
    spread = float(((codes - share * offsets) * scales if fmt.zero_point else codes * scales - share * offsets).std())
    sizes = [1.0] * (len(fmt.fields) - len(fmt.offsets) - 1) + [std / spread]
    if fmt.offsets:
        sizes += [1.0] * (len(fmt.offsets) - 1) + [share * sizes[-1]]
    return [
        _pool(field.kind, field.bits, field is fmt.codes, size)
        for field, size in zip(fmt.fields, sizes, strict=True)
        for _ in field.planes
    ]


def _sample(*fields: Field | None, is_code: bool = False) -> Tensor:
    product = torch.ones(_SAMPLE)
    for index, field in enumerate(filter(None, fields)):
        pool = _pool(field.kind, field.bits, is_code, 1.0)
        planes = (
            _windows(pool, *plane.shape(*_SAMPLE), 7919 * (index + 3 * n)) for n, plane in enumerate(field.planes)
        )
        product = product * field.decode(tuple(planes), *_SAMPLE)
    return product


@cache
def _pool(kind: Kind, bits: int, is_code: bool, size: float) -> Tensor:
    """Only a scale that is a float takes notice of `size`."""
    if kind in FLOAT_KINDS:
        return (_uniform_pool(64, 192) * (size / 128)).to(FLOAT_KINDS[kind])
    if kind == Kind.E8M0:
        exponent = 127 + round(math.log2(size))
        return _uniform_pool(exponent, exponent + 2)
    if kind == Kind.E4M3:  # for a scale, the bytes of 0.5 and 2
        return _normal_pool(64, torch.float8_e4m3fn).view(torch.uint8) if is_code else _uniform_pool(0x30, 0x40)
    return _uniform_pool(0, 256)


@cache
def _normal_pool(std: float, dtype: torch.dtype) -> Tensor:
    return (torch.randn(_POOL, generator=torch.Generator().manual_seed(0)) * std).to(dtype)


@cache
def _uniform_pool(low: int, high: int) -> Tensor:
    return torch.randint(low, high, (_POOL,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
