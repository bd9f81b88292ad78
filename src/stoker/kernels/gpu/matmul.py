"""One GEMV and one grouped GEMM, for dense layers and experts in every format.

Both compute out[route] = finish(matrix · x[route // FAN_OUT]). For a dense layer a route is just a token. With `UP`,
the matrix is an expert's gate, and the result is its activation.
"""

from dataclasses import replace
from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from stoker.formats import ExpertLayout, Matrix
from stoker.kernels.gpu import tiles
from stoker.kernels.gpu.decoders import View, cols_per_load, decode_tile, row_multipliers
from stoker.kernels.gpu.numerics import dot, to_bf16
from stoker.kernels.ops import Routed, Slots


@triton.jit
def _row_block(VIEW: tl.constexpr, BLOCK_N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows, and the rows to read for them, which repeat the last one past the end."""
    rows = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    return rows, rows if VIEW.rows % BLOCK_N == 0 else tl.minimum(rows, VIEW.rows - 1)


@triton.jit
def _finish(
    total: tl.tensor, up: tl.tensor, data: tl.tensor, rows: tl.tensor, read: tl.tensor,
    routes: tl.tensor, live: tl.tensor, weights: tl.tensor, bias: tl.tensor, scale: tl.tensor,
    out: tl.tensor, OUT_STRIDE: tl.constexpr, VIEW: tl.constexpr, UP: tl.constexpr, ACCUMULATE: tl.constexpr,
) -> None:  # fmt: skip
    """`total` and `up` are [rows, routes]."""
    total *= row_multipliers(data, read, VIEW)[:, None]
    if bias is not None:
        total += tl.load(bias + read)[:, None]
    if weights is not None:
        scale = tl.load(weights + routes, live, 0.0)[None, :]
    total *= scale
    if UP is not None:
        total = total * tl.sigmoid(total) * (up * row_multipliers(data, read, UP)[:, None] * scale)
    to = out + routes.to(tl.int64)[None, :] * OUT_STRIDE + rows[:, None]
    mask = (rows < VIEW.rows)[:, None] & live[None, :]
    if ACCUMULATE:
        total += tl.load(to, mask)
    if out.dtype.element_ty == tl.bfloat16:
        total = to_bf16(total)
    tl.store(to, total, mask)


@triton.jit
def _partial_dots(tile: tl.tensor, x: tl.tensor, LANE: tl.constexpr) -> tl.tensor:
    """Sums only what one thread holds; the sum across threads is done once, after the loop."""
    return tl.sum(tl.reshape(tile.to(tl.float32) * x[None, :], (tile.shape[0], tile.shape[1] // LANE, LANE)), 2)


@triton.jit
def _gemv(
    x: tl.tensor, data: tl.tensor, offsets: tl.tensor, slots: tl.tensor, weights: tl.tensor, bias: tl.tensor,
    scale: tl.float32, out: tl.tensor,
    OUT_STRIDE: tl.constexpr, VIEW: tl.constexpr, UP: tl.constexpr, FAN_OUT: tl.constexpr, ACCUMULATE: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, share: tl.tensor,
) -> None:  # fmt: skip
    route = tl.program_id(1)
    if slots is not None:
        slot = tl.load(slots + route)
        if slot < 0:
            return
        data += tl.multiple_of(tl.load(offsets + slot), 256)
    rows, read = _row_block(VIEW, BLOCK_N)
    LANE: tl.constexpr = cols_per_load(VIEW)
    total = tl.zeros((BLOCK_N, BLOCK_K // LANE), tl.float32)
    up = tl.zeros_like(total)
    if share is not None:
        arrived = tl.where(tl.load(share) == slot, tl.load(share + 2) * VIEW.slice_cols, VIEW.cols)
    for first in tl.range(0, VIEW.cols, BLOCK_K, loop_unroll_factor=4):
        cols = first + tl.arange(0, BLOCK_K)
        inputs = tl.load(x + route // FAN_OUT * VIEW.cols + cols, cols < VIEW.cols, 0.0).to(tl.float32)
        dots = _partial_dots(decode_tile(data, read, first, VIEW, BLOCK_K), inputs, LANE)
        if share is not None:  # the other slices have not arrived: what they and their activations hold may be NaN
            dots = tl.where(first + LANE * tl.arange(0, BLOCK_K // LANE)[None, :] < arrived, dots, 0.0)
        total += dots
        if UP is not None:
            up += _partial_dots(decode_tile(data, read, first, UP, BLOCK_K), inputs, LANE)
    routes = tl.full((1,), route, tl.int32)
    total, up = tl.sum(total, 1, keep_dims=True), tl.sum(up, 1, keep_dims=True)
    _finish(
        total, up, data, rows, read, routes, routes >= 0, weights, bias, scale, out, OUT_STRIDE, VIEW, UP, ACCUMULATE
    )


@triton.jit
def _find_routes(
    groups: tl.tensor, tokens: tl.tensor, E: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Tiles are numbered expert after expert. Returns where this one's routes are listed, and how many are left."""
    experts = tl.arange(0, triton.next_power_of_2(E))
    counts = tl.load(groups + experts, experts < E, 0)
    ends = tl.cumsum(tl.cdiv(counts, BLOCK_M), 0)
    before = ends <= tl.program_id(1)
    expert = tl.sum(before.to(tl.int32))
    done = (tl.program_id(1) - tl.max(tl.where(before, ends, 0))) * BLOCK_M
    return groups + E + expert * tokens + done, tl.load(groups + expert, expert < E, 0) - done


@triton.jit(do_not_specialize=["tokens"])
def _gemm(
    x: tl.tensor, data: tl.tensor, offsets: tl.tensor, slots: tl.tensor, weights: tl.tensor, bias: tl.tensor,
    scale: tl.float32, out: tl.tensor,
    OUT_STRIDE: tl.constexpr, VIEW: tl.constexpr, UP: tl.constexpr, FAN_OUT: tl.constexpr, ACCUMULATE: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_M: tl.constexpr, groups: tl.tensor, tokens: tl.int32,
    E: tl.constexpr,
) -> None:  # fmt: skip
    lanes = tl.arange(0, BLOCK_M)
    if slots is not None:
        listed, left = _find_routes(groups, tokens, E, BLOCK_M)
        if left <= 0:
            return
        slot = tl.load(slots + tl.load(listed))
        if slot < 0:
            return
        data += tl.multiple_of(tl.load(offsets + slot), 256)
        live = lanes < left
        routes = tl.load(listed + lanes, live, 0)
    else:
        live = tl.program_id(1) * BLOCK_M + lanes < tokens
        routes = tl.where(live, tl.program_id(1) * BLOCK_M + lanes, 0)
    rows, read = _row_block(VIEW, BLOCK_N)
    # Weights are the left operand: tensor cores take that from registers, where a decoder leaves it.
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    up = tl.zeros_like(total)
    for first in range(0, VIEW.cols, BLOCK_K):
        cols = (first + tl.arange(0, BLOCK_K))[:, None]
        at = x + (routes // FAN_OUT * VIEW.cols)[None, :] + cols
        inputs = tl.load(at) if VIEW.cols % BLOCK_K == 0 else tl.load(at, cols < VIEW.cols, 0.0)
        total = dot(decode_tile(data, read, first, VIEW, BLOCK_K).to(tl.bfloat16), inputs, total)
        if UP is not None:
            up = dot(decode_tile(data, read, first, UP, BLOCK_K).to(tl.bfloat16), inputs, up)
    _finish(total, up, data, rows, read, routes, live, weights, bias, scale, out, OUT_STRIDE, VIEW, UP, ACCUMULATE)


def linear(x: Tensor, matrix: Matrix, out: Tensor, bias: Tensor | None, scale: float, accumulate: bool) -> None:
    view = View(matrix.format.id, matrix.rows, matrix.cols, matrix.rows, matrix.cols)
    arguments = x, matrix.data, None, None, None, bias, scale, out, out.stride(0), view, None, 1, accumulate
    if len(x) == 1:
        tile = tiles.gemv_tile(view.format, view.cols, False)
        _gemv[triton.cdiv(view.rows, tile.rows), 1](*arguments, tile.rows, tile.cols, None, num_warps=tile.warps)
    else:
        tile = tiles.gemm_tile(view.format, triton.next_power_of_2(len(x)), view.rows, view.cols, False)
        _launch_gemm(arguments, view, tile, triton.cdiv(len(x), tile.tokens), None, len(x), 0)


def experts(routed: Routed, layout: ExpertLayout, slots: Slots, groups: Tensor | None, out: Tensor) -> None:
    tokens, top_k = routed.routes.shape
    count = tokens * top_k
    activations = out.new_empty(count, layout.width)
    gate, up, down = _views(layout)
    for x, view, second, to in ((routed.x, gate, up, activations), (activations, down, None, out)):
        gated = second is not None
        weights = routed.weights if routed.weight_on_input == gated else None
        records = slots.memory, slots.offsets, routed.routes
        arguments = x, *records, weights, None, 1.0, to, view.rows, view, second, top_k if gated else 1, False
        if groups is None:
            tile = tiles.gemv_tile(view.format, view.cols, gated)
            grid, share = (triton.cdiv(view.rows, tile.rows), count), None if gated else routed.share
            _gemv[grid](*arguments, tile.rows, tile.cols, share, num_warps=tile.warps)
        else:
            num_experts = len(groups) // (tokens + 1)
            typical = triton.next_power_of_2(triton.cdiv(2 * count, num_experts))  # routing is skewed
            tile = tiles.gemm_tile(view.format, typical, view.rows, view.cols, gated)
            blocks = count // tile.tokens + min(count, num_experts)
            _launch_gemm(arguments, view, tile, blocks, groups, tokens, num_experts)


def _launch_gemm(
    arguments: tuple[object, ...], view: View, tile: tiles.Tile, blocks: int, groups: Tensor | None, *sizes: int
) -> None:
    _gemm[triton.cdiv(view.rows, tile.rows), blocks](
        *arguments, tile.rows, tile.cols, tile.tokens, groups, *sizes, num_warps=tile.warps, num_stages=tile.stages
    )


@cache
def _views(layout: ExpertLayout) -> tuple[View, View, View]:
    hidden, width, part, step = layout.hidden, layout.width, layout.slice_width, layout.slice_bytes
    gate = View(layout.gate_up.id, width, hidden, part, hidden, step)
    down = View(layout.down.id, hidden, width, hidden, part, step, layout.down_offset)
    return gate, replace(gate, offset=layout.up_offset), down
