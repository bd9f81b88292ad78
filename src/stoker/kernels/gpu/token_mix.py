"""The gated mix of a single token's residual streams, in two launches where the separate ops take five.

Each program's share of a matrix fits in its registers, so it is loaded while earlier kernels still run.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.formats import BF16, Matrix
from stoker.kernels.gpu.chain import ChainedKernel, launch_next_early, wait_for_previous
from stoker.kernels.gpu.numerics import to_bf16

_PROGRAM_ELEMENTS = 16384  # matrix elements per program


@ChainedKernel
@triton.jit
def _mix_down(
    streams: tl.tensor, norm: tl.tensor, eps: tl.float32, down: tl.tensor, normed: tl.tensor, sums: tl.tensor,
    N: tl.constexpr, H: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Multiplies BLOCK rows by the RMS norm of one stream, which each program computes for itself."""
    launch_next_early()
    stream, rows = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    cols = tl.arange(0, triton.next_power_of_2(H))[None, :]
    at = stream * H + cols
    matrix = tl.load(down + rows * (N * H) + at, (rows < ROWS) & (cols < H), 0.0)
    scales = tl.load(norm + at, cols < H, 0.0)
    wait_for_previous(False)
    row = tl.load(streams + at, cols < H, 0.0)
    row = to_bf16(row * scales * tl.rsqrt(tl.sum(row * row) / H + eps))
    products = matrix.to(tl.float32) * row.to(tl.float32)
    tl.store(sums + stream * ROWS + rows, tl.sum(products, 1, keep_dims=True), rows < ROWS)
    if tl.program_id(0) == 0:
        tl.store(normed + at, row, cols < H)


@triton.jit
def _mean(sums: tl.tensor, rows: tl.tensor, live: tl.tensor, N: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    total = tl.zeros(rows.shape, tl.float32)
    for stream in tl.static_range(N):
        total += tl.load(sums + stream * ROWS + rows, live, 0.0)
    return total / N


@ChainedKernel
@triton.jit
def _mix_up(
    normed: tl.tensor, sums: tl.tensor, up: tl.tensor, out: tl.tensor, weights: tl.tensor,
    N: tl.constexpr, H: tl.constexpr, ROWS: tl.constexpr, RANK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Computes BLOCK columns of the output from their gates in every stream."""
    launch_next_early()
    cols, ranks = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, triton.next_power_of_2(RANK))
    streams = tl.arange(0, triton.next_power_of_2(N))
    at, live = streams[None, :] * H + cols[:, None], (streams < N)[None, :] & (cols < H)[:, None]
    matrix = tl.load(up + at[:, :, None] * RANK + ranks, live[:, :, None] & (ranks < RANK), 0.0)
    wait_for_previous(False)
    inputs, low = tl.load(normed + at, live, 0.0).to(tl.float32), _mean(sums, ranks, ranks < RANK, N, ROWS)
    logits = tl.sum(matrix.to(tl.float32) * to_bf16(low * tl.sigmoid(low)).to(tl.float32), 2)
    tl.store(out + cols, to_bf16(tl.sum(inputs * tl.sigmoid(logits), 1) / N), cols < H)
    if ROWS > RANK:  # noqa: SIM102 (the outer test is decided at compile time)
        if tl.program_id(0) == 0:
            shares = 2.0 * tl.sigmoid(_mean(sums, RANK + streams, streams < N, N, ROWS))
            tl.store(weights + streams, shares, streams < N)


def mix_token(streams: Tensor, norm: Tensor, eps: float, matrices: Sequence[Matrix]) -> tuple[Tensor, Tensor] | None:
    if len(streams) > 1 or any(matrix.format is not BF16 for matrix in matrices):
        return None
    down, up = matrices
    (count, hidden), rank = norm.shape, up.cols
    normed, sums = torch.empty_like(streams, dtype=torch.bfloat16), streams.new_empty(count, down.rows)
    outs = normed.new_empty(1, hidden), streams.new_empty(1, 1, down.rows - rank)
    sizes, block = (count, hidden, down.rows), _block(hidden)
    _mix_down[triton.cdiv(down.rows, block), count](
        streams, norm, eps, down.data.view(torch.bfloat16), normed, sums, *sizes, block
    )
    block = _block(triton.next_power_of_2(count) * rank)
    _mix_up[(triton.cdiv(hidden, block),)](normed, sums, up.data.view(torch.bfloat16), *outs, *sizes, rank, block)
    return outs


def _block(row_elements: int) -> int:
    return max(1, _PROGRAM_ELEMENTS // triton.next_power_of_2(row_elements))
