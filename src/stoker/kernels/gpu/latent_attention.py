"""Attention over KV entries that are latent, compressed or selected.

Each token may have its own set of keys, so a program takes one token's heads. A step of few tokens also splits their
keys into parts, whose bounds depend on the token alone. Tokens of one sequence run side by side, and so share their
reads in the L2 cache. Prompts that see all of a plain latent cache go to `prompt_attention.py` instead.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.chain import ChainedKernel, launch_next_early, wait_for_previous
from stoker.kernels.gpu.kv import KvShape, locate_entries, read_entries
from stoker.kernels.gpu.prompt_attention import attend_prompts, prompt_tile
from stoker.kernels.gpu.softmax import LOG2_E, MASKED, empty_parts, gated, merge_parts
from stoker.kernels.gpu.tiles import has_little_shared_memory
from stoker.kernels.latent.ops import KeySet
from stoker.kernels.ops import Batch
from stoker.kernels.tables import MAX_INVARIANT_TOKENS

_PROGRAMS, _MOST_PARTS = 256, 64


@triton.jit
def _scan(
    sums: tl.tuple, q: tl.tensor, q_rest: tl.tensor, cols: tl.tensor, rest: tl.tensor, scale: tl.tensor,
    position: tl.tensor, head: tl.tensor, part: tl.tensor, memory: tl.tensor, pages: tl.tensor, selected: tl.tensor,
    KV: tl.constexpr, TOP_K: tl.constexpr, KEY_BLOCK: tl.constexpr, V: tl.constexpr, PARTS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Adds one part of one set of keys to an online softmax. `rest` are the key columns beyond the value."""
    peak, total, result = sums
    seen = (position + 1) // KV.tokens_per_entry
    if selected is None:
        count = tl.minimum(seen, KV.window) if KV.window > 0 else seen
    else:
        count = tl.minimum(seen // KEY_BLOCK, TOP_K) * KEY_BLOCK + seen % KEY_BLOCK
    part_keys = tl.cdiv(count, BLOCK_N * PARTS) * BLOCK_N
    end = tl.minimum((part + 1) * part_keys, count)
    for first in range(part * part_keys, end, BLOCK_N):
        at = first + tl.arange(0, BLOCK_N)
        live = at < end
        if selected is None:
            at += seen - count
        else:
            at = (
                tl.load(selected + tl.program_id(0) * (TOP_K + 1) + at // KEY_BLOCK, live, 0) * KEY_BLOCK
                + at % KEY_BLOCK
            )
        page, entries = locate_entries(pages, at, live, head, KV)
        keys = read_entries(memory, page, entries, live, cols, KV.page_entries, KV.dim, KV.fp8)
        scores = tl.dot(q, tl.trans(keys))
        if KV.dim > V:
            more = read_entries(memory, page, entries, live, rest, KV.page_entries, KV.dim, KV.fp8)
            scores = tl.dot(q_rest, tl.trans(more), scores)
        scores = tl.where(live[None, :], scores * scale, MASKED)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        if not KV.latent:
            keys = read_entries(
                memory, page, entries + KV.page_entries // 2, live, cols, KV.page_entries, KV.dim, KV.fp8
            )
        result = tl.dot(weights.to(tl.float16), keys, result * decay[:, None])
        total, peak = total * decay + tl.sum(weights, 1), new_peak
    return peak, total, result


@ChainedKernel
@triton.jit
def _attend_latent(
    out: tl.tensor, log_totals: tl.tensor, sinks: tl.tensor, gates: tl.tensor, GATE_STRIDE: tl.constexpr,
    queries: tl.tensor, positions: tl.tensor, rows: tl.tensor, table_width: tl.int32, scale: tl.float32,
    memory: tl.tensor, table: tl.tensor, selected: tl.tensor, KV: tl.constexpr, TOP_K: tl.constexpr,
    KEY_BLOCK: tl.constexpr, memory_2: tl.tensor, table_2: tl.tensor, selected_2: tl.tensor, KV_2: tl.constexpr,
    TOP_K_2: tl.constexpr, KEY_BLOCK_2: tl.constexpr, GROUP: tl.constexpr, V: tl.constexpr, PARTS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """With PARTS > 1, `out` and `log_totals` are the inputs of `merge_parts`."""
    launch_next_early()
    TILES: tl.constexpr = (GROUP + BLOCK_M - 1) // BLOCK_M
    token, head = tl.program_id(0), tl.program_id(1) // TILES
    lanes = tl.program_id(1) % TILES * BLOCK_M + tl.arange(0, BLOCK_M)
    live, heads = lanes < GROUP, head * GROUP + lanes
    at = token.to(tl.int64) * KV.heads * GROUP + heads
    cols = tl.arange(0, max(16, triton.next_power_of_2(V)))[None, :]
    rest = V + tl.arange(0, max(16, triton.next_power_of_2(KV.dim - V)))[None, :]
    mask = live[:, None] & (cols < V)
    position, row = tl.load(positions + token), tl.load(rows + token) * table_width
    wait_for_previous(True)
    q = tl.load(queries + at[:, None] * KV.dim + cols, mask, 0.0)
    q_rest = tl.load(queries + at[:, None] * KV.dim + rest, live[:, None] & (rest < KV.dim), 0.0)

    used = tl.minimum(tl.cdiv(position + 1, BLOCK_N), PARTS) if PARTS > 1 else 1
    for part in range(tl.program_id(2) if PARTS > 1 else 0, used, tl.num_programs(2) if PARTS > 1 else 1):
        peak, total = tl.full((BLOCK_M,), MASKED, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
        if sinks is not None:
            peak, total = tl.load(sinks + heads, live, 0.0) * LOG2_E, total + 1.0
        sums = peak, total, tl.zeros(q.shape, tl.float32)
        sums = _scan(
            sums, q, q_rest, cols, rest, scale, position, head, part, memory, table + row, selected, KV, TOP_K,
            KEY_BLOCK, V, PARTS, BLOCK_N,
        )  # fmt: skip
        if memory_2 is not None:
            sums = _scan(
                sums, q, q_rest, cols, rest, scale, position, head, part, memory_2, table_2 + row, selected_2, KV_2,
                TOP_K_2, KEY_BLOCK_2, V, PARTS, BLOCK_N,
            )  # fmt: skip
        peak, total, result = sums
        total = tl.maximum(total, 1.0)  # only a part without keys has a total below 1
        result /= total[:, None]
        if PARTS > 1:
            tl.store(log_totals + at * PARTS + part, peak + tl.log2(total), live)
            tl.store(out + (at * PARTS + part)[:, None] * V + cols, result.to(tl.float16), mask)
        else:
            gate_at = token * GATE_STRIDE + heads[:, None] * V + cols
            tl.store(out + at[:, None] * V + cols, gated(result, gates, gate_at, mask), mask)


def attend(
    queries: Tensor,
    batch: Batch,
    keys: Sequence[KeySet],
    scale: float,
    value_dim: int,
    sinks: Tensor | None = None,
    gates: Tensor | None = None,
) -> Tensor:
    out, kv = queries.new_empty(*queries.shape[:2], value_dim, dtype=torch.bfloat16), keys[0].kv
    if len(keys) > 1 or keys[0].selected is not None or kv.tokens_per_entry > 1:
        _attend_each(queries, batch, keys, scale, sinks, gates, out, batch.has_prompts)
        return out
    if tokens := batch.decode_tokens:
        _attend_each(queries[:tokens], batch, keys, scale, sinks, gates, out[:tokens], False)
    if batch.has_prompts:
        attend_prompts(queries, batch, kv, scale, sinks, gates, out)
    return out


def _attend_each(
    queries: Tensor, batch: Batch, keys: Sequence[KeySet], scale: float, sinks: Tensor | None, gates: Tensor | None,
    out: Tensor, has_prompts: bool,
) -> None:  # fmt: skip
    """Gives each token programs of its own. Wide heads in a prompt take the larger tile that prompts have."""
    (tokens, heads, value_dim), kv = out.shape, keys[0].kv
    group = heads // kv.heads
    if has_prompts and value_dim > 256:
        most_lanes, block, warps, *_ = prompt_tile(kv)
    else:
        most_lanes = block = 16 if has_little_shared_memory() else 32
        warps = 8 if value_dim > 256 else 4
    lanes = max(16, min(triton.next_power_of_2(group), most_lanes))
    tiles = kv.heads * triton.cdiv(group, lanes)
    programs = _programs_per_tile(tokens, tiles)
    parts = _programs_per_tile(1, tiles) if tokens <= MAX_INVARIANT_TOKENS else programs
    sets = [*map(_arguments, keys), (None,) * 6][:2]
    inputs = queries, batch.positions, batch.rows, kv.table.shape[1], scale * math.log2(math.e), *sets[0], *sets[1]
    sizes, options = (group, value_dim, parts, lanes, block), {"num_warps": warps, "num_stages": 2}
    launch = _attend_latent[tokens, tiles, programs]
    if parts == 1:
        launch(out, None, sinks, gates, 0 if gates is None else gates.stride(0), *inputs, *sizes, **options)
    else:
        split = empty_parts(out, parts)
        launch(*split, None, None, 0, *inputs, *sizes, **options)
        merge_parts(split, block, batch, out, sinks, gates)


def _programs_per_tile(tokens: int, tiles: int) -> int:
    return max(1, min(_MOST_PARTS, _PROGRAMS // (triton.next_power_of_2(tokens) * triton.next_power_of_2(tiles))))


def _arguments(keys: KeySet) -> tuple[object, ...]:
    top_k = 0 if keys.selected is None else keys.selected.shape[1] - 1
    return keys.kv.memory, keys.kv.table, keys.selected, KvShape.of(keys.kv), top_k, keys.block
