"""The expert cache's policy and its fetch. `kernels/placement.py` gives the rules; `csrc/cache.cpp` is the twin."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels import placement as rules
from stoker.kernels.gpu.launch import Kernel
from stoker.kernels.ops import Slots
from stoker.kernels.placement import CacheTables, Demand, Placement, assign_arguments

_UNAVAILABLE, _MAX_SLOTS = tl.constexpr(rules.UNAVAILABLE), tl.constexpr(rules.MAX_SLOTS)
_MAX_EXPERTS, _MAX_RANKED_TOKENS = tl.constexpr(rules.MAX_EXPERTS), tl.constexpr(rules.MAX_RANKED_TOKENS)
_FETCHED_SLICES = tl.constexpr(rules.FETCHED_SLICES)
_HOST_EXPERTS, _PAIRS = tl.constexpr(rules.HOST_EXPERTS), tl.constexpr(rules.PAIRS)
_DEVICE_SHARE, _HOST_SHARE = tl.constexpr(rules.DEVICE_SHARE), tl.constexpr(rules.HOST_SHARE)

# Together these keep enough bytes in flight to fill the link. More would only queue ahead of the mailbox's polls.
_FETCH_PROGRAMS, _FETCH_WORDS = 32, 2048


@triton.jit
def _count(
    ids: tl.tensor, start: tl.tensor, end: tl.tensor, first_expert: tl.tensor, end_expert: tl.tensor,
    BLOCK_E: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    counts = tl.zeros((BLOCK_E,), tl.int32)
    for first in range(start, end, BLOCK):
        at = first + tl.arange(0, BLOCK)
        block = tl.load(ids + at, at < end, -1)
        counts += tl.histogram(block, BLOCK_E, (block >= first_expert) & (block < end_expert))
    return counts


@triton.jit
def _admit(
    missing: tl.tensor, tokens: tl.tensor, scores: tl.tensor, slot_scores: tl.tensor, rule: tl.tensor,
    SLOTS: tl.constexpr, SLICES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Each expert's place among the fetches and its new slot (or -1), and the number of slices fetched."""
    max_fetches, link_cost = tl.load(rule), tl.load(rule + 1).to(tl.int64)
    cpu_cost, cpu_token_cost, cpu_start_cost = tl.load(rule + 2), tl.load(rule + 3), tl.load(rule + 4)
    experts, slots = tl.arange(0, tokens.shape[0]), tl.arange(0, triton.next_power_of_2(SLOTS))
    victims = tl.load(slot_scores + slots, slots < SLOTS, _UNAVAILABLE) * _MAX_SLOTS + slots
    ranks = tl.minimum(tokens, _MAX_RANKED_TOKENS).to(tl.int64) * _UNAVAILABLE + scores
    ranks = tl.where(missing, ranks * _MAX_EXPERTS + (_MAX_EXPERTS - 1 - experts), -1)
    costs = tl.where(missing, tl.maximum(cpu_token_cost.to(tl.int64) * tokens, cpu_cost), 0)
    cpu_time = cpu_start_cost + tl.sum(costs)
    order, taken = tl.full(tokens.shape, -1, tl.int32), tl.full(tokens.shape, -1, tl.int32)
    fetches, fetched_slices, going = 0, 0, max_fetches > 0
    while going:
        best, victim = tl.max(ranks), tl.min(victims)
        chosen = ranks == best
        cost = tl.sum(tl.where(chosen, costs, 0))
        lead, moved = SLICES * (cpu_time - link_cost * fetches) + cost, 0
        for slices in tl.static_range(1, SLICES + 1):  # a division, which a GPU is slow at in 64 bits
            moved += (slices * (link_cost + cost) < lead).to(tl.int32)
        going = (best >= 0) & (victim < _UNAVAILABLE * _MAX_SLOTS) & (moved > 0)
        if going:
            order, taken = tl.where(chosen, fetches, order), tl.where(chosen, (victim % _MAX_SLOTS).to(tl.int32), taken)
            ranks = tl.where(chosen, -1, ranks)
            victims = tl.where(victims == victim, _UNAVAILABLE * _MAX_SLOTS, victims)
            fetches, fetched_slices, cpu_time = fetches + 1, fetched_slices + moved, cpu_time - cost
            going = (moved == SLICES) & (fetches < max_fetches)
    return order, taken, fetched_slices


