"""The expert cache's policy. `kernels/placement.py` gives the rules, and `csrc/cache.cpp` is the CPU's version."""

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
    """Counts the routes to each expert. A token's routes weigh from FIRST_WEIGHT down to 1, in small blocks only."""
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
    """Chooses the misses to fetch and their victims, by rules 2 to 4.

    Returns each expert's index among the fetches and its victim slot (or -1), the number of slices fetched, and the
    expert that was not wholly fetched and its slot (or -1).
    """
    link_cost = tl.load(rule + 1).to(tl.int64)
    cpu_cost, cpu_token_cost, cpu_start_cost = tl.load(rule + 2), tl.load(rule + 3), tl.load(rule + 4)
    experts = tl.arange(0, tokens.shape[0])
    ranks = tl.minimum(tokens, _MAX_RANKED_TOKENS).to(tl.int64) * _UNAVAILABLE + scores
    ranks = tl.where(missing, ranks * _MAX_EXPERTS + (_MAX_EXPERTS - 1 - experts), -1)
    costs = tl.where(missing, tl.maximum(cpu_token_cost.to(tl.int64) * tokens, cpu_cost), 0)
    cpu_time = cpu_start_cost + tl.sum(costs)
    order, taken = tl.full(tokens.shape, -1, tl.int32), tl.full(tokens.shape, -1, tl.int32)
    fetches, fetched_slices, partial_expert, partial_slot, going = 0, 0, -1, -1, (max_fetches > 0) | promotes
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
        for slices in tl.static_range(1, SLICES + 1):  # replaces a 64-bit division, which is slow on a GPU
            moved += ((slices * (link_cost + cost) < lead) & (fetches < max_fetches)).to(tl.int32)
        going = (victim < _NO_VICTIM) & ((moved > 0) | promotes)
        if going:
            order, taken = tl.where(chosen, tl.where(moved > 0, fetches, -1), order), tl.where(chosen, slot, taken)
            ranks, victims = tl.where(chosen, -1, ranks), tl.where(victims == victim, _NO_VICTIM, victims)
            fetches, fetched_slices, cpu_time = fetches + 1, fetched_slices + moved, cpu_time - cost
            going = (moved == SLICES) & (fetches < misses)
            if moved < SLICES:
                partial_expert, partial_slot = (~best & (_MAX_EXPERTS - 1)).to(tl.int32), slot
    return order, taken, fetched_slices, partial_expert, partial_slot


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
    """Runs as a single program. Its barriers order the threads' reads and writes of the tables."""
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

    order, fetched_slices, partial_expert, partial_slot = tl.full((BLOCK_E,), -1, tl.int32), 0, -1, -1
    if misses > 0:
        all_slots = tl.arange(0, triton.next_power_of_2(SLOTS))
        free = (all_slots < SLOTS) & (all_slots != tl.where(done < end, slot, -1))
        if IS_PREFETCH:
            held = tl.load(owners + all_slots, free, -1)
            free &= (held < 0) | (held // E != layer - 1)
        victims = tl.load(slot_scores + all_slots, free, _UNAVAILABLE) * _MAX_SLOTS + all_slots
        order, taken, fetched_slices, partial_expert, partial_slot = _admit(
            missing, misses, tokens, scores, victims, rule, max_fetches, promotes, SLICES
        )
        evicted, stays = (
            tl.load(owners + taken, taken >= 0, -1),
            (taken >= 0) & (experts != tl.where(promotes, -1, partial_expert)),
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
        _store_fields(transfers + _DEVICE_SHARE, (tl.where(part > 0, partial_slot, -1), 0, part))
        _store_fields(transfers + _HOST_SHARE, (tl.where(part > 0, partial_expert, -1), part, SLICES))
    if promotes & (partial_expert >= 0):
        owner, slot, done, end = layer * E + partial_expert, partial_slot, RECORD_UNITS // SLICES * part, RECORD_UNITS
    until = tl.minimum(done + idle_units, end)
    _store_fields(transfers + _PROMOTION, (owner, slot, done, until))
    _store_fields(promotion, (owner, slot, until, end))

    # Pack each expert's slot above three flags: it is a hit, it is fetched, and it runs on the host.
    on_link, on_host = order >= 0, missing & ((order < 0) | (order == whole))
    outcomes = 8 * slots + tl.where(hit, 1, 0) + tl.where(on_link, 2, 0) + tl.where(on_host, 4, 0)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        block = tl.load(ids + at, at < count, -1)
        wanted = (block >= first_expert) & (block < end_expert)
        outcome = tl.where(wanted, tl.gather(outcomes, tl.maximum(block, 0), 0), 0)
        tl.debug_barrier()
        tl.store(routes + at, tl.where((outcome & 3) != 0, outcome >> 3, -1), at < count)
        tl.store(hits + at, tl.where((outcome & 1) != 0, outcome >> 3, -1), at < count)
        tl.store(fetched + at, tl.where((outcome & 2) != 0, outcome >> 3, -1), at < count)
        tl.store(host + at, tl.where((outcome & 4) != 0, block, -1), at < count)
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
