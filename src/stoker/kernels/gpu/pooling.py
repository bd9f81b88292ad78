"""Pools groups of tokens into KV entries, and saves the rows of a group that a step leaves unfinished."""

import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.chain import ChainedKernel, wait_for_previous
from stoker.kernels.latent.ops import Pooling
from stoker.kernels.ops import Batch

_PROGRAM_ELEMENTS = 2048


@triton.jit
def earlier(
    x: tl.tensor, recent: tl.tensor, positions: tl.tensor, rows: tl.tensor, ages: tl.tensor, cols: tl.tensor,
    mask: tl.tensor, STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr, R: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads the rows of `x` that lie `ages` positions before this program's token, from this step or from `recent`."""
    token = tl.program_id(0)
    row, then, tokens = tl.load(rows + token), tl.load(positions + token) - ages, tl.maximum(token - ages, 0)
    in_step = (tl.load(rows + tokens) == row) & (tl.load(positions + tokens) == then)
    fresh = tl.load(x + tokens * STRIDE + cols, mask & in_step, 0.0)
    return fresh + tl.load(recent + row.to(tl.int64) * ROW_STRIDE + then % R * WIDTH + cols, mask & ~in_step, 0.0)


@ChainedKernel
@triton.jit
def _pool(
    x: tl.tensor, recent: tl.tensor, positions: tl.tensor, rows: tl.tensor, bias: tl.tensor, out: tl.tensor,
    STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr, R: tl.constexpr, WIDTH: tl.constexpr, D: tl.constexpr,
    ENTRY_TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous(True)
    token = tl.program_id(0)
    position = tl.load(positions + token)
    if (position < 0) | ((position + 1) % ENTRY_TOKENS != 0):
        return
    lanes, ages = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, triton.next_power_of_2(R))[None, :]
    counts = (ages < R) & (ages <= position)
    mask, cols = (
        counts & (lanes < D)[:, None],
        lanes[:, None] + tl.where(ages < ENTRY_TOKENS, D if R > ENTRY_TOKENS else 0, 0),
    )
    values = earlier(x, recent, positions, rows, ages, cols, mask, STRIDE, ROW_STRIDE, R, WIDTH)
    if bias is None:
        pooled = tl.sum(values, 1) / R
    else:
        logits = earlier(x, recent, positions, rows, ages, cols + WIDTH // 2, mask, STRIDE, ROW_STRIDE, R, WIDTH)
        logits += tl.load(bias + (position - ages) % ENTRY_TOKENS * (WIDTH // 2) + cols, mask, 0.0)
        logits = tl.where(counts, logits, -float("inf"))
        odds = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        pooled = tl.sum(values * odds, 1) / tl.sum(odds, 1)
    tl.store(out + token * D + lanes, pooled, lanes < D)


def pool(x: Tensor, batch: Batch, recent: Tensor, pooling: Pooling) -> Tensor:
    out, block = x.new_empty(len(x), pooling.dim), _block(pooling.dim, pooling.tokens)
    sizes = x.stride(0), recent.stride(0), pooling.tokens, pooling.width, pooling.dim, pooling.tokens_per_entry, block
    _pool[len(x), triton.cdiv(pooling.dim, block)](x, recent, batch.positions, batch.rows, pooling.bias, out, *sizes)
    return out


@ChainedKernel
@triton.jit
def _keep_snapshot(
    x: tl.tensor, recent: tl.tensor, positions: tl.tensor, rows: tl.tensor, snapshot_rows: tl.tensor,
    STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr, R: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous(True)
    target, position = tl.load(snapshot_rows + tl.program_id(0)), tl.load(positions + tl.program_id(0))
    if target < 0:
        return
    ages = tl.arange(0, triton.next_power_of_2(R))[:, None]
    for first in range(0, WIDTH, BLOCK):
        cols = first + tl.arange(0, BLOCK)[None, :]
        mask = (ages < R) & (ages <= position) & (cols < WIDTH)
        kept = earlier(x, recent, positions, rows, ages, cols, mask, STRIDE, ROW_STRIDE, R, WIDTH)
        tl.store(recent + target.to(tl.int64) * ROW_STRIDE + (position - ages) % R * WIDTH + cols, kept, mask)


@ChainedKernel
@triton.jit
def _keep_last(
    x: tl.tensor, recent: tl.tensor, positions: tl.tensor, rows: tl.tensor, STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr, R: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous(True)
    token, cols = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    position, row = tl.load(positions + token), tl.load(rows + token)
    later = tl.minimum(token + R, tl.num_programs(0) - 1)
    ends = (tl.load(rows + later) != row) | (tl.load(positions + later) != position + R)
    mask = cols < tl.where(ends & (position >= 0), WIDTH, 0)
    to = recent + row.to(tl.int64) * ROW_STRIDE + position % R * WIDTH + cols
    tl.store(to, tl.load(x + token * STRIDE + cols, mask), mask)


def keep_recent(x: Tensor, batch: Batch, recent: Tensor) -> None:
    """Snapshots are written first, since they may need rows that the sequence is about to overwrite in its ring."""
    _, size, width = recent.shape
    tensors, sizes = (x, recent, batch.positions, batch.rows), (x.stride(0), recent.stride(0), size, width)
    if batch.has_prompts:
        _keep_snapshot[(len(x),)](*tensors, batch.snapshot_rows, *sizes, _block(width, size))
    _keep_last[len(x), triton.cdiv(width, _block(width, 1))](*tensors, *sizes, _block(width, 1))


def _block(cols: int, rows: int) -> int:
    return min(triton.next_power_of_2(cols), max(1, _PROGRAM_ELEMENTS // triton.next_power_of_2(rows)))