@triton.jit
def _store_share(share: tl.tensor, route: tl.tensor, first_slice: tl.tensor, end_slice: tl.tensor) -> None:
    tl.store(share, route)
    tl.store(share + 1, first_slice)
    tl.store(share + 2, end_slice)


@Kernel
@triton.jit(do_not_specialize=["layer", "count", "scored_from", "first_expert", "end_expert"])
def _assign(
    ids: tl.tensor, routes: tl.tensor, hits: tl.tensor, fetched: tl.tensor, host: tl.tensor,
    slot_of: tl.tensor, all_scores: tl.tensor, owners: tl.tensor, slot_scores: tl.tensor, clock: tl.tensor,
    gain: tl.tensor, lift: tl.tensor, rule: tl.tensor, transfers: tl.tensor, counters: tl.tensor,
    layer: tl.int32, count: tl.int32, scored_from: tl.int32, first_expert: tl.int32, end_expert: tl.int32,
    E: tl.constexpr, SLOTS: tl.constexpr, GAINS: tl.constexpr, LIFTS: tl.constexpr, SLICES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program. Its barriers order the threads' reads and writes of the tables."""
    BLOCK_E: tl.constexpr = max(64, triton.next_power_of_2(E))
    experts = tl.arange(0, BLOCK_E)
    keys = layer * E + experts
    slots, old = tl.load(slot_of + keys, experts < E, -1), tl.load(all_scores + keys, experts < E, 0)
    now = tl.load(clock) + 1
    uses = _count(ids, scored_from, count, first_expert, end_expert, BLOCK_E, BLOCK)
    tokens = uses + _count(ids, 0, scored_from, first_expert, end_expert, BLOCK_E, BLOCK)
    fresh = now + tl.load(gain + tl.minimum(uses, GAINS - 1))
    scores = tl.where(
        uses > 0, tl.maximum(old, fresh) + tl.load(lift + tl.minimum(tl.abs(old - fresh), LIFTS - 1)), old
    )
    hit, missing = (tokens > 0) & (slots >= 0), (tokens > 0) & (slots < 0)
    misses = tl.sum(missing.to(tl.int32))
    tl.debug_barrier()
    tl.store(clock, now)
    tl.store(all_scores + keys, scores, uses > 0)

    order, fetched_slices = tl.full((BLOCK_E,), -1, tl.int32), 0
    if misses > 0:
        tl.store(slot_scores + slots, _UNAVAILABLE, hit)
        tl.debug_barrier()
        order, taken, fetched_slices = _admit(missing, tokens, scores, slot_scores, rule, SLOTS, SLICES)
        evicted = tl.load(owners + taken, order >= 0, -1)
        tl.debug_barrier()
        tl.store(slot_of + evicted, -1, evicted >= 0)
        tl.store(slot_of + keys, taken, order >= 0)
        tl.store(owners + taken, keys, order >= 0)
        tl.store(transfers + _PAIRS + 2 * order, experts, order >= 0)
        tl.store(transfers + _PAIRS + 2 * order + 1, taken, order >= 0)
        slots = tl.where(order >= 0, taken, slots)
    tl.store(slot_scores + slots, scores, hit | (order >= 0))
    whole, part = fetched_slices // SLICES, fetched_slices % SLICES
    fetches = whole + (part > 0)
    tl.store(transfers + _FETCHED_SLICES, fetched_slices)
    tl.store(transfers + _HOST_EXPERTS, misses - whole)
    if SLICES > 1:
        shared = order == whole
        _store_share(transfers + _DEVICE_SHARE, tl.max(tl.where(shared, slots, -1)), 0, part)
        _store_share(transfers + _HOST_SHARE, tl.max(tl.where(shared, experts, -1)), part, SLICES)

    # An expert's slot, above a bit for each of the three places.
    on_link, on_host = order >= 0, missing & ((order < 0) | (order == whole))
    places = 8 * slots + tl.where(hit, 1, 0) + tl.where(on_link, 2, 0) + tl.where(on_host, 4, 0)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        block = tl.load(ids + at, at < count, -1)
        wanted = (block >= first_expert) & (block < end_expert)
        place = tl.where(wanted, tl.gather(places, tl.maximum(block, 0), 0), 0)
        tl.debug_barrier()
        tl.store(routes + at, tl.where((place & 3) != 0, place >> 3, -1), at < count)
        tl.store(hits + at, tl.where((place & 1) != 0, place >> 3, -1), at < count)
        tl.store(fetched + at, tl.where((place & 2) != 0, place >> 3, -1), at < count)
        tl.store(host + at, tl.where((place & 4) != 0, block, -1), at < count)
    if counters is not None:
        tl.atomic_add(counters, tl.sum((tokens > 0).to(tl.int64)), sem="relaxed")
        tl.atomic_add(counters + 1, misses.to(tl.int64), sem="relaxed")
        tl.atomic_add(counters + 2, tl.cast(fetches, tl.int64), sem="relaxed")


def assign(tables: CacheTables, demand: Demand) -> Placement:
    placement, arguments = assign_arguments(tables, demand)
    block, warps = 128 if demand.ids.numel() <= 512 else 2048, 4 if len(tables.owners) <= 2048 else 16
    _assign[(1,)](*arguments, block, num_warps=warps)
    return placement


@Kernel
@triton.jit
def _fetch(
    transfers: tl.tensor, addresses: tl.tensor, memory: tl.tensor, offsets: tl.tensor,
    SLICE_WORDS: tl.constexpr, SLICES: tl.constexpr, REST: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A captured memcpy has fixed addresses, so a kernel pulls the records from pinned memory instead."""
    fetched = tl.load(transfers + _FETCHED_SLICES)
    begin, end = fetched if REST else 0, tl.cdiv(fetched, SLICES) * SLICES if REST else fetched
    for copy in range(begin // SLICES, tl.cdiv(end, SLICES)):
        expert, slot = tl.load(transfers + _PAIRS + 2 * copy), tl.load(transfers + _PAIRS + 2 * copy + 1)
        source = tl.multiple_of(tl.load(addresses + expert).to(tl.pointer_type(tl.int32)), 16)
        target = (memory + tl.multiple_of(tl.load(offsets + slot), 256)).to(tl.pointer_type(tl.int32))
        start = tl.maximum(begin - copy * SLICES, 0) * SLICE_WORDS
        stop = tl.minimum(end - copy * SLICES, SLICES) * SLICE_WORDS
        for first in range(start + tl.program_id(0) * BLOCK, stop, tl.num_programs(0) * BLOCK):
            at = first + tl.arange(0, BLOCK)
            tl.store(target + at, tl.load(source + at, at < stop), at < stop)


def fetch(placement: Placement, addresses: Tensor, slots: Slots, record_bytes: int, rest: bool) -> None:
    sizes = record_bytes // 4 // placement.slices, placement.slices, rest, _FETCH_WORDS
    _fetch[(_FETCH_PROGRAMS,)](placement.transfers, addresses, slots.memory, slots.offsets, *sizes)


@Kernel
@triton.jit
def _address_of(host: tl.tensor, out: tl.tensor) -> None:
    tl.store(out, host.to(tl.int64))


def address_of(host: Tensor, device: torch.device) -> int:
    """Some drivers map pinned memory at another address than the host's. Triton's launcher asks for the right one."""
    out = torch.empty(1, dtype=torch.int64, device=device)
    _address_of[(1,)](host, out)
    return int(out)
