"""Causal attention over KV pages, with a running softmax.

A program takes the heads that share one KV head, for a tile of one sequence's tokens. A lone token cannot fill
the GPU that way, so its keys are split among programs and a second kernel merges their parts.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.numerics import to_bf16
from stoker.kernels.ops import PAGE_TOKENS, PAGE_UNIT, Batch, KvPages

_PAGE_TOKENS, _PAGE_UNIT = tl.constexpr(PAGE_TOKENS), tl.constexpr(PAGE_UNIT)
_MASKED = tl.constexpr(-1e30)
_DECODE_PROGRAMS = 256


@triton.jit(do_not_specialize=["first_sequence"])
def _attend(
    queries: tl.tensor, out: tl.tensor, log_totals: tl.tensor, positions: tl.tensor, rows: tl.tensor, starts: tl.tensor,
    memory: tl.tensor, table: tl.tensor, table_width: tl.int32, scale: tl.float32, first_sequence: tl.int32,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr,
    PARTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """With PARTS > 1, each sequence is one token, `out` is [T, heads, PARTS, D] and `log_totals` weighs its parts."""
    head, sequence = tl.program_id(1), first_sequence + tl.program_id(2)
    if PARTS > 1:
        token, count, part = sequence, 1, tl.program_id(0)
    else:  # later tiles have more keys, so they start first
        token = tl.load(starts + sequence) + (tl.num_programs(0) - 1 - tl.program_id(0)) * (BLOCK_M // GROUP)
        count, part = tl.minimum(tl.load(starts + sequence + 1) - token, BLOCK_M // GROUP), 0
        if count <= 0:
            return
    lanes, cols = tl.arange(0, BLOCK_M), tl.arange(0, max(16, triton.next_power_of_2(D)))[None, :]
    live = lanes < count * GROUP
    at = ((token + lanes // GROUP) * KV_HEADS + head) * GROUP + lanes % GROUP
    q = tl.load(queries + at[:, None] * D + cols, live[:, None] & (cols < D), 0.0)
    position = tl.load(positions + token)
    pages = table + tl.load(rows + token) * table_width
    span = tl.cdiv(position + count, BLOCK_N * PARTS) * BLOCK_N
    end = tl.minimum((part + 1) * span, position + count)

    peak = tl.full((BLOCK_M,), _MASKED, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    result = tl.zeros(q.shape, tl.float32)
    for first in range(part * span, end, BLOCK_N):
        keys = first + tl.arange(0, BLOCK_N)
        page = tl.load(pages + keys // _PAGE_TOKENS, keys < end, 0).to(tl.int64)
        entries = memory + (page * _PAGE_UNIT + (head * _PAGE_TOKENS + keys % _PAGE_TOKENS) * D)[:, None] + cols
        mask = (keys < end)[:, None] & (cols < D)
        scores = tl.dot(q, tl.trans(tl.load(entries, mask, 0.0))) * scale
        scores = tl.where(keys[None, :] <= (position + lanes // GROUP)[:, None], scores, _MASKED)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        values = tl.load(entries + KV_HEADS * _PAGE_TOKENS * D, mask, 0.0)
        result = tl.dot(weights.to(tl.float16), values, result * fade[:, None])
        total, peak = total * fade + tl.sum(weights, 1), new_peak
    total = tl.maximum(total, 1.0)  # only a part without keys is below 1
    result /= total[:, None]
    if PARTS > 1:
        tl.store(log_totals + at * PARTS + part, peak + tl.log2(total), live)
        tl.store(out + (at * PARTS + part)[:, None] * D + cols, result, live[:, None] & (cols < D))
    else:
        tl.store(out + at[:, None] * D + cols, to_bf16(result), live[:, None] & (cols < D))


@triton.jit
def _merge(parts: tl.tensor, log_totals: tl.tensor, out: tl.tensor, D: tl.constexpr, PARTS: tl.constexpr) -> None:
    at = tl.program_id(0) * PARTS + tl.arange(0, PARTS)
    cols = tl.arange(0, triton.next_power_of_2(D))
    results = tl.load(parts + at[:, None] * D + cols[None, :], cols[None, :] < D, 0.0)
    logs = tl.load(log_totals + at)
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + tl.program_id(0) * D + cols, to_bf16(merged), cols < D)


def attention(queries: Tensor, batch: Batch, kv: KvPages, scale: float) -> Tensor:
    out = torch.empty_like(queries, dtype=torch.bfloat16)
    heads = queries.shape[1]
    group = heads // kv.heads
    places = (
        batch.positions,
        batch.rows,
        batch.starts,
        kv.memory,
        kv.table,
        kv.table.shape[1],
        scale * math.log2(math.e),
    )
    shape = group, kv.heads, kv.dim
    keys = 64 if kv.dim <= 128 else 32
    if batch.singles:
        parts = max(4, min(32, _DECODE_PROGRAMS // triton.next_power_of_2(batch.singles * kv.heads)))
        results = out.new_empty(batch.singles, heads, parts, kv.dim, dtype=torch.float32)
        log_totals = results.new_empty(batch.singles, heads, parts)
        lanes = max(16, triton.next_power_of_2(group))
        _attend[parts, kv.heads, batch.singles](queries, results, log_totals, *places, 0, *shape, parts, lanes, keys)
        _merge[(batch.singles * heads,)](results, log_totals, out, kv.dim, parts)
    if batch.singles < batch.sequences:
        lanes = 128 if kv.dim <= 128 else 64
        grid = triton.cdiv(batch.longest, lanes // group), kv.heads, batch.sequences - batch.singles
        _attend[grid](queries, out, None, *places, batch.singles, *shape, 1, lanes, keys, num_warps=8)
    return out.flatten(1)
