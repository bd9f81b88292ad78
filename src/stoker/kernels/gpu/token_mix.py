"""The gated mix of a few tokens' residual streams, in two launches where the separate ops take five.

Each program's share of a matrix fits in its registers, so it is decoded while earlier kernels still run. The tokens
then go through one loop, so each runs the same instructions in a step of any size.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.formats import Matrix
from stoker.kernels.gpu.chain import ChainedKernel, launch_next_early, wait_for_previous
from stoker.kernels.gpu.decoders import decode_tile, row_multipliers
from stoker.kernels.gpu.numerics import to_bf16
from stoker.kernels.gpu.views import View, code_table, dense_view
from stoker.kernels.tables import MAX_INVARIANT_TOKENS

_PROGRAM_ELEMENTS = 16384  # matrix elements per program


@triton.jit
def _decode_span(
    data: tl.tensor, table: tl.tensor, rows: tl.tensor, start: tl.tensor, VIEW: tl.constexpr, COUNT: tl.constexpr
) -> tl.tuple:
    """Decodes COUNT columns from `start` on, and returns pairs of a BF16 tile and its columns, counted from `start`.

    A tile's width is a power of two, and padding to one would take too many registers. So a second tile ends at the
    last column, with zeros where it overlaps the first. Neither reads beyond the span.
    """
    FIRST: tl.constexpr = triton.next_power_of_2(COUNT + 1) // 2
    tiles = ((_narrow(decode_tile(data, table, rows, start, VIEW, FIRST)), tl.arange(0, FIRST)),)  # type: tuple
    if COUNT > FIRST:
        REST: tl.constexpr = triton.next_power_of_2(COUNT - FIRST)
        cols = COUNT - REST + tl.arange(0, REST)
        tile = decode_tile(data, table, rows, start + (COUNT - REST), VIEW, REST)
        if FIRST + REST > COUNT:
            tile = tl.where(cols[None, :] >= FIRST, tile, 0.0)
        tiles += ((_narrow(tile), cols),)
    return tiles


@triton.jit
def _narrow(tile: tl.tensor) -> tl.tensor:
    """Rounds decoded weights to BF16, which halves the registers that hold them."""
    return tile if tile.dtype == tl.bfloat16 else to_bf16(tile.to(tl.float32))


@ChainedKernel
@triton.jit(do_not_specialize=["tokens"])
def _mix_down(
    streams: tl.tensor, norm: tl.tensor, eps: tl.float32, down: tl.tensor, table: tl.tensor,
    normed: tl.tensor, sums: tl.tensor, tokens: tl.int32,
    N: tl.constexpr, H: tl.constexpr, ROWS: tl.constexpr,
    VIEW: tl.constexpr, FIRST_ROW: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Multiplies BLOCK rows by the RMS norm of one stream, which each program computes for itself.

    The matrix holds those of the projection's ROWS that begin at FIRST_ROW.
    """
    launch_next_early()
    stream, rows = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    read_rows = tl.minimum(rows, VIEW.rows - 1)
    tiles = _decode_span(down, table, read_rows, stream * H, VIEW, H)
    multipliers, scales = row_multipliers(down, read_rows, VIEW), ()  # type: (tl.tensor, tuple)
    for part in tl.static_range(len(tiles)):
        scales += (tl.load(norm + stream * H + tiles[part][1][None, :]),)
    wait_for_previous(False)
    for token in tl.range(tokens, disable_licm=True):  # a hoisted float32 copy of the matrix would cost occupancy
        start, inputs, squares = (token * N + stream) * H, (), 0.0  # type: (tl.tensor, tuple, tl.tensor)
        for part in tl.static_range(len(tiles)):
            cols = tiles[part][1][None, :]
            inputs += (tl.load(streams + start + cols),)
            is_own = cols >= part * tiles[0][1].shape[0]  # the tiles may overlap
            squares += tl.sum(tl.where(is_own, inputs[part] * inputs[part], 0.0))
        total = tl.zeros((BLOCK,), tl.float32)
        for part in tl.static_range(len(tiles)):
            row = to_bf16(inputs[part] * scales[part] * tl.rsqrt(squares / H + eps))
            total += tl.sum(tiles[part][0].to(tl.float32) * row.to(tl.float32), 1)
            if FIRST_ROW + tl.program_id(0) == 0:
                tl.store(normed + start + tiles[part][1][None, :], row)
        tl.store(sums + (token * N + stream) * ROWS + FIRST_ROW + rows, total * multipliers, rows < VIEW.rows)


