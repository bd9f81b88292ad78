"""The query and key norms, RoPE and the KV write, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.chain import ChainedKernel, launch_next_early, wait_for_previous
from stoker.kernels.gpu.kv import write_entries
from stoker.kernels.ops import KV_DTYPE, PAGE_TOKENS, PAGE_UNIT, Batch, KvPages, QkNorm, Rotary

_PAGE_TOKENS, _PAGE_UNIT = tl.constexpr(PAGE_TOKENS), tl.constexpr(PAGE_UNIT)


@triton.jit
def _norm_rope_write(
    x: tl.tensor, out: tl.tensor, first: tl.tensor, cos: tl.tensor, sin: tl.tensor, norm: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, D: tl.constexpr, PAIRS: tl.constexpr, PER_HEAD: tl.constexpr,
    STEP: tl.constexpr, FP8: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the heads to every STEP-th entry of `out` from `first`. Unrotated columns are paired too, after PAIRS."""
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    cols = tl.arange(0, triton.next_power_of_2(D // 2))[None, :]
    mask = (heads < HEADS) & (cols < D // 2)
    left, right = cols, cols + D // 2
    if 2 * PAIRS < D:
        left, right = tl.where(cols < PAIRS, left, cols + PAIRS), tl.where(cols < PAIRS, cols + PAIRS, right)
    if norm is not None:
        weights = norm + heads * (0 if PER_HEAD else D)
        left_weights, right_weights = tl.load(weights + left, mask, 0.0), tl.load(weights + right, mask, 0.0)
    wait_for_previous(True)
    a = tl.load(x + heads * D + left, mask, 0.0)
    b = tl.load(x + heads * D + right, mask, 0.0)
    if norm is not None:
        if PER_HEAD:
            inverse = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / D + eps)
        else:
            inverse = tl.rsqrt(tl.sum(a * a + b * b) / (HEADS * D) + eps)
        a *= inverse * left_weights
        b *= inverse * right_weights
    entries, live = first + heads * STEP, heads < HEADS
    write_entries(out, entries, live, left, a * cos - b * sin, right, b * cos + a * sin, mask, 2 * HEADS * STEP, D, FP8)


@ChainedKernel
@triton.jit
def _rope_store(
    qkv: tl.tensor, queries: tl.tensor, positions: tl.tensor, rope_positions: tl.tensor, rows: tl.tensor,
    memory: tl.tensor, table: tl.tensor, table_width: tl.int32, inverse_frequencies: tl.tensor, magnitude: tl.float32,
    q_norm: tl.tensor, k_norm: tl.tensor, v_norm: tl.tensor, eps: tl.float32,
    PER_HEAD: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, PAIRS: tl.constexpr,
    STRIDE: tl.constexpr, FP8: tl.constexpr,
) -> None:  # fmt: skip
    """A token has three programs: for its queries, its keys and its values. Only `qkv` is loaded after the wait."""
    launch_next_early()
    token, part = tl.program_id(0), tl.program_id(1)
    position, rope_position, row = tl.load(positions + token), tl.load(rope_positions + token), tl.load(rows + token)
    if position < 0:
        wait_for_previous(True)
        return
    cols = tl.arange(0, triton.next_power_of_2(D // 2))[None, :]
    angles = rope_position.to(tl.float32) * tl.load(inverse_frequencies + cols, cols < PAIRS, 0.0)
    page = memory + tl.load(table + row * table_width + position // _PAGE_TOKENS).to(tl.int64) * _PAGE_UNIT
    cos, sin = tl.where(cols < PAIRS, tl.cos(angles) * magnitude, 1.0), tl.sin(angles) * magnitude
    x, entry = qkv + token * STRIDE, position % _PAGE_TOKENS
    if part == 0:
        _norm_rope_write(x, queries, token * HEADS, cos, sin, q_norm, eps, HEADS, D, PAIRS, PER_HEAD, 1, False)
    elif part == 1:
        _norm_rope_write(
            x + HEADS * D, page, entry, cos, sin, k_norm, eps, KV_HEADS, D, PAIRS, PER_HEAD, _PAGE_TOKENS, FP8
        )
    else:
        values, first = x + (HEADS + KV_HEADS) * D, entry + KV_HEADS * _PAGE_TOKENS
        _norm_rope_write(values, page, first, 1.0, 0.0, v_norm, eps, KV_HEADS, D, D // 2, PER_HEAD, _PAGE_TOKENS, FP8)


def rope_store(qkv: Tensor, batch: Batch, kv: KvPages, rotary: Rotary, norm: QkNorm | None) -> Tensor:
    heads = qkv.shape[1] // kv.dim - 2 * kv.heads
    queries = qkv.new_empty(len(qkv), heads, kv.dim, dtype=KV_DTYPE)
    addressing = batch.positions, batch.rope_positions, batch.rows, kv.memory, kv.table, kv.table.shape[1]
    norms = (norm.q, norm.k, norm.v, norm.eps, norm.per_head) if norm else (None, None, None, 0.0, False)
    rope = rotary.inverse_frequencies, rotary.magnitude
    shape = heads, kv.heads, kv.dim, len(rotary.inverse_frequencies), qkv.stride(0), kv.fp8
    _rope_store[len(qkv), 3](qkv, queries, *addressing, *rope, *norms, *shape, num_warps=8)
    return queries
