"""Scores the KV entries that each token sees, and lists the best. To bound memory, tokens are scored in batches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.chain import ChainedKernel, wait_for_previous
from stoker.kernels.gpu.kv import KvShape, locate_entries, read_entries
from stoker.kernels.latent.ops import SCORE_BYTES
from stoker.kernels.ops import PAGE_TOKENS, Batch, KvPages

_LEAST_TOKENS = 32  # per batch, so that a decode step needs only one
_PROGRAMS = 512


@ChainedKernel
@triton.jit(do_not_specialize=["first_token"])
def _score(
    queries: tl.tensor, weights: tl.tensor, positions: tl.tensor, rows: tl.tensor, memory: tl.tensor, table: tl.tensor,
    table_width: tl.int32, scores: tl.tensor, stride: tl.int32, first_token: tl.int32, WEIGHT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, TOP_K: tl.constexpr, KV: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous(True)
    token = first_token + tl.program_id(0)
    seen = (tl.load(positions + token) + 1) // KV.tokens_per_entry
    if seen <= TOP_K:
        return
    heads = tl.arange(0, max(16, triton.next_power_of_2(HEADS)))
    cols = tl.arange(0, max(16, triton.next_power_of_2(KV.dim)))[None, :]
    q = tl.load(
        queries + (token * HEADS + heads[:, None]) * KV.dim + cols, (heads[:, None] < HEADS) & (cols < KV.dim), 0.0
    )
    pages, to = table + tl.load(rows + token) * table_width, scores + tl.program_id(0) * stride
    for first in range(tl.program_id(1) * BLOCK, seen, tl.num_programs(1) * BLOCK):
        at = first + tl.arange(0, BLOCK)
        page, entries = locate_entries(pages, at, at < seen, 0, KV)
        keys = read_entries(memory, page, entries, at < seen, cols, KV.page_entries, KV.dim, KV.fp8)
        products = tl.maximum(tl.dot(keys, tl.trans(q)), 0.0)
        if weights is not None:
            products *= tl.load(weights + token * WEIGHT_STRIDE + heads, heads < HEADS, 0.0)[None, :]
        tl.store(to + at, tl.sum(products, 1), at < seen)


@triton.jit
def _ordered(scores: tl.tensor, at: tl.tensor, seen: tl.tensor) -> tl.tensor:
    """Loads scores as integers that sort in the same order."""
    found = tl.load(scores + at, at < seen, 0.0)
    bits = tl.where(found == 0, 0, found.to(tl.int32, bitcast=True))  # a zero may have a sign
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@ChainedKernel
@triton.jit(do_not_specialize=["first_token"])
def _list_best(
    scores: tl.tensor, stride: tl.int32, positions: tl.tensor, selected: tl.tensor, first_token: tl.int32,
    ENTRY_TOKENS: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Finds the lowest selected score by a bytewise radix select, then lists all entries down to that score."""
    wait_for_previous(True)
    token, lanes, digits = first_token + tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, 256)
    seen = (tl.load(positions + token) + 1) // ENTRY_TOKENS
    row, to = scores + tl.program_id(0) * stride, selected + token * (TOP_K + 1)
    if seen <= TOP_K:
        for first in range(0, TOP_K + 1, BLOCK):
            tl.store(to + first + lanes, first + lanes, first + lanes <= TOP_K)
        return
    least, wanted = tl.full((), 0, tl.int32), tl.full((), TOP_K, tl.int32)
    for byte in tl.static_range(4):
        counts = tl.zeros((256,), tl.int32)
        for first in range(0, seen, BLOCK):
            keys, inside = _ordered(row, first + lanes, seen) >> (24 - 8 * byte), first + lanes < seen
            if byte == 0:
                counts += tl.histogram(keys + 128, 256, inside)
            else:
                counts += tl.histogram(keys & 255, 256, inside & (keys >> 8 == least))
        above = tl.sum(counts) - tl.cumsum(counts, 0)
        digit = tl.sum((above >= wanted).to(tl.int32))
        wanted -= tl.sum(tl.where(digits == digit, above, 0))
        least = digit - 128 if byte == 0 else least * 256 + digit
    taken = tl.full((), 0, tl.int32)
    for first in range(0, seen, BLOCK):
        keys, inside = _ordered(row, first + lanes, seen), first + lanes < seen
        ties = (inside & (keys == least)).to(tl.int32)
        takes = (inside & (keys > least) | (ties > 0) & (tl.cumsum(ties, 0) <= wanted)).to(tl.int32)
        tl.store(to + taken + tl.cumsum(takes, 0) - 1, first + lanes, takes > 0)
        taken, wanted = taken + tl.sum(takes), wanted - tl.sum(ties)
    tl.store(to + TOP_K, seen)


def select(queries: Tensor, weights: Tensor | None, batch: Batch, kv: KvPages, top_k: int) -> Tensor:
    (tokens, heads, _), entries = queries.shape, max(1, kv.table.shape[1] * PAGE_TOKENS // kv.tokens_per_entry)
    at_once = min(tokens, max(_LEAST_TOKENS, tokens * SCORE_BYTES // (4 * entries)))
    scores, selected = queries.new_empty(at_once, entries, dtype=torch.float32), batch.rows.new_empty(tokens, top_k + 1)
    addressing = batch.positions, batch.rows, kv.memory, kv.table, kv.table.shape[1]
    sizes = 0 if weights is None else weights.stride(0), heads, top_k, KvShape.of(kv), 64
    for first in range(0, tokens, at_once):
        count = min(at_once, tokens - first)
        _score[count, triton.cdiv(_PROGRAMS, count)](queries, weights, *addressing, scores, entries, first, *sizes)
        _list_best[(count,)](
            scores, entries, batch.positions, selected, first, kv.tokens_per_entry, top_k, 2048, num_warps=8
        )
    return selected
