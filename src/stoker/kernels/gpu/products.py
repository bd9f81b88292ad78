"""One GEMV and one grouped GEMM, for dense layers and experts in every format.

Both compute out[route] = finish(matrix · x[route // fan_out]), where `finish` applies scales, biases and the
activation. For a dense layer, a route is just a token.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from stoker.formats import Activation
from stoker.kernels.gpu.chain import ChainedKernel, wait_for_previous, warm_l2
from stoker.kernels.gpu.decoders import decode_tile, group_dots, input_cols, row_biases, row_multipliers
from stoker.kernels.gpu.fields import BF16, constant
from stoker.kernels.gpu.numerics import await_dots, dot, to_bf16, to_f16
from stoker.kernels.gpu.views import View

_WARMED_BYTES, _FEW_PROGRAMS = tl.constexpr(2 << 20), tl.constexpr(32)


@dataclass(frozen=True)
class GemmSpec:
    """The compile-time description of a matmul. With `up`, `view` is the gate, and the result is their activation."""

    view: View
    out_stride: int
    up: View | None = None
    activation: Activation = Activation()
    fan_out: int = 1
    accumulate: bool = False
    logit_stride: int = 0  # unless 0, the routes' weights are logits, whose sigmoids scale the activation
    stack: "Stack | None" = None


@dataclass(frozen=True)
class Stack:
    """Dense matrices along the grid's third axis, each with its own part of a token's input and of its output."""

    count: int
    x_step: int
    data_step: int
    out_step: int


@triton.jit
def _member(x: tl.tensor, data: tl.tensor, out: tl.tensor, STACK: tl.constexpr) -> tl.tuple:
    index = tl.program_id(2)
    return x + index * STACK.x_step, data + index * STACK.data_step, out + index * STACK.out_step


@triton.jit
def _row_block(block: tl.tensor, VIEW: tl.constexpr, BLOCK_N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns this program's output rows, and the matrix rows to read for them, which are clamped to the last."""
    rows = block * BLOCK_N + tl.arange(0, BLOCK_N)
    return rows, rows if VIEW.rows % BLOCK_N == 0 else tl.minimum(rows, VIEW.rows - 1)


@triton.jit
def _warm_rows(data: tl.tensor, VIEW: tl.constexpr, BLOCK_N: tl.constexpr) -> None:
    """Brings this program's rows of a small dense matrix into L2. A large matrix would slow the running kernel."""
    ROW_BYTES: tl.constexpr = VIEW.cols // VIEW.codes.cols * VIEW.codes.parts[0] // 8
    ROWS: tl.constexpr = min(BLOCK_N, VIEW.rows)
    if VIEW.rows * ROW_BYTES <= _WARMED_BYTES:
        warm_l2(data + tl.minimum(tl.program_id(0) * BLOCK_N, VIEW.rows - ROWS) * ROW_BYTES, ROWS * ROW_BYTES)


@triton.jit
def _activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION.limit < 1e30:
        gate, up = tl.minimum(gate, ACTIVATION.limit), tl.clamp(up, -ACTIVATION.limit, ACTIVATION.limit)
    slope = ACTIVATION.steepness + ACTIVATION.cubic * gate * gate if ACTIVATION.cubic > 0 else ACTIVATION.steepness
    return gate * tl.sigmoid(slope * gate) * (up + ACTIVATION.up_shift)


