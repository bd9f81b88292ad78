"""Causal attention over KV pages for decode tokens, with an online softmax. `prompt_attention.py` serves prompts.

A program takes the query heads that share one KV head, for a tile of one sequence's tokens. That alone cannot fill the
GPU, so the keys are split into parts, and a second kernel merges the parts' results.

A decode token's result does not depend on the other tokens of a small step. Blocks of keys start at multiples of their
size, block b belongs to part b % PARTS, PARTS follows from the model's shape, and a masked key adds exactly nothing.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.chain import ChainedKernel, launch_next_early, wait_for_previous, warm_l2
from stoker.kernels.gpu.kv import KvShape, locate_entries, read_entries
from stoker.kernels.gpu.numerics import await_dots
from stoker.kernels.gpu.prompt_attention import attend_prompts
from stoker.kernels.gpu.softmax import LOG2_E, MASKED, empty_parts, gated, merge_parts
from stoker.kernels.gpu.tiles import has_little_shared_memory
from stoker.kernels.ops import PAGE_TOKENS, Batch, KvPages
from stoker.kernels.tables import MAX_INVARIANT_TOKENS

_PAGE_TOKENS = tl.constexpr(PAGE_TOKENS)
_DECODE_PROGRAMS = 256
_UNSPLIT_WINDOW = 256  # up to this window, one pass over the keys takes less time than a second launch


@triton.jit
def _scan(
    q: tl.tensor, own: tl.tensor, heads: tl.tensor, sinks: tl.tensor, scale: tl.tensor, memory: tl.tensor,
    pages: tl.tensor, head: tl.tensor, start: tl.tensor, oldest: tl.tensor, end: tl.tensor,
    KV: tl.constexpr, BLOCK_N: tl.constexpr, STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Attends to the keys in oldest:end of every STEP-th block from `start`. `own` is the position of each query.

    Returns the result, and the logarithm of the softmax's denominator. `start` may be before `oldest`. A query's
    result is the same in a tile of any size.
    """
    cols = tl.arange(0, q.shape[1])[None, :]
    peak, total = tl.full(own.shape, MASKED, tl.float32), tl.zeros(own.shape, tl.float32)
    if sinks is not None:
        peak, total = tl.load(sinks + heads) * LOG2_E, total + 1.0
    result = tl.zeros(q.shape, tl.float32)
    for first in range(start, end, STEP * BLOCK_N):
        keys = first + tl.arange(0, BLOCK_N)
        live = keys < end
        if KV.window > 0:  # pages before the window may have been freed
            live &= keys >= oldest
        page, entries = locate_entries(pages, keys, live, head, KV)
        scores = tl.dot(q, tl.trans(read_entries(memory, page, entries, live, cols, KV.page_entries, KV.dim, KV.fp8)))
        seen = keys[None, :] <= own[:, None]
        if KV.window > 0:
            seen &= keys[None, :] > own[:, None] - KV.window
        scores = tl.where(seen, scores * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        entries += KV.page_entries // 2
        values = read_entries(memory, page, entries, live, cols, KV.page_entries, KV.dim, KV.fp8)
        result = tl.dot(weights.to(tl.float16), values, result * decay[:, None])
        # FP16 numbers are multiples of 2^-24, so this sum is exact in whatever order a tile takes it.
        added = tl.sum((weights.to(tl.float16).to(tl.float32) * 2.0**24).to(tl.int32), 1).to(tl.float32) * 2.0**-24
        total, peak = tl.fma(total, decay, added), new_peak
        if q.shape[0] >= 64:
            await_dots()
    total = tl.maximum(total, 1.0)  # only a query without keys has a total below 1
    return result / total[:, None], peak + tl.log2(total)


@triton.jit
def _first_key(part: tl.tensor, oldest: tl.tensor, PARTS: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Returns where the part's first block starts, among the blocks that reach `oldest`."""
    return (oldest // BLOCK_N + ((part - oldest // BLOCK_N) & (PARTS - 1))) * BLOCK_N


@triton.jit
def _warm_keys(
    memory: tl.tensor, pages: tl.tensor, head: tl.tensor, first: tl.tensor, oldest: tl.tensor, end: tl.tensor,
    KV: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Asks for KEYS keys from `first`, and their values, to be brought into the L2 cache."""
    BYTES: tl.constexpr = KV.dim * (1 if KV.fp8 else 2)
    for offset in tl.static_range(0, KEYS, _PAGE_TOKENS):
        live = (first + offset < end) & (first + offset + _PAGE_TOKENS > oldest)
        page, entry = locate_entries(pages, first + offset, live, head, KV)
        keys = (memory + page).to(tl.pointer_type(tl.uint8)) + entry * BYTES
        warm_l2(keys, min(KEYS, _PAGE_TOKENS) * BYTES)
        warm_l2(keys + KV.page_entries // 2 * BYTES, min(KEYS, _PAGE_TOKENS) * BYTES)


@ChainedKernel
@triton.jit
def _attend_decode(
    out: tl.tensor, log_totals: tl.tensor, sinks: tl.tensor, gates: tl.tensor, GATE_STRIDE: tl.constexpr,
    starts: tl.tensor, queries: tl.tensor, positions: tl.tensor, rows: tl.tensor, memory: tl.tensor, table: tl.tensor,
    table_width: tl.int32, scale: tl.float32, GROUP: tl.constexpr, KV: tl.constexpr,
    PARTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Attends for a tile of decode tokens, one part after another. Without `starts`, each sequence is one token.

    With PARTS > 1, `out` and `log_totals` are the inputs of `merge_parts`.
    """
    launch_next_early()
    head, token, count = tl.program_id(0) % KV.heads, tl.program_id(2), 1
    if starts is not None:
        token = tl.load(starts + tl.program_id(2)) + tl.program_id(0) // KV.heads * (BLOCK_M // GROUP)
        count = tl.minimum(tl.load(starts + tl.program_id(2) + 1) - token, BLOCK_M // GROUP)
    position = tl.load(positions + token, count > 0, -1)
    pages = table + tl.load(rows + token, count > 0, 0) * table_width
    oldest = tl.maximum(position - KV.window + 1, 0) if KV.window > 0 else 0
    end = tl.where(position < 0, 0, position + count)
    if PARTS > 1:  # noqa: SIM102 (the outer test is decided at compile time)
        if tl.program_id(1) * BLOCK_N >= end:
            wait_for_previous(True)
            return
    first = _first_key(tl.program_id(1), oldest, PARTS, BLOCK_N)
    _warm_keys(memory, pages, head, first, oldest, end, KV, BLOCK_N if PARTS > 1 else KV.window + BLOCK_N)

    wait_for_previous(True)
    lanes, cols = tl.arange(0, BLOCK_M), tl.arange(0, max(16, triton.next_power_of_2(KV.dim)))[None, :]
    tokens, heads, own = token + lanes // GROUP, head * GROUP + lanes % GROUP, position + lanes // GROUP
    at, live = tokens * KV.heads * GROUP + heads, lanes < count * GROUP
    mask = live[:, None] & (cols < KV.dim)
    q = tl.load(queries + at[:, None] * KV.dim + cols, mask, 0.0)
    if PARTS > 1:
        for part in range(tl.program_id(1), tl.minimum(tl.cdiv(end, BLOCK_N), PARTS), tl.num_programs(1)):
            start = _first_key(part, oldest, PARTS, BLOCK_N)
            result, logs = _scan(
                q, own, heads, None, scale, memory, pages, head, start, oldest, end, KV, BLOCK_N, PARTS
            )
            tl.store(log_totals + at * PARTS + part, logs, live)
            tl.store(out + (at * PARTS + part)[:, None] * KV.dim + cols, result.to(tl.float16), mask)
    else:
        result, _ = _scan(q, own, heads, sinks, scale, memory, pages, head, first, oldest, end, KV, BLOCK_N, 1)
        result = gated(result, gates, (tokens * GATE_STRIDE + heads * KV.dim)[:, None] + cols, mask)
        tl.store(out + at[:, None] * KV.dim + cols, result, mask)


def attention(
    queries: Tensor, batch: Batch, kv: KvPages, scale: float, sinks: Tensor | None = None, gates: Tensor | None = None
) -> Tensor:
    out, group = torch.empty_like(queries, dtype=torch.bfloat16), queries.shape[1] // kv.heads
    addressing = batch.positions, batch.rows, kv.memory, kv.table, kv.table.shape[1]
    inputs = queries, *addressing, scale * math.log2(math.e), group, KvShape.of(kv)
    finish = sinks, gates, 0 if gates is None else gates.stride(0)
    least_lanes, keys = max(16, triton.next_power_of_2(group)), 64 if kv.dim <= 128 else 32 if kv.dim <= 256 else 16
    if sequences := batch.decode_sequences:
        query_len = batch.max_decode_query_len
        lanes = max(least_lanes, min(triton.next_power_of_2(group * query_len), _most_decode_lanes(kv)))
        tiles, starts = kv.heads * triton.cdiv(query_len, lanes // group), batch.starts if query_len > 1 else None
        if 0 < kv.window <= _UNSPLIT_WINDOW:
            _attend_decode[tiles, 1, sequences](out, None, *finish, starts, *inputs, 1, lanes, keys)
        else:
            programs = _programs_per_tile(kv, keys, triton.next_power_of_2(sequences) * tiles)
            parts = _programs_per_tile(kv, keys, kv.heads) if batch.decode_tokens <= MAX_INVARIANT_TOKENS else programs
            split = empty_parts(out[: batch.decode_tokens], parts)
            _attend_decode[tiles, programs, sequences](*split, None, None, 0, starts, *inputs, parts, lanes, keys)
            merge_parts(split, keys, batch, out, sinks, gates)
    if batch.has_prompts:
        attend_prompts(queries, batch, kv, scale, sinks, gates, out)
    return out.flatten(1)


def _most_decode_lanes(kv: KvPages) -> int:
    """Returns the most queries in a decode tile. A sequence's further tiles run beside it, and find its keys in L2."""
    if has_little_shared_memory() or kv.dim > 256:
        return 16
    return 32 if kv.fp8 else 64  # from 64 rows on, Hopper would sum the products with decoded keys in another order


def _programs_per_tile(kv: KvPages, keys: int, tiles: int) -> int:
    most = 128 if kv.dim > 128 else 32  # wide heads are few, and need more parts to fill the GPU
    if kv.window:
        most = min(most, triton.next_power_of_2(triton.cdiv(kv.window, keys) + 1))
    return max(4, min(most, _DECODE_PROGRAMS // triton.next_power_of_2(tiles)))
