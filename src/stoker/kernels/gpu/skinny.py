"""A skinny GEMM: a dense matrix times up to 8 tokens on tensor cores, in the time that reading the matrix takes.

A decode step is too short for the ordinary GEMM, which passes its tiles through shared memory and has too few programs.
Here each warp takes its own columns of the same few rows, and the warps' sums are added at the end.

A tensor core wants four neighbouring threads to share a row, with eight rows to a warp. A load that is four chunks wide
comes out in just that layout. So a program's block is loaded as a tall tile of that width, whose *strips* are pieces of
the matrix's rows. Each thread then has other columns than the instruction expects, but the inputs are loaded in the
same order, so the sums are the same. Nothing moves between threads.

The instruction always takes 8 tokens, and treats each alone. So a token's result does not depend on the others.
"""

import triton
import triton.language as tl

from stoker.kernels.gpu.chain import ChainedKernel, wait_for_previous
from stoker.kernels.gpu.decoders import decode_tile, input_cols
from stoker.kernels.gpu.epilogue import FEW_PROGRAMS, block_rows, finish, output_target, row_terms, stack_member
from stoker.kernels.gpu.fields import constant
from stoker.kernels.gpu.numerics import dot, opaque, to_bf16
from stoker.kernels.tables import MAX_INVARIANT_TOKENS

_TOKENS = tl.constexpr(MAX_INVARIANT_TOKENS)


@triton.jit
def _locate_strips(
    strips: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr, WARPS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each strip's row and first column in a block. Triton deals a tile's rows out to its warps in eights."""
    row = strips // (8 * WARPS) % (ROWS // 8) * 8 + strips % 8
    return row, strips // 8 % WARPS * (COLS // WARPS) + strips // (ROWS * WARPS) * WIDTH


@triton.jit
def _as_operand(tile: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """Turns strips into [WARPS, ROWS, COLS // WARPS], with the columns in the order in which threads hold them."""
    WIDTH: tl.constexpr = tile.shape[1]
    tile = tl.reshape(opaque(tile), (COLS // WARPS // WIDTH, ROWS // 8, WARPS, 8, 4, WIDTH // 8, 2))
    return tl.reshape(tl.permute(tile, (2, 1, 3, 0, 5, 4, 6)), (WARPS, ROWS, COLS // WARPS))


@triton.jit
def _weights(
    data: tl.tensor, table: tl.tensor, first_col: tl.tensor,
    VIEW: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, WARPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    WIDTH: tl.constexpr = 4 * VIEW.chunk
    rows, starts = _locate_strips(tl.arange(0, ROWS * COLS // WIDTH), ROWS, COLS, WARPS, WIDTH)
    rows = tl.minimum(tl.program_id(0) * ROWS + rows, VIEW.rows - 1)
    starts = first_col + starts[:, None]
    if VIEW.cols % COLS != 0:  # a strip beyond the last column repeats the first, and meets inputs of zero
        starts = tl.where(starts < VIEW.cols, starts, 0)
    tile = decode_tile(data, table, rows, starts, VIEW, WIDTH)
    return to_bf16(tile)


@triton.jit
def _inputs(
    x: tl.tensor, data: tl.tensor, first_col: tl.tensor, tokens: tl.tensor, X_STRIDE: tl.constexpr,
    VIEW: tl.constexpr, COLS: tl.constexpr, WARPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A thread can load only 8 inputs at once, so the parts of its chunk lie below each other in the loaded tile."""
    CHUNK: tl.constexpr = VIEW.chunk
    LOAD: tl.constexpr = min(8, CHUNK)
    STRIPS: tl.constexpr = _TOKENS * COLS // (4 * CHUNK)
    down, across = tl.arange(0, CHUNK // LOAD * STRIPS)[:, None], tl.arange(0, 4 * LOAD)[None, :]
    token, starts = _locate_strips(down % STRIPS, _TOKENS, COLS, WARPS, 4 * CHUNK)
    cols = first_col + starts + down // STRIPS * LOAD + (across // LOAD * CHUNK + across % LOAD)
    live = token < tokens if VIEW.cols % COLS == 0 else (token < tokens) & (cols < VIEW.cols)
    inputs = tl.load(x + token * X_STRIDE + input_cols(data, cols, VIEW), live, 0.0)
    inputs = tl.permute(tl.reshape(inputs, (CHUNK // LOAD, STRIPS, 4, LOAD)), (1, 2, 0, 3))
    return tl.permute(_as_operand(tl.reshape(inputs, (STRIPS, 4 * CHUNK)), _TOKENS, COLS, WARPS), (0, 2, 1))


@ChainedKernel
@triton.jit(do_not_specialize=["tokens"])
def skinny_gemm(
    x: tl.tensor, data: tl.tensor, up_data: tl.tensor, table: tl.tensor, up_table: tl.tensor, offsets: tl.tensor,
    slots: tl.tensor, weights: tl.tensor, bias: tl.tensor, scale: tl.float32, out: tl.tensor, SPEC: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, WARPS: tl.constexpr, WAITS_LATE: tl.constexpr, tokens: tl.int32,
) -> None:  # fmt: skip
    """It takes the same arguments as the other matmuls, but has no use for `offsets` and `slots`.

    With WAITS_LATE, the first weights are decoded while earlier kernels still run.
    """
    if SPEC.stack is not None:
        x, data, out = stack_member(x, data, out, constant(SPEC.stack))
    if up_data is None:
        up_data = data
    VIEW: tl.constexpr = SPEC.view
    X_STRIDE: tl.constexpr = VIEW.cols if SPEC.stack is None else SPEC.stack.count * SPEC.stack.x_step
    rows, read = block_rows(tl.program_id(0), VIEW, BLOCK_N)
    terms = row_terms(data, up_data, read, bias, SPEC)
    if not WAITS_LATE:
        wait_for_previous(False)
    total = tl.zeros((WARPS, BLOCK_N, _TOKENS), tl.float32)
    up = tl.zeros_like(total)
    for first in tl.range(0, VIEW.cols, BLOCK_K, num_stages=1):
        tile = _weights(data, table, first, VIEW, BLOCK_N, BLOCK_K, WARPS)
        if SPEC.up is not None:
            up_tile = _weights(up_data, up_table, first, constant(SPEC.up), BLOCK_N, BLOCK_K, WARPS)
        if WAITS_LATE:
            wait_for_previous(VIEW.rows <= FEW_PROGRAMS * BLOCK_N)
        inputs = _inputs(x, data, first, tokens, X_STRIDE, VIEW, BLOCK_K, WARPS)
        total = dot(_as_operand(tile, BLOCK_N, BLOCK_K, WARPS), inputs, total)
        if SPEC.up is not None:
            if VIEW.chunk != SPEC.up.chunk or VIEW.order_start is not None or SPEC.up.order_start is not None:
                inputs = _inputs(x, up_data, first, tokens, X_STRIDE, constant(SPEC.up), BLOCK_K, WARPS)
            up = dot(_as_operand(up_tile, BLOCK_N, BLOCK_K, WARPS), inputs, up)
    routes = tl.arange(0, _TOKENS)
    target = output_target(rows, routes, routes < tokens, weights, scale, out, SPEC)
    finish(tl.sum(total, 0), tl.sum(up, 0), terms, target, SPEC)
