"""A head's norm and rotation, into a tensor or into a line of a page."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.chain import ChainedKernel, take_turn
from stoker.kernels.gpu.kv import Lines, find_lines, write_lines
from stoker.kernels.gpu.numerics import to_bf16, to_f16
from stoker.kernels.lines.ops import Turn
from stoker.kernels.ops import Batch, KvPages

_ENTRIES = 2048  # of one program


@dataclass(frozen=True)
class _Columns:
    dim: int
    normed: int
    first: int
    pairs: int
    interleaved: bool


def _arguments(how: Turn, dim: int) -> tuple[object, ...]:
    frequencies, magnitude = (how.rotary.inverse_frequencies, how.rotary.magnitude) if how.rotary else (None, 1.0)
    columns = _Columns(dim, how.normed, how.first, 0 if frequencies is None else len(frequencies), how.interleaved)
    return how.weight, how.eps, frequencies, magnitude, columns


@triton.jit
def _normed(values: tl.tensor, cols: tl.tensor, inverse: tl.tensor, weight: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    if weight is not None:
        inverse *= tl.load(weight + cols, cols < HOW.normed, 0.0)
    return tl.where(cols < HOW.normed, values * inverse, values)


@triton.jit
def _turned(
    heads: tl.tensor, live: tl.tensor, cols: tl.tensor, position: tl.tensor, weight: tl.tensor, eps: tl.tensor,
    frequencies: tl.tensor, magnitude: tl.tensor, HOW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`heads` is a column of pointers. A thread loads its columns' partners too, so they need not be passed to it."""
    values = tl.load(heads + cols, live & (cols < HOW.dim), 0.0).to(tl.float32)
    if HOW.normed > 0:
        squares = tl.sum(tl.where(cols < HOW.normed, values * values, 0.0), 1, keep_dims=True)
        inverse = tl.rsqrt(squares / HOW.normed + eps) + tl.zeros(values.shape, tl.float32)
        values = _normed(values, cols, inverse, weight, HOW)
    if frequencies is not None:
        at = cols - HOW.first
        turns = (at >= 0) & (at < 2 * HOW.pairs)
        if HOW.interleaved:
            pair, leads, step = at >> 1, (at & 1) == 0, 1
        else:
            pair, leads, step = tl.where(at < HOW.pairs, at, at - HOW.pairs), at < HOW.pairs, HOW.pairs
        others = tl.where(turns, tl.where(leads, cols + step, cols - step), 0)
        partners = tl.load(heads + others, live & turns, 0.0).to(tl.float32)
        if HOW.normed > 0:
            partners = _normed(partners, others, inverse, weight, HOW)
        angles = position.to(tl.float32) * tl.load(frequencies + pair, turns, 0.0)
        turned = values * tl.cos(angles) + tl.where(leads, -partners, partners) * tl.sin(angles)
        values = tl.where(turns, turned * magnitude, values)
    return values


@ChainedKernel
@triton.jit
def _turn_heads(
    x: tl.tensor, out: tl.tensor, rope_positions: tl.tensor, weight: tl.tensor, eps: tl.float32,
    frequencies: tl.tensor, magnitude: tl.float32, HOW: tl.constexpr, X_TOKEN: tl.constexpr, X_HEAD: tl.constexpr,
    OUT_TOKEN: tl.constexpr, OUT_HEAD: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    take_turn(True)
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    cols, position = tl.arange(0, triton.next_power_of_2(HOW.dim))[None, :], tl.load(rope_positions + token)
    rows, live = x + token * X_TOKEN + heads * X_HEAD, heads < HEADS
    values = _turned(rows, live, cols, position, weight, eps, frequencies, magnitude, HOW)
    narrow = to_bf16(values) if out.dtype.element_ty == tl.bfloat16 else to_f16(values)
    tl.store(out + token * OUT_TOKEN + heads * OUT_HEAD + cols, narrow, live & (cols < HOW.dim))


def turn(x: Tensor, batch: Batch, how: Turn, out: Tensor) -> None:
    assert out.dtype in (torch.bfloat16, torch.float16)
    tokens, heads, dim = x.shape
    block = max(1, min(triton.next_power_of_2(heads), _ENTRIES // triton.next_power_of_2(dim)))
    sizes = *x.stride()[:2], *out.stride()[:2], heads, block
    _turn_heads[tokens, triton.cdiv(heads, block)](x, out, batch.rope_positions, *_arguments(how, dim), *sizes)


@ChainedKernel
@triton.jit
def _store_line(
    x: tl.tensor, positions: tl.tensor, rope_positions: tl.tensor, rows: tl.tensor, memory: tl.tensor, table: tl.tensor,
    table_width: tl.int32, weight: tl.tensor, eps: tl.float32, frequencies: tl.tensor, magnitude: tl.float32,
    HOW: tl.constexpr, KV: tl.constexpr, STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    take_turn(True)
    token = tl.program_id(0)
    position, rope_position = tl.load(positions + token), tl.load(rope_positions + token)
    if (position < 0) | ((position + 1) % KV.every != 0):
        return
    one, cols = tl.zeros((1, 1), tl.int32), tl.arange(0, triton.next_power_of_2(HOW.dim))[None, :]
    first, live = rope_position + 1 - KV.every, one == 0
    values = _turned(x + token * STRIDE + one, live, cols, first, weight, eps, frequencies, magnitude, HOW)
    page, line = find_lines(table + tl.load(rows + token) * table_width, position // KV.every, position >= 0, 0, KV)
    mask = cols < HOW.dim
    write_lines(memory + page, line + one, live, cols, values, cols, values, mask, KV.page_lines, KV.dim, KV.fp8)


def store(x: Tensor, batch: Batch, how: Turn, kv: KvPages) -> None:
    places = batch.positions, batch.rope_positions, batch.rows, kv.memory, kv.table, kv.table.shape[1]
    _store_line[(len(x),)](x, *places, *_arguments(how, kv.dim), Lines.of(kv), x.stride(0))
