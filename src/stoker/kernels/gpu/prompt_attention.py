"""Causal attention for prompts, over ordinary or latent KV pages, with an online softmax.

A *lane* is one query head of one token. A program takes consecutive lanes that share a KV head, so its tile is full
however many heads do.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.chain import ChainedKernel, wait_for_previous
from stoker.kernels.gpu.kv import KvShape, locate_entries, read_entries
from stoker.kernels.gpu.softmax import LOG2_E, MASKED, gated
from stoker.kernels.gpu.tiles import has_little_shared_memory, is_hopper, is_turing
from stoker.kernels.ops import Batch, KvPages


class PromptTile(NamedTuple):
    lanes: int
    keys: int
    warps: int
    stages: int
    value_parts: int = 1  # this many programs compute the same scores, and each a part of the value's columns


@triton.jit
def _scan(
    sums: tl.tuple, queries: tl.tuple, columns: tl.tuple, own: tl.tensor, scale: tl.tensor, memory: tl.tensor,
    pages: tl.tensor, head: tl.tensor, start: tl.tensor, end: tl.tensor,
    KV: tl.constexpr, V: tl.constexpr, BLOCK_N: tl.constexpr, MASKS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Adds the keys in start:end to the softmax. Without MASKS, every lane must see all of them, in whole blocks."""
    peak, total, result = sums
    cols, rest, value_cols = columns
    for first in range(start, end, BLOCK_N):
        at = first + tl.arange(0, BLOCK_N)
        live = at < end if MASKS else tl.full((BLOCK_N,), True, tl.int1)
        page, entries = locate_entries(pages, at, live, head, KV)
        keys = read_entries(memory, page, entries, live, cols, KV.page_entries, KV.dim, KV.fp8)
        scores = tl.dot(queries[0], tl.trans(keys))
        if KV.dim > V:
            more = read_entries(memory, page, entries, live, rest, KV.page_entries, KV.dim, KV.fp8)
            scores = tl.dot(queries[1], tl.trans(more), scores)
        scores *= scale
        if MASKS:
            seen = at[None, :] <= own[:, None]
            if KV.window > 0:
                seen &= at[None, :] > own[:, None] - KV.window
            scores = tl.where(seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        values = keys
        if not KV.latent or value_cols.shape[1] < cols.shape[1]:
            entries += 0 if KV.latent else KV.page_entries // 2
            values = read_entries(memory, page, entries, live, value_cols, KV.page_entries, KV.dim, KV.fp8)
        result = tl.dot(weights.to(tl.float16), values, result * decay[:, None])
        total, peak = tl.fma(total, decay, tl.sum(weights, 1)), new_peak
    return peak, total, result


@ChainedKernel
@triton.jit(do_not_specialize=["first_sequence"])
def _attend_prompt(
    out: tl.tensor, sinks: tl.tensor, gates: tl.tensor, GATE_STRIDE: tl.constexpr, starts: tl.tensor,
    queries: tl.tensor, positions: tl.tensor, rows: tl.tensor, memory: tl.tensor, table: tl.tensor,
    table_width: tl.int32, scale: tl.float32, GROUP: tl.constexpr, KV: tl.constexpr, V: tl.constexpr,
    first_sequence: tl.int32, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, VALUE_PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """Later tiles have more keys, so they start first. `rest` are the columns of a latent key beyond its value."""
    wait_for_previous(True)
    head, sequence = tl.program_id(1), first_sequence + tl.program_id(2)
    start, first_lane = tl.load(starts + sequence), (tl.num_programs(0) - 1 - tl.program_id(0)) // VALUE_PARTS * BLOCK_M
    length = tl.load(starts + sequence + 1) - start
    if first_lane >= length * GROUP:
        return
    COLS: tl.constexpr = max(16, triton.next_power_of_2(V))
    cols, rest = tl.arange(0, COLS)[None, :], V + tl.arange(0, max(16, triton.next_power_of_2(KV.dim - V)))[None, :]
    value_cols = tl.program_id(0) % VALUE_PARTS * (COLS // VALUE_PARTS) + tl.arange(0, COLS // VALUE_PARTS)[None, :]
    lanes = first_lane + tl.arange(0, BLOCK_M)
    tokens, heads, live = start + lanes // GROUP, head * GROUP + lanes % GROUP, (lanes < length * GROUP)[:, None]
    at = (tokens.to(tl.int64) * KV.heads * GROUP + heads)[:, None]
    q = tl.load(queries + at * KV.dim + cols, live & (cols < V), 0.0)
    q_rest = tl.load(queries + at * KV.dim + rest, live & (rest < KV.dim), 0.0)

    before, pages = tl.load(positions + start), table + tl.load(rows + start) * table_width
    own, position = before + lanes // GROUP, before + first_lane // GROUP
    end = before + tl.minimum((first_lane + BLOCK_M - 1) // GROUP + 1, length)
    peak, total = tl.full((BLOCK_M,), MASKED, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    if sinks is not None:
        peak, total = tl.load(sinks + heads) * LOG2_E, total + 1.0
    sums, columns = (peak, total, tl.zeros((BLOCK_M, COLS // VALUE_PARTS), tl.float32)), (cols, rest, value_cols)
    if KV.window > 0:
        masked_from = tl.maximum(position - KV.window + 1, 0)
    else:
        masked_from = tl.maximum(position, 0) // BLOCK_N * BLOCK_N
        sums = _scan(sums, (q, q_rest), columns, own, scale, memory, pages, head, 0, masked_from, KV, V, BLOCK_N, False)
    _, total, result = _scan(
        sums, (q, q_rest), columns, own, scale, memory, pages, head, masked_from, end, KV, V, BLOCK_N, True
    )
    result /= tl.maximum(total, 1.0)[:, None]  # only a lane without keys has a total below 1
    mask, gate_at = live & (value_cols < V), (tokens * GATE_STRIDE + heads * V)[:, None] + value_cols
    tl.store(out + at * V + value_cols, gated(result, gates, gate_at, mask), mask)


def attend_prompts(
    queries: Tensor, batch: Batch, kv: KvPages, scale: float, sinks: Tensor | None, gates: Tensor | None, out: Tensor
) -> None:
    """Writes `out`, [T, heads, value columns], for the batch's prompts. Its decode tokens are left as they are."""
    group, tile, first = queries.shape[1] // kv.heads, prompt_tile(kv), batch.decode_sequences
    grid = triton.cdiv(batch.max_query_len * group, tile.lanes) * tile.value_parts, kv.heads, batch.sequences - first
    _attend_prompt[grid](
        out, sinks, gates, 0 if gates is None else gates.stride(0), batch.starts, queries, batch.positions, batch.rows,
        kv.memory, kv.table, kv.table.shape[1], scale * math.log2(math.e), group, KvShape.of(kv), out.shape[2], first,
        tile.lanes, tile.keys, tile.value_parts, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def prompt_tile(kv: KvPages) -> PromptTile:
    """Hopper's matmuls need 64 lanes, and its shared memory has room for more. Its tiles are an H200's fastest."""
    if kv.dim <= 128:
        return PromptTile(64 if is_turing() else 128, 64, 4 if is_hopper() else 8, 3)
    if kv.dim <= 256:
        return PromptTile(128, 64, 8, 2) if is_hopper() else PromptTile(32 if is_turing() else 64, 32, 4, 3)
    if is_hopper():
        return PromptTile(64, 64, 8, 2) if kv.latent else PromptTile(128, 32, 8, 2, value_parts=2)
    return PromptTile(16, 16, 4, 2) if has_little_shared_memory() else PromptTile(32, 32, 4, 2)
