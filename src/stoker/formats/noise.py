"""Makes random matrices without generating or storing them, as overlapping views of seeded pools of numbers."""

import math
from dataclasses import replace
from functools import cache
from threading import Lock

import torch
from torch import Tensor

from stoker.formats.base import Format
from stoker.formats.field import FLOAT_KINDS, Field, Kind, Planes

_POOL = 1 << 22  # the seed shifts a view by up to a quarter, its index in a stack by a quarter, and it spans half
_ROW_STEP = 13  # rows are shifted copies of white noise, and so nearly orthogonal
_MEMBER_STEP = 251
_SAMPLE = 64, 1024
_FILLING = Lock()  # without it, each loading thread would fill the same pools


def normal(rows: int, cols: int, std: float, seed: int) -> Tensor:
    """Returns a read-only BF16 matrix of normal random numbers."""
    return _windows(_normal_pool(std, torch.bfloat16), range(1), rows, cols, seed)[0]


def random_planes(fmt: Format, rows: int, cols: int, std: float, seed: int) -> Planes:
    """Returns read-only planes of weights with about this standard deviation. An ordered format's order is trivial."""
    return tuple(stack[0] for stack in random_stacks(fmt, range(1), rows, cols, std, seed))


def random_stacks(fmt: Format, members: range, rows: int, cols: int, std: float, seed: int) -> Planes:
    """Like `random_planes`, for a range of matrices along a first dimension. A matrix is the same in any range."""
    with _FILLING:
        pools = _pools(fmt, std)
    windows = (
        _windows(pool, members, *plane.shape(rows, cols), seed + 7919 * index)
        for index, (plane, pool) in enumerate(zip(fmt.planes, pools, strict=False))
    )
    return *windows, *([torch.arange(cols, dtype=torch.int16).expand(len(members), 1, -1)] if fmt.ordered else [])


def _windows(pool: Tensor, members: range, rows: int, cols: int, seed: int) -> Tensor:
    strides = _MEMBER_STEP, min(_ROW_STEP, (_POOL // 2 - cols) // rows), 1
    return pool.as_strided((len(members), rows, cols), strides, seed % (_POOL // 4) + members.start * _MEMBER_STEP)


@cache
def _pools(fmt: Format, std: float) -> list[Tensor]:
    """Returns a pool for each plane. The last scale sets the deviation, and the last offset cancels the mean."""
    if not fmt.scales:
        return [_normal_pool(std, fmt.planes[0].dtype)]
    codes, scales = _sample(fmt.codes, fmt.signs, is_code=True), _sample(*fmt.scales).flip(1)
    if fmt.zero_point and fmt.codes.kind == Kind.INT:
        size = std / float(((codes - codes.mean()) * scales).std())
        return [_uniform_pool(0, 256), _pool(fmt.scales[0].kind, False, size), _uniform_pool(7, 9)]
    if fmt.zero_point:  # IQ1_S, whose codes and zero points are both centred on zero
        return [*_pools(replace(fmt, offsets=(), zero_point=False), std), _uniform_pool(0, 256)]
    offsets = _sample(*fmt.offsets).flip(0)
    share = float(codes.mean() * scales.mean() / offsets.mean()) if fmt.offsets else 0
    sizes = [1.0] * (len(fmt.fields) - len(fmt.offsets) - 1) + [std / float((codes * scales - share * offsets).std())]
    if fmt.offsets:
        sizes += [1.0] * (len(fmt.offsets) - 1) + [share * sizes[-1]]
    pools = [
        _pool(field.kind, field is fmt.codes, size)
        for field, size in zip(fmt.fields, sizes, strict=True)
        for _ in field.planes
    ]
    if not fmt.offsets and (codes * scales).mean().abs() > (codes * scales).std() / 4:
        # Q2_0's codes run from -1 to 2, and only scales of both signs can cancel their mean.
        pools[-1] = pools[-1] * _normal_pool(1.0, pools[-1].dtype).sign()
    return pools


def _sample(*fields: Field | None, is_code: bool = False) -> Tensor:
    product = torch.ones(_SAMPLE)
    for index, field in enumerate(filter(None, fields)):
        pool = _pool(field.kind, is_code, 1.0)
        planes = (
            _windows(pool, range(1), *plane.shape(*_SAMPLE), 7919 * (index + 3 * n))[0]
            for n, plane in enumerate(field.planes)
        )
        product = product * field.decode(tuple(planes), *_SAMPLE)
    return product


@cache
def _pool(kind: Kind, is_code: bool, size: float) -> Tensor:
    """Returns a pool of entries of this kind. `size` is the typical magnitude of a float or E8M0 scale."""
    if kind in FLOAT_KINDS:  # keep the range narrow, since a matrix may have only a few such scales
        return (_uniform_pool(112, 144) * (size / 128)).to(FLOAT_KINDS[kind])
    if kind == Kind.E8M0:
        exponent = 127 + round(math.log2(size))
        return _uniform_pool(exponent, exponent + 2)
    if kind == Kind.E4M3:  # 0x30 and 0x40 are 0.5 and 2
        return _normal_pool(64, torch.float8_e4m3fn).view(torch.uint8) if is_code else _uniform_pool(0x30, 0x40)
    return _uniform_pool(0, 256)


@cache
def _normal_pool(std: float, dtype: torch.dtype) -> Tensor:
    return (torch.randn(_POOL, generator=torch.Generator().manual_seed(0)) * std).to(dtype)


@cache
def _uniform_pool(low: int, high: int) -> Tensor:
    return torch.randint(low, high, (_POOL,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
