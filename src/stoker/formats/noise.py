"""Random matrices at no cost: overlapping windows on one seeded pool of numbers."""

from functools import cache

import torch
from torch import Tensor

_POOL = 1 << 22
_ROW_STEP = 13  # rows are shifted copies of white noise, and so nearly orthogonal


def _windows(pool: Tensor, rows: int, cols: int, seed: int) -> Tensor:
    step = min(_ROW_STEP, (_POOL // 2 - cols) // rows)
    return pool.as_strided((rows, cols), (step, 1), seed % (_POOL // 2))


@cache
def _normal_pool(std: float) -> Tensor:
    return (torch.randn(_POOL, generator=torch.Generator().manual_seed(0)) * std).bfloat16()


@cache
def _byte_pool(low: int, high: int) -> Tensor:
    return torch.randint(low, high, (_POOL,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def normal(rows: int, cols: int, std: float, seed: int) -> Tensor:
    """A read-only BF16 view."""
    return _windows(_normal_pool(std), rows, cols, seed)


def uniform_bytes(rows: int, cols: int, low: int, high: int, seed: int) -> Tensor:
    """A read-only view of bytes in [low, high)."""
    return _windows(_byte_pool(low, high), rows, cols, seed)
