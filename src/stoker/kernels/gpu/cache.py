"""The expert cache's policy. `kernels/placement.py` gives the rules; `csrc/cache.cpp` is the twin."""

import triton
import triton.language as tl

from stoker.kernels import placement as rules
from stoker.kernels.gpu.chain import ChainedKernel, wait_for_previous, warm_l2
from stoker.kernels.placement import CacheTables, Demand, Placement, assign_arguments

_EMPTY, _UNAVAILABLE = tl.constexpr(rules.EMPTY), tl.constexpr(rules.UNAVAILABLE)
_MAX_SLOTS, _NO_VICTIM = tl.constexpr(rules.MAX_SLOTS), tl.constexpr(rules.UNAVAILABLE * rules.MAX_SLOTS)
_MAX_EXPERTS, _MAX_RANKED_TOKENS = tl.constexpr(rules.MAX_EXPERTS), tl.constexpr(rules.MAX_RANKED_TOKENS)
_FETCHED_SLICES, _HOST_EXPERTS = tl.constexpr(rules.FETCHED_SLICES), tl.constexpr(rules.HOST_EXPERTS)
_DEVICE_SHARE, _HOST_SHARE = tl.constexpr(rules.DEVICE_SHARE), tl.constexpr(rules.HOST_SHARE)
_PROMOTION, _PAIRS = tl.constexpr(rules.PROMOTION), tl.constexpr(rules.PAIRS)
_ACTIVE, _MISSING = tl.constexpr(rules.ACTIVE), tl.constexpr(rules.MISSING)
_FETCHED, _COPIED = tl.constexpr(rules.FETCHED), tl.constexpr(rules.COPIED)
_SMALL_BLOCK = tl.constexpr(8)


