"""Dequantises tiles of weights. The GEMV, the GEMM and the embedding all use it, and know nothing else of formats."""

import triton
import triton.language as tl

from stoker.kernels.gpu.fields import (
    E4M3,
    INT,
    TABLE,
    as_float,
    constant,
    entries,
    in_runs,
    integer_plane,
    repeat,
    spread,
    values,
)
from stoker.kernels.gpu.pairs import decode_pairs, decodes_in_pairs


@triton.jit
def _look_up(table: tl.tensor, found: tl.tensor, COLS: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """Looks codes up in a table. A chunk's entries run down the load's first dimension, so they stay in one thread."""
    ROWS: tl.constexpr = found.shape[0]
    CHUNKS: tl.constexpr = found.shape[1] * COLS // CHUNK
    ENTRIES: tl.constexpr = CHUNK // COLS
    firsts = repeat(tl.trans(tl.reshape(found, (ROWS * CHUNKS, ENTRIES))), COLS)
    at = in_runs(firsts * COLS, (tl.arange(0, ROWS * CHUNKS * COLS) % COLS)[None, :], COLS)
    codes = tl.reshape(tl.load(table + at), (ENTRIES, ROWS * CHUNKS, COLS))
    return tl.reshape(tl.permute(codes, (1, 0, 2)), (ROWS, CHUNKS * CHUNK))


@triton.jit
def _code_planes(
    data: tl.tensor, table: tl.tensor, rows: tl.tensor, first_col: tl.tensor, VIEW: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tuple:
    """Returns pairs of a tile and a factor for each column. Their products add up to the codes, times `VIEW.unit`."""
    planes = ()  # type: tuple
    if VIEW.codes.kind == INT:
        for part in tl.static_range(len(VIEW.codes.parts)):
            codes, places = integer_plane(data, rows, first_col, VIEW, part, BLOCK_K)
            planes += ((codes, places * VIEW.boost),)
    else:
        found = entries(data, rows, first_col, VIEW, constant(VIEW.codes), BLOCK_K)
        if VIEW.codes.kind == TABLE:
            codes = _look_up(table, found, VIEW.codes.cols, VIEW.chunk).to(tl.float32)
        else:
            codes = values(found, constant(VIEW.codes))
        if VIEW.signs is not None:
            signs = entries(data, rows, first_col, VIEW, constant(VIEW.signs), BLOCK_K)
            if VIEW.signs.bits == 7:  # bit n of the constant is the parity of n
                signs |= 0x6996 >> ((signs ^ signs >> 4) & 15) << 7
            codes = as_float(codes.to(tl.int32, bitcast=True) ^ spread(signs, 8, 1) << 31)
        planes += ((codes, tl.full((BLOCK_K,), VIEW.boost, tl.float32)),)
    return planes


@triton.jit
def _factor(
    data: tl.tensor, rows: tl.tensor, first_col: tl.tensor,
    VIEW: tl.constexpr, FIELD: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns one scale or offset field's value for each group of columns."""
    factor = values(entries(data, rows, first_col, VIEW, FIELD, BLOCK_K), FIELD)
    if FIELD.kind == E4M3:
        factor *= 2.0**120
    return repeat(factor, min(FIELD.cols, VIEW.chunk) // VIEW.group)


@triton.jit
def _scales_and_offsets(
    data: tl.tensor, rows: tl.tensor, first_col: tl.tensor, VIEW: tl.constexpr, BLOCK_K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each group's scale, and what to subtract from its scaled codes, which includes the codes' own zero."""
    scales = tl.full((rows.shape[0], BLOCK_K // VIEW.group), 1.0, tl.float32)
    offsets = scales
    for index in tl.static_range(len(VIEW.scales)):
        scales *= _factor(data, rows, first_col, VIEW, constant(VIEW.scales[index]), BLOCK_K)
    for index in tl.static_range(len(VIEW.offsets)):
        offsets *= _factor(data, rows, first_col, VIEW, constant(VIEW.offsets[index]), BLOCK_K)
    if VIEW.zero_point:
        offsets *= scales
    if VIEW.codes.zero != 0:
        offsets = scales * VIEW.codes.zero + offsets if len(VIEW.offsets) > 0 else scales * VIEW.codes.zero
    return scales, offsets * VIEW.unit


@triton.jit
def load_tile(
    data: tl.tensor, table: tl.tensor, rows: tl.tensor, first_col: tl.tensor, VIEW: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tuple:
    """Returns the planes of codes, the scales and the offsets of [rows, BLOCK_K] weights.

    `first_col` is a scalar, or [rows, 1] if each row starts at a column of its own.
    """
    planes = _code_planes(data, table, rows, first_col, VIEW, BLOCK_K)
    scales, offsets = _scales_and_offsets(data, rows, first_col, VIEW, BLOCK_K)
    return planes, scales, offsets


@triton.jit
def decode_tile(
    data: tl.tensor, table: tl.tensor, rows: tl.tensor, first_col: tl.tensor, VIEW: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Returns [rows, BLOCK_K] weights in their stored column order, not yet scaled by `row_multipliers`."""
    if VIEW.plain:
        tile = entries(data, rows, first_col, VIEW, constant(VIEW.codes), BLOCK_K)
    elif decodes_in_pairs(VIEW):
        scales, _ = _scales_and_offsets(data, rows, first_col, VIEW, BLOCK_K)
        tile = decode_pairs(data, rows, first_col, scales, VIEW, BLOCK_K)
    else:
        planes, scales, offsets = load_tile(data, table, rows, first_col, VIEW, BLOCK_K)
        scales = repeat(scales, VIEW.group)
        tile = planes[0][0] * (scales * planes[0][1][None, :])
        if VIEW.has_offsets:
            tile -= repeat(offsets, VIEW.group)
        if len(planes) == 2:
            tile += planes[1][0] * (scales * planes[1][1][None, :])
    return tile


@triton.jit
def _chunked_input(
    x: tl.tensor, data: tl.tensor, first: tl.tensor, VIEW: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Returns [BLOCK_K] inputs in float32, loaded so that each thread gets the columns of its own chunk."""
    LOAD: tl.constexpr = min(8, VIEW.chunk)
    LOADS: tl.constexpr = VIEW.chunk // LOAD
    across = tl.arange(0, BLOCK_K // LOADS)
    cols = first + (tl.arange(0, LOADS) * LOAD)[:, None] + (across // LOAD * VIEW.chunk + across % LOAD)[None, :]
    at = x + input_cols(data, cols, VIEW)
    inputs = tl.load(at) if VIEW.cols % BLOCK_K == 0 else tl.load(at, cols < VIEW.cols, 0.0)
    inputs = tl.permute(tl.reshape(inputs, (LOADS, BLOCK_K // VIEW.chunk, LOAD)), (1, 0, 2))
    return tl.reshape(inputs, (BLOCK_K,)).to(tl.float32)


@triton.jit
def group_dots(
    tile: tl.tuple, data: tl.tensor, first_col: tl.tensor, vectors: tl.tuple, VIEW: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tuple:
    """Multiplies a tile from `load_tile` by each of the `vectors`, and sums within each group of columns.

    Scales and offsets then cost one op per group.
    """
    planes, scales, offsets = tile
    SHAPE: tl.constexpr = (scales.shape[0], BLOCK_K // VIEW.group, VIEW.group)
    results = ()  # type: tuple
    for index in tl.static_range(len(vectors)):
        x = _chunked_input(vectors[index], data, first_col, VIEW, BLOCK_K)
        dots = tl.sum(tl.reshape(planes[0][0] * (x * planes[0][1])[None, :], SHAPE), 2)
        if len(planes) == 2:
            dots += tl.sum(tl.reshape(planes[1][0] * (x * planes[1][1])[None, :], SHAPE), 2)
        dots *= scales
        if VIEW.has_offsets:
            dots -= offsets * tl.sum(tl.reshape(x, (BLOCK_K // VIEW.group, VIEW.group)), 1)[None, :]
        results += (dots,)
    return results


@triton.jit
def input_cols(data: tl.tensor, cols: tl.tensor, VIEW: tl.constexpr) -> tl.tensor:
    """Returns the input column that each stored column multiplies. They differ only in act-order formats."""
    if VIEW.order_start is not None:
        order = (data + VIEW.order_start).to(tl.pointer_type(tl.int16))
        cols = tl.load(order + cols, cols < VIEW.cols, 0).to(tl.int32)
    return cols


@triton.jit
def _by_row(
    data: tl.tensor, rows: tl.tensor, VIEW: tl.constexpr, START: tl.constexpr, COVERS: tl.constexpr
) -> tl.tensor:
    plane = (data + START).to(tl.pointer_type(tl.float32))
    return tl.load(plane + rows // VIEW.slice_rows * (VIEW.slice_bytes // 4) + rows % VIEW.slice_rows // COVERS)


@triton.jit
def row_multipliers(data: tl.tensor, rows: tl.tensor, VIEW: tl.constexpr) -> tl.tensor:
    multipliers = tl.full(rows.shape, 1 / VIEW.unit, tl.float32)
    for index in tl.static_range(len(VIEW.multipliers)):
        multipliers *= _by_row(data, rows, VIEW, VIEW.multipliers[index].starts[0], VIEW.multipliers[index].rows)
    return multipliers


@triton.jit
def row_biases(data: tl.tensor, rows: tl.tensor, VIEW: tl.constexpr) -> tl.tensor:
    """Returns the biases that an expert's record holds for these rows, or zeros."""
    if VIEW.bias_start is not None:
        biases = _by_row(data, rows, VIEW, VIEW.bias_start, 1)
    else:
        biases = tl.zeros(rows.shape, tl.float32)
    return biases
