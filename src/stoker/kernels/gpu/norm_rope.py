"""Applies a `NormRope` to heads, and writes them to a tensor or to a KV entry."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.chain import ChainedKernel, wait_for_previous
from stoker.kernels.gpu.kv import KvShape, locate_entries, write_entries
from stoker.kernels.gpu.numerics import to_bf16, to_f16
from stoker.kernels.latent.ops import NormRope
from stoker.kernels.ops import Batch, KvPages

_PROGRAM_ELEMENTS = 2048


@dataclass(frozen=True)
class _Columns:
    """The sizes of a `NormRope`, which a kernel takes as a compile-time constant."""

    dim: int
    normed: int
    first: int
    pairs: int
    interleaved: bool


def _arguments(transform: NormRope, dim: int) -> tuple[object, ...]:
    frequencies, magnitude = (
        (transform.rotary.inverse_frequencies, transform.rotary.magnitude) if transform.rotary else (None, 1.0)
    )
    columns = _Columns(
        dim, transform.normed, transform.first, 0 if frequencies is None else len(frequencies), transform.interleaved
    )
    return transform.weight, transform.eps, frequencies, magnitude, columns


@triton.jit
def _normed(values: tl.tensor, cols: tl.tensor, inverse: tl.tensor, weight: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    if weight is not None:
        inverse *= tl.load(weight + cols, cols < COLS.normed, 0.0)
    return tl.where(cols < COLS.normed, values * inverse, values)


@triton.jit
def _norm_and_rotate(
    heads: tl.tensor, live: tl.tensor, cols: tl.tensor, position: tl.tensor, weight: tl.tensor, eps: tl.tensor,
    frequencies: tl.tensor, magnitude: tl.tensor, COLS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`heads` is a column of pointers. A thread also loads its columns' RoPE partners, so threads exchange nothing."""
    values = tl.load(heads + cols, live & (cols < COLS.dim), 0.0).to(tl.float32)
    if COLS.normed > 0:
        squares = tl.sum(tl.where(cols < COLS.normed, values * values, 0.0), 1, keep_dims=True)
        inverse = tl.rsqrt(squares / COLS.normed + eps) + tl.zeros(values.shape, tl.float32)
        values = _normed(values, cols, inverse, weight, COLS)
    if frequencies is not None:
        at = cols - COLS.first
        rotates = (at >= 0) & (at < 2 * COLS.pairs)
        if COLS.interleaved:
            pair, leads, step = at >> 1, (at & 1) == 0, 1
        else:
            pair, leads, step = tl.where(at < COLS.pairs, at, at - COLS.pairs), at < COLS.pairs, COLS.pairs
        others = tl.where(rotates, tl.where(leads, cols + step, cols - step), 0)
        partners = tl.load(heads + others, live & rotates, 0.0).to(tl.float32)
        if COLS.normed > 0:
            partners = _normed(partners, others, inverse, weight, COLS)
        angles = position.to(tl.float32) * tl.load(frequencies + pair, rotates, 0.0)
        rotated = values * tl.cos(angles) + tl.where(leads, -partners, partners) * tl.sin(angles)
        values = tl.where(rotates, rotated * magnitude, values)
    return values


@ChainedKernel
@triton.jit
def _norm_rope(
    x: tl.tensor, out: tl.tensor, rope_positions: tl.tensor, weight: tl.tensor, eps: tl.float32,
    frequencies: tl.tensor, magnitude: tl.float32, COLS: tl.constexpr, X_TOKEN: tl.constexpr, X_HEAD: tl.constexpr,
    OUT_TOKEN: tl.constexpr, OUT_HEAD: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous(True)
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    cols, position = tl.arange(0, triton.next_power_of_2(COLS.dim))[None, :], tl.load(rope_positions + token)
    rows, live = x + token * X_TOKEN + heads * X_HEAD, heads < HEADS
    values = _norm_and_rotate(rows, live, cols, position, weight, eps, frequencies, magnitude, COLS)
    narrow = to_bf16(values) if out.dtype.element_ty == tl.bfloat16 else to_f16(values)
    tl.store(out + token * OUT_TOKEN + heads * OUT_HEAD + cols, narrow, live & (cols < COLS.dim))


def norm_rope(x: Tensor, batch: Batch, transform: NormRope, out: Tensor) -> None:
    assert out.dtype in (torch.bfloat16, torch.float16)
    tokens, heads, dim = x.shape
    block = max(1, min(triton.next_power_of_2(heads), _PROGRAM_ELEMENTS // triton.next_power_of_2(dim)))
    sizes = *x.stride()[:2], *out.stride()[:2], heads, block
    _norm_rope[tokens, triton.cdiv(heads, block)](x, out, batch.rope_positions, *_arguments(transform, dim), *sizes)


@ChainedKernel
@triton.jit
def _store_entry(
    x: tl.tensor, positions: tl.tensor, rope_positions: tl.tensor, rows: tl.tensor, memory: tl.tensor, table: tl.tensor,
    table_width: tl.int32, weight: tl.tensor, eps: tl.float32, frequencies: tl.tensor, magnitude: tl.float32,
    COLS: tl.constexpr, KV: tl.constexpr, STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous(True)
    token = tl.program_id(0)
    position, rope_position = tl.load(positions + token), tl.load(rope_positions + token)
    if (position < 0) | ((position + 1) % KV.tokens_per_entry != 0):
        return
    one, cols = tl.zeros((1, 1), tl.int32), tl.arange(0, triton.next_power_of_2(COLS.dim))[None, :]
    first, live = rope_position + 1 - KV.tokens_per_entry, one == 0
    values = _norm_and_rotate(x + token * STRIDE + one, live, cols, first, weight, eps, frequencies, magnitude, COLS)
    page, entry = locate_entries(
        table + tl.load(rows + token) * table_width, position // KV.tokens_per_entry, position >= 0, 0, KV
    )
    mask = cols < COLS.dim
    write_entries(memory + page, entry + one, live, cols, values, cols, values, mask, KV.page_entries, KV.dim, KV.fp8)


def store(x: Tensor, batch: Batch, transform: NormRope, kv: KvPages) -> None:
    addressing = batch.positions, batch.rope_positions, batch.rows, kv.memory, kv.table, kv.table.shape[1]
    _store_entry[(len(x),)](x, *addressing, *_arguments(transform, kv.dim), KvShape.of(kv), x.stride(0))
