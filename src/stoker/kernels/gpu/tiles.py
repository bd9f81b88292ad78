"""Tile sizes for the matrix kernels. They depend on shapes alone, never on where an expert happens to be."""

from dataclasses import dataclass
from functools import cache

from triton import next_power_of_2

from stoker.formats import BF16

MAX_GEMV_TOKENS = 16  # up to here, few routes share an expert, and each gets its own GEMV


@dataclass(frozen=True)
class Tile:
    tokens: int  # 1 is the GEMV
    rows: int
    cols: int
    warps: int = 4
    stages: int = 3


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(next_power_of_2(value), high))


@cache
def gemv_tile(format_id: int, cols: int, gated: bool) -> Tile:
    """Wide and low, so that there are many programs and each has its loads in flight at once.

    A decoder moves scales between threads, which is cheapest within one warp.
    """
    block = max(cols & -cols, cols // 8)  # the largest power of two that divides, if that is large
    if format_id == BF16.id:
        block = _clamp(block, 64, 2048)
        return Tile(1, (4096 if gated else 8192) // block, block)
    block = _clamp(block, 64, 1024)
    return Tile(1, max(4, 2048 // block), block, warps=1)


@cache
def gemm_tile(format_id: int, tokens: int, rows: int, cols: int, gated: bool) -> Tile:
    """`tokens` is how many are expected to share one matrix. Shared memory stays within a consumer card's."""
    if tokens <= 32:
        return Tile(_clamp(tokens, 16, 32), 32 if gated or rows <= 8192 else 64, _clamp(cols, 64, 128), stages=4)
    if tokens <= 256:
        return Tile(64, 64, 64)
    return Tile(128, 64 if gated else _clamp(rows, 64, 128), 64, warps=4 if format_id != BF16.id and gated else 8)
