"""A tile decoder per format. The GEMV and the GEMM share these, and know nothing else about formats."""

from dataclasses import dataclass

import triton
import triton.language as tl

from stoker.formats import BF16, NVFP4
from stoker.formats.base import PLANE_ALIGNMENT

_BF16, _NVFP4 = tl.constexpr(BF16.id), tl.constexpr(NVFP4.id)
_ALIGNMENT = tl.constexpr(PLANE_ALIGNMENT)


@dataclass(frozen=True)
class View:
    """Where a matrix lies. It is cut into slices by rows or by columns, or not at all; each is packed alone."""

    format: int
    rows: int
    cols: int
    slice_rows: int
    slice_cols: int
    slice_bytes: int = 0
    offset: int = 0


@triton.jit
def _plane(
    data: tl.tensor, rows: tl.tensor, first_col: tl.tensor,
    VIEW: tl.constexpr, OFFSET: tl.constexpr, DTYPE: tl.constexpr, COVERS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, BLOCK_K / COVERS] entries of the plane at OFFSET, each covering COVERS columns. Zeros past the end."""
    WIDTH: tl.constexpr = VIEW.slice_cols // COVERS
    STEP: tl.constexpr = VIEW.slice_bytes * 8 // DTYPE.primitive_bitwidth
    cols = tl.multiple_of(first_col // COVERS, BLOCK_K // COVERS) + tl.arange(0, BLOCK_K // COVERS)
    if VIEW.slice_cols < VIEW.cols:
        at = (rows * WIDTH)[:, None] + (cols // WIDTH * STEP + cols % WIDTH)[None, :]
    else:
        at = (rows // VIEW.slice_rows * STEP + rows % VIEW.slice_rows * WIDTH)[:, None] + cols[None, :]
    entries = (data + (VIEW.offset + OFFSET)).to(tl.pointer_type(DTYPE)) + at
    if VIEW.cols % BLOCK_K == 0:  # noqa: SIM108
        tile = tl.load(entries)
    else:
        tile = tl.load(entries, cols[None, :] < VIEW.cols // COVERS, 0)
    return tile


@triton.constexpr_function
def _plane_bytes(view: View, cols_per_byte: int) -> int:
    return -(-view.slice_rows * view.slice_cols // cols_per_byte // _ALIGNMENT.value) * _ALIGNMENT.value


@triton.jit
def _e2m1(words: tl.tensor, NIBBLE: tl.constexpr) -> tl.tensor:
    """A code's value times 2^-126: its sign at float32's, and its three other bits at the foot of the exponent."""
    return (((words << (28 - 4 * NIBBLE)) >> 6) & -0x7E400000).to(tl.float32, bitcast=True)


@triton.jit
def _nvfp4(
    data: tl.tensor, rows: tl.tensor, first_col: tl.tensor, VIEW: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Code times scale times 2^-16, which BF16 holds exactly. Shifts decode the FP8, so any card can run this."""
    words = _plane(data, rows, first_col, VIEW, 0, tl.int32, 8, BLOCK_K)
    pairs = _plane(data, rows, first_col, VIEW, _plane_bytes(VIEW, 2), tl.int16, 32, BLOCK_K).to(tl.int32)
    scales = (tl.join(pairs << 20, pairs << 12) & 0x07F00000).to(tl.float32, bitcast=True) * 2.0**120 * 2.0**110
    even = tl.join(tl.join(_e2m1(words, 0), _e2m1(words, 4)), tl.join(_e2m1(words, 2), _e2m1(words, 6)))
    odd = tl.join(tl.join(_e2m1(words, 1), _e2m1(words, 5)), tl.join(_e2m1(words, 3), _e2m1(words, 7)))
    groups = tl.reshape(tl.join(even, odd), (rows.shape[0], BLOCK_K // 16, 16))
    groups *= tl.reshape(scales, (rows.shape[0], BLOCK_K // 16))[:, :, None]
    return tl.reshape(groups, (rows.shape[0], BLOCK_K))


@triton.jit
def decode_tile(
    data: tl.tensor, rows: tl.tensor, first_col: tl.tensor, VIEW: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """[rows, BLOCK_K] weights, short of their rows' multipliers, in a float type that rounds to BF16 without loss."""
    if VIEW.format == _NVFP4:
        tile = _nvfp4(data, rows, first_col, VIEW, BLOCK_K)
    else:
        tl.static_assert(VIEW.format == _BF16)
        tile = _plane(data, rows, first_col, VIEW, 0, tl.bfloat16, 1, BLOCK_K)
    return tile


@triton.jit
def row_multipliers(data: tl.tensor, rows: tl.tensor, VIEW: tl.constexpr) -> tl.tensor:
    if VIEW.format == _NVFP4:
        plane = (data + (VIEW.offset + _plane_bytes(VIEW, 2) + _plane_bytes(VIEW, 16))).to(tl.pointer_type(tl.float32))
        multipliers = tl.load(plane + rows // VIEW.slice_rows * (VIEW.slice_bytes // 4) + rows % VIEW.slice_rows // 16)
        multipliers *= 2.0**16
    else:
        multipliers = tl.full(rows.shape, 1.0, tl.float32)
    return multipliers


@triton.constexpr_function
def cols_per_load(view: View) -> int:
    """The columns in the 16 bytes that one thread loads at once."""
    return 32 if view.format == _NVFP4.value else 8
