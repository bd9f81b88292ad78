"""The gated mix of a few tokens' residual streams, in two launches where the separate ops take five.

Each program's share of a matrix fits in its registers, so it is loaded while earlier kernels still run. The tokens
then go through one loop, so each runs the same instructions in a step of any size.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.formats import BF16, Matrix
from stoker.kernels.gpu.chain import ChainedKernel, launch_next_early, wait_for_previous
from stoker.kernels.gpu.numerics import to_bf16
from stoker.kernels.tables import MAX_INVARIANT_TOKENS

_PROGRAM_ELEMENTS = 16384  # matrix elements per program


@ChainedKernel
@triton.jit(do_not_specialize=["tokens"])
def _mix_down(
    streams: tl.tensor, norm: tl.tensor, eps: tl.float32, down: tl.tensor, normed: tl.tensor, sums: tl.tensor,
    tokens: tl.int32, N: tl.constexpr, H: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Multiplies BLOCK rows by the RMS norm of one stream, which each program computes for itself."""
    launch_next_early()
    stream, rows = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    cols = tl.arange(0, triton.next_power_of_2(H))[None, :]
    at = stream * H + cols
    matrix = tl.load(down + rows * (N * H) + at, (rows < ROWS) & (cols < H), 0.0)
    scales = tl.load(norm + at, cols < H, 0.0)
    wait_for_previous(False)
    for token in tl.range(tokens, disable_licm=True):  # a hoisted float32 copy of the matrix would cost occupancy
        row = tl.load(streams + token * N * H + at, cols < H, 0.0)
        row = to_bf16(row * scales * tl.rsqrt(tl.sum(row * row) / H + eps))
        products = matrix.to(tl.float32) * row.to(tl.float32)
        tl.store(sums + (token * N + stream) * ROWS + rows, tl.sum(products, 1, keep_dims=True), rows < ROWS)
        if tl.program_id(0) == 0:
            tl.store(normed + token * N * H + at, row, cols < H)


@triton.jit
def _mean(sums: tl.tensor, rows: tl.tensor, live: tl.tensor, N: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    total = tl.zeros(rows.shape, tl.float32)
    for stream in tl.static_range(N):
        total += tl.load(sums + stream * ROWS + rows, live, 0.0)
    return total / N


@triton.jit
def _expand(matrix: tl.tensor, low: tl.tensor) -> tl.tensor:
    return tl.sum(matrix.to(tl.float32) * to_bf16(low * tl.sigmoid(low)).to(tl.float32), 2)


@ChainedKernel
@triton.jit(do_not_specialize=["tokens"])
def _mix_up(
    normed: tl.tensor, sums: tl.tensor, up: tl.tensor, out: tl.tensor, weights: tl.tensor,
    tokens: tl.int32, N: tl.constexpr, H: tl.constexpr, ROWS: tl.constexpr, RANK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Computes BLOCK columns of the output from their gates in every stream.

    The ranks are cut after FIRST, since padding them all to a power of two would take too many registers.
    """
    launch_next_early()
    cols, streams = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, triton.next_power_of_2(N))
    at, live = streams[None, :] * H + cols[:, None], (streams < N)[None, :] & (cols < H)[:, None]
    FIRST: tl.constexpr = triton.next_power_of_2(RANK) // 2
    first, rest = tl.arange(0, FIRST), FIRST + tl.arange(0, triton.next_power_of_2(RANK - FIRST))
    first_matrix = tl.load(up + at[:, :, None] * RANK + first, live[:, :, None], 0.0)
    rest_matrix = tl.load(up + at[:, :, None] * RANK + rest, live[:, :, None] & (rest < RANK), 0.0)
    wait_for_previous(False)
    for token in range(tokens):
        inputs, own_sums = tl.load(normed + token * N * H + at, live, 0.0).to(tl.float32), sums + token * N * ROWS
        first_low, rest_low = _mean(own_sums, first, True, N, ROWS), _mean(own_sums, rest, rest < RANK, N, ROWS)
        logits = _expand(first_matrix, first_low) + _expand(rest_matrix, rest_low)
        tl.store(out + token * H + cols, to_bf16(tl.sum(inputs * tl.sigmoid(logits), 1) / N), cols < H)
        if ROWS > RANK:  # noqa: SIM102 (the outer test is decided at compile time)
            if tl.program_id(0) == token % tl.num_programs(0):
                shares = 2.0 * tl.sigmoid(_mean(own_sums, RANK + streams, streams < N, N, ROWS))
                tl.store(weights + token * N + streams, shares, streams < N)


def mix_token(streams: Tensor, norm: Tensor, eps: float, matrices: Sequence[Matrix]) -> tuple[Tensor, Tensor] | None:
    if len(streams) > MAX_INVARIANT_TOKENS or any(matrix.format is not BF16 for matrix in matrices):
        return None
    down, up = matrices
    (tokens, count, hidden), rank = streams.shape, up.cols
    normed, sums = torch.empty_like(streams, dtype=torch.bfloat16), streams.new_empty(tokens, count, down.rows)
    outs = normed.new_empty(tokens, hidden), streams.new_empty(tokens, 1, down.rows - rank)
    sizes, block = (tokens, count, hidden, down.rows), _block(hidden)
    _mix_down[triton.cdiv(down.rows, block), count](
        streams, norm, eps, down.data.view(torch.bfloat16), normed, sums, *sizes, block
    )
    block = _block(triton.next_power_of_2(count) * rank)
    _mix_up[(triton.cdiv(hidden, block),)](normed, sums, up.data.view(torch.bfloat16), *outs, *sizes, rank, block)
    return outs


def _block(row_elements: int) -> int:
    return max(1, _PROGRAM_ELEMENTS // triton.next_power_of_2(row_elements))