@triton.jit
def _count(
    ids: tl.tensor, start: tl.tensor, end: tl.tensor, first_expert: tl.tensor, end_expert: tl.tensor,
    BLOCK_E: tl.constexpr, BLOCK: tl.constexpr, FIRST_WEIGHT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Weights go down from FIRST_WEIGHT to 1, and start again. Only small blocks can be weighed."""
    counts = tl.zeros((BLOCK_E,), tl.int32)
    for first in range(start, end, BLOCK):
        if BLOCK <= _SMALL_BLOCK:  # a histogram passes through shared memory several times
            for index in tl.static_range(BLOCK):
                expert = tl.load(ids + first + index, first + index < end, -1)
                expert = tl.where((expert >= first_expert) & (expert < end_expert), expert, -1)
                counts += tl.where(tl.arange(0, BLOCK_E) == expert, -((first + index) % FIRST_WEIGHT) + FIRST_WEIGHT, 0)
        else:
            at = first + tl.arange(0, BLOCK)
            block = tl.load(ids + at, at < end, -1)
            counts += tl.histogram(block, BLOCK_E, (block >= first_expert) & (block < end_expert))
    return counts


@triton.jit
def _admit(
    missing: tl.tensor, misses: tl.tensor, tokens: tl.tensor, scores: tl.tensor, victims: tl.tensor, rule: tl.tensor,
    max_fetches: tl.tensor, promotes: tl.tensor, SLICES: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Each expert's place among the fetches and its victim (or -1), the number of slices fetched, and the expert and
    the victim that were left short of whole (or -1)."""
    link_cost = tl.load(rule + 1).to(tl.int64)
    cpu_cost, cpu_token_cost, cpu_start_cost = tl.load(rule + 2), tl.load(rule + 3), tl.load(rule + 4)
    experts = tl.arange(0, tokens.shape[0])
    ranks = tl.minimum(tokens, _MAX_RANKED_TOKENS).to(tl.int64) * _UNAVAILABLE + scores
    ranks = tl.where(missing, ranks * _MAX_EXPERTS + (_MAX_EXPERTS - 1 - experts), -1)
    costs = tl.where(missing, tl.maximum(cpu_token_cost.to(tl.int64) * tokens, cpu_cost), 0)
    cpu_time = cpu_start_cost + tl.sum(costs)
    order, taken = tl.full(tokens.shape, -1, tl.int32), tl.full(tokens.shape, -1, tl.int32)
    fetches, fetched_slices, short, short_slot, going = 0, 0, -1, -1, (max_fetches > 0) | promotes
    while going:
        best, victim = tl.max(ranks), tl.min(victims)
        chosen, slot, best_tokens = (
            ranks == best,
            (victim % _MAX_SLOTS).to(tl.int32),
            best // _MAX_EXPERTS // _UNAVAILABLE,
        )
        if best_tokens < _MAX_RANKED_TOKENS:
            cost = tl.maximum(cpu_token_cost * best_tokens, cpu_cost)
        else:
            cost = tl.sum(tl.where(chosen, costs, 0))
        lead, moved = SLICES * (cpu_time - link_cost * fetches) + cost, 0
        for slices in tl.static_range(1, SLICES + 1):  # a division, which a GPU is slow at in 64 bits
            moved += ((slices * (link_cost + cost) < lead) & (fetches < max_fetches)).to(tl.int32)
        going = (victim < _NO_VICTIM) & ((moved > 0) | promotes)
        if going:
            order, taken = tl.where(chosen, tl.where(moved > 0, fetches, -1), order), tl.where(chosen, slot, taken)
            ranks, victims = tl.where(chosen, -1, ranks), tl.where(victims == victim, _NO_VICTIM, victims)
            fetches, fetched_slices, cpu_time = fetches + 1, fetched_slices + moved, cpu_time - cost
            going = (moved == SLICES) & (fetches < misses)
            if moved < SLICES:
                short, short_slot = (~best & (_MAX_EXPERTS - 1)).to(tl.int32), slot
    return order, taken, fetched_slices, short, short_slot


@triton.jit
def _store_fields(to: tl.tensor, fields: tl.tuple) -> None:
    for index in tl.static_range(len(fields)):
        tl.store(to + index, fields[index])


@ChainedKernel
@triton.jit(do_not_specialize=["layer", "count", "scored_from", "first_expert", "end_expert", "idle_units"])
def _assign(
    ids: tl.tensor, routes: tl.tensor, hits: tl.tensor, fetched: tl.tensor, host: tl.tensor,
    slot_of: tl.tensor, all_scores: tl.tensor, owners: tl.tensor, slot_scores: tl.tensor, clock: tl.tensor,
    promotion: tl.tensor, gain: tl.tensor, lift: tl.tensor, rule: tl.tensor, transfers: tl.tensor, counters: tl.tensor,
    layer: tl.int32, count: tl.int32, scored_from: tl.int32, first_expert: tl.int32, end_expert: tl.int32,
    idle_units: tl.int32, RECORD_UNITS: tl.constexpr, K: tl.constexpr,
    E: tl.constexpr, SLOTS: tl.constexpr, GAINS: tl.constexpr, LIFTS: tl.constexpr, SLICES: tl.constexpr,
    IS_PREFETCH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program. Its barriers order the threads' reads and writes of the tables."""
    warm_l2(slot_of + layer * E, 4 * E)
    warm_l2(all_scores + layer * E, 8 * E)
    warm_l2(slot_scores, 8 * SLOTS)
    warm_l2(owners, 4 * SLOTS)
    warm_l2(lift, 4 * LIFTS)
    wait_for_previous(True)
    BLOCK_E: tl.constexpr = max(64, triton.next_power_of_2(E))
    experts = tl.arange(0, BLOCK_E)
    keys = layer * E + experts
    slots, old = tl.load(slot_of + keys, experts < E, -1), tl.load(all_scores + keys, experts < E, 0)
    now = tl.load(clock) + (0 if IS_PREFETCH else 1)
    max_fetches = idle_units // RECORD_UNITS if IS_PREFETCH else tl.load(rule)
    owner, slot, done, end = tl.load(promotion), tl.load(promotion + 1), tl.load(promotion + 2), tl.load(promotion + 3)
    promotes = (done >= end) & (idle_units * (0 if IS_PREFETCH else 1) > 0)
    uses = _count(ids, scored_from, count, first_expert, end_expert, BLOCK_E, BLOCK, 1)
    tokens = uses + _count(ids, 0, scored_from, first_expert, end_expert, BLOCK_E, BLOCK, K if IS_PREFETCH else 1)
    fresh = now + tl.load(gain + tl.minimum(uses, GAINS - 1))
    scores = tl.where(
        uses > 0, tl.maximum(old, fresh) + tl.load(lift + tl.minimum(tl.abs(old - fresh), LIFTS - 1)), old
    )
    hit, missing = (tokens > 0) & (slots >= 0), (tokens > 0) & (slots < 0)
    tl.store(slot_scores + slots, _UNAVAILABLE, hit)
    misses = tl.sum(missing.to(tl.int32))
    tl.debug_barrier()
    tl.store(clock, now)
    tl.store(all_scores + keys, scores, uses > 0)

    order, fetched_slices, short, short_slot = tl.full((BLOCK_E,), -1, tl.int32), 0, -1, -1
    if misses > 0:
        all_slots = tl.arange(0, triton.next_power_of_2(SLOTS))
        free = (all_slots < SLOTS) & (all_slots != tl.where(done < end, slot, -1))
        if IS_PREFETCH:
            held = tl.load(owners + all_slots, free, -1)
            free &= (held < 0) | (held // E != layer - 1)
        victims = tl.load(slot_scores + all_slots, free, _UNAVAILABLE) * _MAX_SLOTS + all_slots
        order, taken, fetched_slices, short, short_slot = _admit(
            missing, misses, tokens, scores, victims, rule, max_fetches, promotes, SLICES
        )
        evicted, stays = (
            tl.load(owners + taken, taken >= 0, -1),
            (taken >= 0) & (experts != tl.where(promotes, -1, short)),
        )
        tl.debug_barrier()
        tl.store(slot_of + evicted, -1, evicted >= 0)
        tl.store(slot_of + keys, taken, stays)
        tl.store(owners + taken, tl.where(stays, keys, -1), taken >= 0)
        tl.store(slot_scores + taken, tl.where(stays, scores, _EMPTY), taken >= 0)
        tl.store(transfers + _PAIRS + 2 * order, experts, order >= 0)
        tl.store(transfers + _PAIRS + 2 * order + 1, taken, order >= 0)
        slots = tl.where(order >= 0, taken, slots)
    tl.store(slot_scores + slots, scores, hit)
    whole, part = fetched_slices // SLICES, fetched_slices % SLICES
    _store_fields(transfers + _FETCHED_SLICES, (fetched_slices, misses - whole))
    if counters is not None:
        tl.atomic_add(counters + _COPIED, tl.cast(fetched_slices, tl.int64) * (RECORD_UNITS // SLICES), sem="relaxed")
    if IS_PREFETCH:
        return
    if SLICES > 1:
        _store_fields(transfers + _DEVICE_SHARE, (tl.where(part > 0, short_slot, -1), 0, part))
        _store_fields(transfers + _HOST_SHARE, (tl.where(part > 0, short, -1), part, SLICES))
    if promotes & (short >= 0):
        owner, slot, done, end = layer * E + short, short_slot, RECORD_UNITS // SLICES * part, RECORD_UNITS
    until = tl.minimum(done + idle_units, end)
    _store_fields(transfers + _PROMOTION, (owner, slot, done, until))
    _store_fields(promotion, (owner, slot, until, end))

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
        tl.atomic_add(counters + _ACTIVE, tl.sum((tokens > 0).to(tl.int64)), sem="relaxed")
        tl.atomic_add(counters + _MISSING, misses.to(tl.int64), sem="relaxed")
        tl.atomic_add(counters + _FETCHED, tl.cast(whole + (part > 0), tl.int64), sem="relaxed")
        tl.atomic_add(counters + _COPIED, (until - done).to(tl.int64), sem="relaxed")


def assign(tables: CacheTables, demand: Demand, record_bytes: int) -> Placement:
    placement, arguments = assign_arguments(tables, demand, record_bytes)
    count, warps = demand.ids.numel(), 4 if len(tables.owners) <= 2048 else 8
    block = _SMALL_BLOCK.value if count <= 16 or demand.is_prefetch else 128 if count <= 512 else 2048
    _assign[(1,)](*arguments, block, num_warps=warps)
    return placement