@triton.jit
def _row_terms(data: tl.tensor, up_data: tl.tensor, read: tl.tensor, bias: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """Returns each row's multiplier and bias, followed by those of the up matrix if there is one."""
    biases = row_biases(data, read, constant(SPEC.view)) if bias is None else tl.load(bias + read)
    terms = row_multipliers(data, read, constant(SPEC.view)), biases  # type: tuple
    if SPEC.up is not None:
        terms += row_multipliers(up_data, read, constant(SPEC.up)), row_biases(up_data, read, constant(SPEC.up))
    return terms


@triton.jit
def _target(
    rows: tl.tensor, routes: tl.tensor, live: tl.tensor, weights: tl.tensor, scale: tl.tensor, out: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Returns the output's pointers and mask, the values to add the results to, and each route's scale."""
    if weights is not None:
        scale = tl.load(weights + routes * max(1, SPEC.logit_stride), live, 0.0)[None, :]
    to = out + routes.to(tl.int64)[None, :] * SPEC.out_stride + rows[:, None]
    mask = (rows < SPEC.view.rows)[:, None] & live[None, :]
    return to, mask, tl.load(to, mask) if SPEC.accumulate else 0.0, scale


@triton.jit
def _finish(total: tl.tensor, up: tl.tensor, terms: tl.tuple, target: tl.tuple, SPEC: tl.constexpr) -> None:
    """Applies scales, biases and the activation to `total` and `up`, both [rows, routes], and stores the result."""
    to, mask, before, scale = target
    total, biases = total * terms[0][:, None], terms[1][:, None]
    if SPEC.up is None:
        total = (total + biases) * scale
    else:
        up *= terms[2][:, None]
        if SPEC.logit_stride > 0:
            total = _activate(total, up, constant(SPEC.activation)) * tl.sigmoid(scale)
        else:
            total = _activate(total * scale + biases, up * scale + terms[3][:, None], constant(SPEC.activation))
    if SPEC.accumulate:
        total += before
    if to.dtype.element_ty == tl.bfloat16:
        total = to_bf16(total)
    elif to.dtype.element_ty == tl.float16:
        total = to_f16(total)
    tl.store(to, total, mask)


@ChainedKernel
@triton.jit
def gemv(
    x: tl.tensor, data: tl.tensor, up_data: tl.tensor, table: tl.tensor, up_table: tl.tensor, offsets: tl.tensor,
    slots: tl.tensor, weights: tl.tensor, bias: tl.tensor, scale: tl.float32, out: tl.tensor, SPEC: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, share: tl.tensor,
) -> None:  # fmt: skip
    """In the loop, a thread sums only the products that it holds. The sum across threads is done once, afterwards."""
    if SPEC.stack is not None:
        x, data, out = _member(x, data, out, constant(SPEC.stack))
    if slots is None:
        _warm_rows(data, constant(SPEC.view), BLOCK_N)
        if up_data is not None:
            _warm_rows(up_data, constant(SPEC.up), BLOCK_N)
    VIEW: tl.constexpr = SPEC.view
    route = tl.program_id(1)
    if slots is not None:
        wait_for_previous(False)
        slot = tl.load(slots + route)
        if slot < 0:
            return
        data += tl.multiple_of(tl.load(offsets + slot), 256)
    if up_data is None:
        up_data = data
    rows, read = _row_block(tl.program_id(0), VIEW, BLOCK_N)
    terms = _row_terms(data, up_data, read, bias, SPEC)  # early, so that the loop's loads hide its latency
    if slots is None:
        wait_for_previous(VIEW.rows <= _FEW_PROGRAMS * BLOCK_N)
    routes = tl.full((1,), route, tl.int32)
    target = _target(rows, routes, routes >= 0, weights, scale, out, SPEC)
    x += route // SPEC.fan_out * VIEW.cols
    total = tl.zeros((BLOCK_N, BLOCK_K // VIEW.group), tl.float32)
    up = tl.zeros((BLOCK_N, 1 if SPEC.up is None else BLOCK_K // SPEC.up.group), tl.float32)
    if share is not None:
        arrived = tl.where(tl.load(share) == slot, tl.load(share + 2) * VIEW.slice_cols, VIEW.cols)
    for first in tl.range(0, VIEW.cols, BLOCK_K, loop_unroll_factor=2):
        dots = group_dots(data, table, read, first, x, VIEW, BLOCK_K)
        if share is not None:  # the other slices have not arrived, so their weights and activations may be NaN
            dots = tl.where(first + VIEW.group * tl.arange(0, BLOCK_K // VIEW.group)[None, :] < arrived, dots, 0.0)
        total += dots
        if SPEC.up is not None:
            up += group_dots(up_data, up_table, read, first, x, constant(SPEC.up), BLOCK_K)
    _finish(tl.sum(total, 1, keep_dims=True), tl.sum(up, 1, keep_dims=True), terms, target, SPEC)


@triton.jit
def _find_routes(
    tile: tl.tensor, groups: tl.tensor, tokens: tl.tensor, E: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns where this tile's routes are listed, and how many its expert has left. Tiles are numbered by expert."""
    experts = tl.arange(0, triton.next_power_of_2(E))
    counts = tl.load(groups + experts, experts < E, 0)
    ends = tl.cumsum(tl.cdiv(counts, BLOCK_M), 0)
    before = ends <= tile
    expert = tl.sum(before.to(tl.int32))
    done = (tile - tl.max(tl.where(before, ends, 0))) * BLOCK_M
    return groups + E + expert * tokens + done, tl.load(groups + expert, expert < E, 0) - done


@triton.jit
def _input_tile(
    starts: tl.tensor, data: tl.tensor, first: tl.tensor, VIEW: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    cols = first + tl.arange(0, BLOCK_K)
    at = starts[None, :] + input_cols(data, cols, VIEW)[:, None]
    return tl.load(at) if VIEW.cols % BLOCK_K == 0 else tl.load(at, cols[:, None] < VIEW.cols, 0.0)


@ChainedKernel
@triton.jit(do_not_specialize=["tokens"])
def gemm(
    x: tl.tensor, data: tl.tensor, up_data: tl.tensor, table: tl.tensor, up_table: tl.tensor, offsets: tl.tensor,
    slots: tl.tensor, weights: tl.tensor, bias: tl.tensor, scale: tl.float32, out: tl.tensor, SPEC: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_M: tl.constexpr, groups: tl.tensor, tokens: tl.int32,
    E: tl.constexpr, GROUP_M: tl.constexpr,
) -> None:  # fmt: skip
    if SPEC.stack is not None:
        x, data, out = _member(x, data, out, constant(SPEC.stack))
    if slots is None and BLOCK_M <= 32:
        _warm_rows(data, constant(SPEC.view), BLOCK_N)
    wait_for_previous(False)
    VIEW: tl.constexpr = SPEC.view
    tile, row_block = tl.program_id(1), tl.program_id(0)
    if GROUP_M > 1:
        tile, row_block = tl.swizzle2d(tile, row_block, tl.num_programs(1), tl.num_programs(0), GROUP_M)
    lanes = tl.arange(0, BLOCK_M)
    if slots is not None:
        listed, left = _find_routes(tile, groups, tokens, E, BLOCK_M)
        if left <= 0:
            return
        slot = tl.load(slots + tl.load(listed))
        if slot < 0:
            return
        data += tl.multiple_of(tl.load(offsets + slot), 256)
        live = lanes < left
        routes = tl.load(listed + lanes, live, 0)
    else:
        live = tile * BLOCK_M + lanes < tokens
        routes = tl.where(live, tile * BLOCK_M + lanes, 0)
    if up_data is None:
        up_data = data
    rows, read = _row_block(row_block, VIEW, BLOCK_N)
    if SPEC.stack is None:
        starts = x + routes // SPEC.fan_out * VIEW.cols
    else:
        starts = x + routes.to(tl.int64) * (SPEC.stack.count * SPEC.stack.x_step)
    # Weights are the left operand, because tensor cores can take that from the registers where a decoder leaves it.
    DECODES: tl.constexpr = VIEW.codes.kind != BF16 or (SPEC.up is not None and SPEC.up.codes.kind != BF16)
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    up = tl.zeros_like(total)
    for first in range(0, VIEW.cols, BLOCK_K):
        inputs = _input_tile(starts, data, first, VIEW, BLOCK_K)
        total = dot(to_bf16(decode_tile(data, table, read, first, VIEW, BLOCK_K)), inputs, total)
        if SPEC.up is not None:
            if VIEW.order_start is not None or SPEC.up.order_start is not None:
                inputs = _input_tile(starts, up_data, first, constant(SPEC.up), BLOCK_K)
            up = dot(to_bf16(decode_tile(up_data, up_table, read, first, constant(SPEC.up), BLOCK_K)), inputs, up)
        if DECODES and BLOCK_N >= 64:
            await_dots()
    terms = _row_terms(data, up_data, read, bias, SPEC)
    _finish(total, up, terms, _target(rows, routes, live, weights, scale, out, SPEC), SPEC)
