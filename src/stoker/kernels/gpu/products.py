"""One GEMV and one grouped GEMM, for dense layers and experts in every format. `epilogue.py` says what they compute."""

import triton
import triton.language as tl

from stoker.kernels.gpu.chain import ChainedKernel, wait_for_previous, warm_l2
from stoker.kernels.gpu.decoders import decode_tile, group_dots, input_cols, load_tile
from stoker.kernels.gpu.epilogue import block_rows, finish, output_target, row_terms, stack_member
from stoker.kernels.gpu.fields import BF16, constant
from stoker.kernels.gpu.numerics import await_dots, dot, to_bf16

_WARMED_BYTES = tl.constexpr(2 << 20)


@triton.jit
def _add(first: tl.tuple, second: tl.tuple) -> tl.tuple:
    sums = ()  # type: tuple
    for index in tl.static_range(len(first)):
        sums += (first[index] + second[index],)
    return sums


@triton.jit
def _sum_side_by_side(totals: tl.tuple) -> tl.tensor:
    """Sums each token's [rows, groups] over its groups, and returns [rows, tokens]."""
    sums = tl.sum(totals[0], 1, keep_dims=True)
    for index in tl.static_range(1, len(totals)):
        sums = tl.where(tl.arange(0, len(totals))[None, :] == index, tl.sum(totals[index], 1, keep_dims=True), sums)
    return sums


@ChainedKernel
@triton.jit(do_not_specialize=["count"])
def gemv(
    x: tl.tensor, data: tl.tensor, up_data: tl.tensor, table: tl.tensor, up_table: tl.tensor, offsets: tl.tensor,
    slots: tl.tensor, weights: tl.tensor, bias: tl.tensor, scale: tl.float32, out: tl.tensor, SPEC: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_M: tl.constexpr, count: tl.int32, share: tl.tensor,
) -> None:  # fmt: skip
    """A program runs BLOCK_M of the `count` routes. They must use the same matrix, so for experts that is one route.

    In the loop, a thread sums only the products that it holds. The sum across threads is done once, afterwards. The
    order of a route's sums depends on BLOCK_K alone, so its result does not depend on the other routes.
    """
    if SPEC.stack is not None:
        x, data, out = stack_member(x, data, out, constant(SPEC.stack))
    VIEW: tl.constexpr = SPEC.view
    # An expert's down matrix follows its gate and up, which could start only once the slot and its weights were ready.
    # So it is decoded while they still run, as a dense matrix is.
    WAITS_LATE: tl.constexpr = slots is None or SPEC.up is None
    first_route = tl.program_id(1) * BLOCK_M
    if not WAITS_LATE:
        wait_for_previous(False)
    if slots is not None:
        slot = tl.load(slots + first_route)
        if slot < 0:
            wait_for_previous(False)
            return
        data += tl.multiple_of(tl.load(offsets + slot), 256)
    if up_data is None:
        up_data = data
    rows, read = block_rows(tl.program_id(0), VIEW, BLOCK_N)
    terms = row_terms(data, up_data, read, bias, SPEC)  # early, so that the loop's loads hide its latency
    X_STRIDE: tl.constexpr = VIEW.cols if SPEC.stack is None else SPEC.stack.count * SPEC.stack.x_step
    vectors, totals, ups = (), (), ()  # type: (tuple, tuple, tuple)
    for index in tl.static_range(BLOCK_M):
        vectors += (x + tl.minimum(first_route + index, count - 1) // SPEC.fan_out * X_STRIDE,)
        totals += (tl.zeros((BLOCK_N, BLOCK_K // VIEW.group), tl.float32),)
        ups += (tl.zeros((BLOCK_N, 1 if SPEC.up is None else BLOCK_K // SPEC.up.group), tl.float32),)
    if share is not None:
        arrived = tl.where(tl.load(share) == slot, tl.load(share + 2) * VIEW.slice_cols, VIEW.cols)
    for first in tl.range(0, VIEW.cols, BLOCK_K, loop_unroll_factor=2):
        tile = load_tile(data, table, read, first, VIEW, BLOCK_K)
        if SPEC.up is not None:
            up_tile = load_tile(up_data, up_table, read, first, constant(SPEC.up), BLOCK_K)
        if WAITS_LATE:
            wait_for_previous(False)
        dots = group_dots(tile, data, first, vectors, VIEW, BLOCK_K)
        if share is not None:  # the other slices have not arrived, so their weights and activations may be NaN
            has_arrived = first + VIEW.group * tl.arange(0, BLOCK_K // VIEW.group)[None, :] < arrived
            dots = (tl.where(has_arrived, dots[0], 0.0),)
        totals = _add(totals, dots)
        if SPEC.up is not None:
            ups = _add(ups, group_dots(up_tile, up_data, first, vectors, constant(SPEC.up), BLOCK_K))
    routes = first_route + tl.arange(0, BLOCK_M)
    target = output_target(rows, routes, routes < count, weights, scale, out, SPEC)
    finish(_sum_side_by_side(totals), _sum_side_by_side(ups), terms, target, SPEC)


@triton.jit
def _warm_rows(data: tl.tensor, VIEW: tl.constexpr, BLOCK_N: tl.constexpr) -> None:
    """Brings this program's rows of a small dense matrix into L2. A large matrix would slow the running kernel."""
    ROW_BYTES: tl.constexpr = VIEW.cols // VIEW.codes.cols * VIEW.codes.parts[0] // 8
    ROWS: tl.constexpr = min(BLOCK_N, VIEW.rows)
    if VIEW.rows * ROW_BYTES <= _WARMED_BYTES:
        warm_l2(data + tl.minimum(tl.program_id(0) * BLOCK_N, VIEW.rows - ROWS) * ROW_BYTES, ROWS * ROW_BYTES)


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
        x, data, out = stack_member(x, data, out, constant(SPEC.stack))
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
    rows, read = block_rows(row_block, VIEW, BLOCK_N)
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
    terms = row_terms(data, up_data, read, bias, SPEC)
    finish(total, up, terms, output_target(rows, routes, live, weights, scale, out, SPEC), SPEC)