@triton.jit
def _mean(sums: tl.tensor, rows: tl.tensor, live: tl.tensor, N: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    total = tl.zeros(rows.shape, tl.float32)
    for stream in tl.static_range(N):
        total += tl.load(sums + stream * ROWS + rows, live, 0.0)
    return total / N


@ChainedKernel
@triton.jit(do_not_specialize=["tokens"])
def _mix_up(
    normed: tl.tensor, sums: tl.tensor, up: tl.tensor, table: tl.tensor, out: tl.tensor, weights: tl.tensor,
    tokens: tl.int32, N: tl.constexpr, H: tl.constexpr, ROWS: tl.constexpr, VIEW: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Computes BLOCK columns of the output from their gates in every stream."""
    launch_next_early()
    RANK: tl.constexpr = VIEW.cols
    cols, streams = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, triton.next_power_of_2(N))
    at, live = streams[None, :] * H + cols[:, None], (streams < N)[None, :] & (cols < H)[:, None]
    rows = tl.reshape(tl.where(live, at, 0), (at.numel,))
    tiles, multipliers = _decode_span(up, table, rows, 0, VIEW, RANK), row_multipliers(up, rows, VIEW)
    wait_for_previous(False)
    for token in range(tokens):
        inputs, own_sums = tl.load(normed + token * N * H + at, live, 0.0).to(tl.float32), sums + token * N * ROWS
        logits = tl.zeros(rows.shape, tl.float32)
        for part in tl.static_range(len(tiles)):
            low = _mean(own_sums, tiles[part][1], True, N, ROWS)
            logits += tl.sum(tiles[part][0].to(tl.float32) * to_bf16(low * tl.sigmoid(low)).to(tl.float32), 1)
        gates = tl.sigmoid(tl.reshape(logits * multipliers, at.shape))
        tl.store(out + token * H + cols, to_bf16(tl.sum(inputs * gates, 1) / N), cols < H)
        if ROWS > RANK:  # noqa: SIM102 (the outer test is decided at compile time)
            if tl.program_id(0) == token % tl.num_programs(0):
                shares = 2.0 * tl.sigmoid(_mean(own_sums, RANK + streams, streams < N, N, ROWS))
                tl.store(weights + token * N + streams, shares, streams < N)


def mix_token(streams: Tensor, norm: Tensor, eps: float, matrices: Sequence[Matrix]) -> tuple[Tensor, Tensor] | None:
    """The first projection takes a launch for each of its matrices. It has two if its rows differ in format."""
    (tokens, count, hidden), (*downs, up) = streams.shape, matrices
    if tokens > MAX_INVARIANT_TOKENS or not (_is_fusable(up, up.cols) and all(_is_fusable(d, hidden) for d in downs)):
        return None
    rows = sum(down.rows for down in downs)
    normed, sums = torch.empty_like(streams, dtype=torch.bfloat16), streams.new_empty(tokens, count, rows)
    outs = normed.new_empty(tokens, hidden), streams.new_empty(tokens, 1, rows - up.cols)
    sizes, block, first_row = (tokens, count, hidden, rows), _block(hidden), 0
    for down in downs:
        _mix_down[triton.cdiv(down.rows, block), count](
            streams, norm, eps, *_pointers(down), normed, sums, *sizes, _view(down), first_row, block
        )
        first_row += down.rows
    block = _block(triton.next_power_of_2(count) * up.cols)
    _mix_up[(triton.cdiv(hidden, block),)](normed, sums, *_pointers(up), *outs, *sizes, _view(up), block)
    return outs


def _is_fusable(matrix: Matrix, span: int) -> bool:
    """A span of columns must consist of whole chunks, and act-order would scatter it over the row."""
    return span % _view(matrix).chunk == 0 and not matrix.format.ordered


def _view(matrix: Matrix) -> View:
    return dense_view(matrix.format, matrix.rows, matrix.cols)


def _pointers(matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    return matrix.data, code_table(matrix.format, matrix.data.device)


def _block(row_elements: int) -> int:
    return max(1, _PROGRAM_ELEMENTS // triton.next_power_of_2(row_elements))
