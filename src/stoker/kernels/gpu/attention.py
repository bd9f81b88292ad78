"""Causal attention over KV pages, with an online softmax.

A program takes the query heads that share one KV head, for a tile of one sequence's tokens. A single token cannot fill
the GPU that way, so its keys are split among programs and a second kernel merges their parts.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.chain import ChainedKernel, wait_for_previous
from stoker.kernels.gpu.kv import read_entries
from stoker.kernels.gpu.numerics import to_bf16
from stoker.kernels.gpu.tiles import is_turing
from stoker.kernels.ops import PAGE_TOKENS, PAGE_UNIT, Batch, KvPages

_PAGE_TOKENS, _PAGE_UNIT = tl.constexpr(PAGE_TOKENS), tl.constexpr(PAGE_UNIT)
MASKED = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(math.log2(math.e))
_DECODE_PROGRAMS = 256
_UNSPLIT_WINDOW = 256  # up to this window, one pass over the keys takes less time than a second launch
_MERGED_ELEMENTS = 4096  # per program


@ChainedKernel
@triton.jit(do_not_specialize=["first_sequence"])
def _attend(
    out: tl.tensor, log_totals: tl.tensor, sinks: tl.tensor, gates: tl.tensor, GATE_STRIDE: tl.constexpr,
    queries: tl.tensor, positions: tl.tensor, rows: tl.tensor, starts: tl.tensor,
    memory: tl.tensor, table: tl.tensor, table_width: tl.int32, scale: tl.float32,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, WINDOW: tl.constexpr, FP8: tl.constexpr,
    first_sequence: tl.int32, PARTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """With PARTS > 1, each sequence is one token, `out` is [T, heads, PARTS, D], and `log_totals` weighs the parts."""
    wait_for_previous(True)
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
    oldest = tl.maximum(position - WINDOW + 1, 0) if WINDOW > 0 else 0
    part_keys = tl.cdiv(position + count - oldest, BLOCK_N * PARTS) * BLOCK_N
    end = tl.minimum(oldest + (part + 1) * part_keys, position + count)

    peak = tl.full((BLOCK_M,), MASKED, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    if sinks is not None:
        peak, total = tl.load(sinks + head * GROUP + lanes % GROUP) * LOG2_E, total + 1.0
    result = tl.zeros(q.shape, tl.float32)
    ENTRIES: tl.constexpr = 2 * KV_HEADS * _PAGE_TOKENS
    for first in range(oldest + part * part_keys, end, BLOCK_N):
        keys = first + tl.arange(0, BLOCK_N)
        page = tl.load(pages + keys // _PAGE_TOKENS, keys < end, 0).to(tl.int64) * _PAGE_UNIT
        entries = head * _PAGE_TOKENS + keys % _PAGE_TOKENS
        scores = tl.dot(q, tl.trans(read_entries(memory, page, entries, keys < end, cols, ENTRIES, D, FP8))) * scale
        seen = keys[None, :] <= (position + lanes // GROUP)[:, None]
        if WINDOW > 0:
            seen &= keys[None, :] > (position + lanes // GROUP - WINDOW)[:, None]
        scores = tl.where(seen, scores, MASKED)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        values = read_entries(memory, page, entries + ENTRIES // 2, keys < end, cols, ENTRIES, D, FP8)
        result = tl.dot(weights.to(tl.float16), values, result * decay[:, None])
        total, peak = total * decay + tl.sum(weights, 1), new_peak
    total = tl.maximum(total, 1.0)  # only a part without keys has a total below 1
    result /= total[:, None]
    if PARTS > 1:
        tl.store(log_totals + at * PARTS + part, peak + tl.log2(total), live)
        tl.store(out + (at * PARTS + part)[:, None] * D + cols, result, live[:, None] & (cols < D))
    else:
        if gates is not None:
            gate_rows = gates + ((token + lanes // GROUP) * GATE_STRIDE + (head * GROUP + lanes % GROUP) * D)[:, None]
            result *= tl.sigmoid(tl.load(gate_rows + cols, live[:, None] & (cols < D), 0.0))
        tl.store(out + at[:, None] * D + cols, to_bf16(result), live[:, None] & (cols < D))


@ChainedKernel
@triton.jit
def _merge(
    parts: tl.tensor, log_totals: tl.tensor, out: tl.tensor, sinks: tl.tensor, gates: tl.tensor,
    GATE_STRIDE: tl.constexpr, D: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous(True)
    token, head, cols = tl.program_id(0), tl.program_id(1), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    row = token * tl.num_programs(1) + head
    at = row * PARTS + tl.arange(0, PARTS)
    results = tl.load(parts + at[:, None] * D + cols[None, :], cols[None, :] < D, 0.0)
    logs = tl.load(log_totals + at)
    peak = tl.max(logs)
    if sinks is not None:
        sink = tl.load(sinks + head) * LOG2_E
        peak = tl.maximum(peak, sink)
    weights = tl.exp2(logs - peak)
    total = tl.sum(weights)
    if sinks is not None:
        total += tl.exp2(sink - peak)
    merged = tl.sum(results * weights[:, None], 0) / total
    if gates is not None:
        merged *= tl.sigmoid(tl.load(gates + token * GATE_STRIDE + head * D + cols, cols < D, 0.0))
    tl.store(out + row * D + cols, to_bf16(merged), cols < D)


def merge_parts(results: Tensor, log_totals: Tensor, out: Tensor, sinks: Tensor | None, gates: Tensor | None) -> None:
    tokens, heads, parts, dim = results.shape
    block = min(triton.next_power_of_2(dim), _MERGED_ELEMENTS // parts)
    finish = sinks, gates, 0 if gates is None else gates.stride(0)
    _merge[tokens, heads, triton.cdiv(dim, block)](results, log_totals, out, *finish, dim, parts, block)


def attention(
    queries: Tensor, batch: Batch, kv: KvPages, scale: float, sinks: Tensor | None = None, gates: Tensor | None = None
) -> Tensor:
    out = torch.empty_like(queries, dtype=torch.bfloat16)
    heads, singles = queries.shape[1], batch.single_token_sequences
    group, is_wide = heads // kv.heads, kv.dim > 128
    addressing = batch.positions, batch.rows, batch.starts, kv.memory, kv.table, kv.table.shape[1]
    inputs = queries, *addressing, scale * math.log2(math.e), group, kv.heads, kv.dim, kv.window, kv.fp8
    finish = sinks, gates, 0 if gates is None else gates.stride(0)
    lanes, keys = max(16, triton.next_power_of_2(group)), 64 if not is_wide else 32 if kv.dim <= 256 else 16
    if singles and 0 < kv.window <= _UNSPLIT_WINDOW:
        _attend[1, kv.heads, singles](out, None, *finish, *inputs, 0, 1, lanes, keys)
    elif singles:
        most = 128 if is_wide else 32  # wide heads are few, and need more parts to fill the GPU
        parts = max(4, min(most, _DECODE_PROGRAMS // triton.next_power_of_2(singles * kv.heads)))
        results = out.new_empty(singles, heads, parts, kv.dim, dtype=torch.float32)
        log_totals = results.new_empty(singles, heads, parts)
        _attend[parts, kv.heads, singles](results, log_totals, None, None, 0, *inputs, 0, parts, lanes, keys)
        merge_parts(results, log_totals, out, sinks, gates)
    if singles < batch.sequences:
        most, warps = (128, 8) if not is_wide else (64, 4) if kv.dim <= 256 else (32, 8)
        lanes = max(lanes, most // 2) if is_turing() else most
        grid = triton.cdiv(batch.max_query_len, lanes // group), kv.heads, batch.sequences - singles
        _attend[grid](out, None, *finish, *inputs, singles, 1, lanes, keys, num_warps=warps)
    return out.flatten(1)
