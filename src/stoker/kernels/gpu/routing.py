"""Chooses experts, groups the routes by expert, and adds up the experts' outputs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.chain import ChainedKernel, wait_for_previous
from stoker.kernels.gpu.launch import Kernel
from stoker.kernels.gpu.mailbox import await_answer
from stoker.kernels.mailbox import Mailbox
from stoker.kernels.ops import Batch
from stoker.kernels.tables import MAX_GEMV_TOKENS


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    """Maps floats' bits to integers of the same order, and back. A warp finds an integer maximum in one instruction."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@ChainedKernel
@triton.jit
def _route(
    logits: tl.tensor, positions: tl.tensor, forced: tl.tensor, routes: tl.tensor,
    log: tl.tensor, weights: tl.tensor, STRIDE: tl.constexpr, E: tl.constexpr, K: tl.constexpr,
    RENORMALISE: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous(True)
    token = tl.program_id(0)
    experts, ranks = tl.arange(0, triton.next_power_of_2(E)), tl.arange(0, triton.next_power_of_2(K))
    row = tl.load(logits + token * STRIDE + experts, experts < E, -float("inf"))
    padding = tl.load(positions + token) < 0
    if forced is not None:
        forced_routes = tl.load(forced + token * K + ranks, ranks < K)
    keys, peak = _flip_negatives(row.to(tl.int32, bitcast=True)), tl.max(row)
    total = tl.sum(tl.exp(row - peak))
    chosen, top = tl.zeros(ranks.shape, tl.int32), tl.zeros(ranks.shape, tl.int32)
    for rank in tl.static_range(K):
        best = tl.max(keys)
        expert = tl.min(tl.where(keys == best, experts, E - 1))
        chosen, top = tl.where(ranks == rank, expert, chosen), tl.where(ranks == rank, best, top)
        keys = tl.where(experts == expert, -(2**31), keys)
    top = tl.where(ranks < K, tl.exp(_flip_negatives(top).to(tl.float32, bitcast=True) - peak), 0.0)
    tl.store(weights + token * K + ranks, top / (tl.sum(top) if RENORMALISE else total), ranks < K)
    if forced is not None:
        chosen = forced_routes
    chosen = tl.where(padding, -1, chosen)
    tl.store(routes + token * K + ranks, chosen, ranks < K)
    if log is not None:
        tl.store(log + token * K + ranks, chosen, ranks < K)


def route(
    logits: Tensor, batch: Batch, top_k: int, renormalise: bool, forced: Tensor | None, log: Tensor | None
) -> tuple[Tensor, Tensor]:
    routes, weights = logits.new_empty(len(logits), top_k, dtype=torch.int32), logits.new_empty(len(logits), top_k)
    sizes = logits.stride(0), logits.shape[1], top_k
    _route[(len(logits),)](logits, batch.positions, forced, routes, log, weights, *sizes, renormalise, num_warps=1)
    return routes, weights


@Kernel
@triton.jit(do_not_specialize=["tokens"])
def _group(routes: tl.tensor, groups: tl.tensor, tokens: tl.int32, K: tl.constexpr, BLOCK: tl.constexpr) -> None:
    expert, count = tl.program_id(0), 0
    listed = groups + tl.num_programs(0) + expert * tokens
    for first in range(0, tokens * K, BLOCK):
        at = first + tl.arange(0, BLOCK)
        ours = tl.load(routes + at, at < tokens * K, -1) == expert
        list_indices = count + tl.cumsum(ours.to(tl.int32), 0) - 1
        tl.store(listed + list_indices, at, ours & (list_indices < tokens))
        count += tl.sum(ours.to(tl.int32))
    tl.store(groups + expert, tl.minimum(count, tokens))


def group_routes(routes: Tensor, experts: int) -> Tensor:
    """Returns each expert's number of routes, followed by each expert's list of routes, with room for every token."""
    tokens, top_k = routes.shape
    groups = routes.new_empty(experts * (tokens + 1))
    _group[(experts,)](routes, groups, tokens, top_k, 2048, num_warps=8)
    return groups


@triton.jit
def _mask(route: tl.tensor, cols: tl.tensor, H: tl.constexpr) -> tl.tensor:
    return cols < tl.where(tl.load(route) >= 0, H, 0)


@ChainedKernel
@triton.jit
def _combine(
    rows: tl.tensor, routes: tl.tensor, residual: tl.tensor, scale: tl.float32,
    host_rows: tl.tensor, host_routes: tl.tensor, H: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """All loads come before the sums, so that their latencies overlap: a PCIe round trip takes microseconds."""
    wait_for_previous(True)
    first = tl.program_id(0).to(tl.int64) * K
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    to = residual + tl.program_id(0) * H + cols
    before = tl.load(to, cols < H)
    parts, host_masks = (), ()  # type: (tuple, tuple)
    for rank in tl.static_range(K):
        parts += (tl.load(rows + (first + rank) * H + cols, _mask(routes + first + rank, cols, H), 0.0),)
        if host_rows is not None:
            host_masks += (_mask(host_routes + first + rank, cols, H),)
    if host_rows is not None:
        for rank in tl.static_range(K):
            parts += (tl.load(host_rows + (first + rank) * H + cols, host_masks[rank], 0.0, volatile=True),)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(K):
        total += parts[rank].to(tl.float32)
        if host_rows is not None:
            total += parts[K + rank].to(tl.float32)
    tl.store(to, before + scale * total, cols < H)


def combine(rows: Tensor, routes: Tensor, host: tuple[Mailbox, Tensor] | None, residual: Tensor, scale: float) -> None:
    if host:
        await_answer(host[0], len(routes))
    answer = (host[0].out, host[1]) if host else (None, None)
    (tokens, top_k), hidden = routes.shape, residual.shape[1]
    # With larger blocks, ptxas serialises the loads to save registers.
    block = 256 if tokens <= MAX_GEMV_TOKENS else 1024
    _combine[tokens, triton.cdiv(hidden, block)](rows, routes, residual, scale, *answer, hidden, top_k, block)
