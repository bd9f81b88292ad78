"""Checks that an idle engine has everything back. It reads the engine's own books."""

import gc
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from stoker import LLM
from stoker.engine.request import Request
from stoker.kernels.placement import UNAVAILABLE
from stoker.state.lending import LendingPages


def stock(llm: LLM) -> dict[str, Counter[int]]:
    """By kind, each thing that is free, cached or lent. An idle engine has the same ones as when it was new."""
    engine: Any = llm._loop._engine
    scheduler, windows = engine.scheduler, engine.model_runner.pool.windows
    found: dict[str, Iterable[int]] = {"pages": _unheld(scheduler.pages), "rows": _unheld(scheduler.rows)}
    if windows:
        found["window pages"] = _window_pages(windows)
    if engine.backend.cache:
        found["expert slots"] = _expert_slots(engine.backend.cache, engine.plan.spare_slots)
    if scheduler.offloading:
        connector = scheduler.offloading.connector
        stages = [*connector._down._staging._free.queue, *connector._up._staging._free.queue]
        found["staging buffers"] = [stage.memory.data_ptr() for stage in stages]
        found["save credits"] = range(connector.save_limit._left._value)
        found["backlog credits"] = range(connector.tiers._backlog._left._value)
    return {kind: Counter(things) for kind, things in found.items()}


def discrepancies(llm: LLM, new: dict[str, Counter[int]]) -> list[str]:
    """`new` is the stock before the first request."""
    now = stock(llm)
    return [
        f"{kind}: {(new[kind] - now[kind]).total()} lost, {(now[kind] - new[kind]).total()} too many"
        for kind in new
        if now[kind] != new[kind]
    ]


def live_requests() -> int:
    gc.collect()
    return sum(type(each) is Request for each in gc.get_objects())


def _unheld(allocator: Any) -> Iterator[int]:
    keyed = {page for key, page in allocator._page_of.items() if allocator._key_of.get(page) == key}
    yield from (page for page in allocator._blank if page not in allocator._holders and page not in keyed)
    yield from (page for page in allocator._idle if page not in allocator._holders and page in keyed)
    if isinstance(allocator, LendingPages):
        yield from (page for page, block in allocator._block_of.items() if block in allocator._lent)


def _window_pages(windows: Any) -> Iterator[int]:
    """A row keeps its window until it is used again, so those count if their holders are rightly counted."""
    holders = Counter(page for pages in windows._held.values() for page in pages.values())
    yield from (page for page in windows._free if not windows._holders[page])
    yield from (page for page, count in holders.items() if windows._holders[page] == count)


def _expert_slots(cache: Any, spare_slots: int) -> Iterator[int]:
    """Those that can be taken, and are empty or hold the bytes of the one expert that is said to be there.

    Up to `spare_slots` may be without memory instead, while the KV pool has it.
    """
    tables, claims = cache.tables, dict[int, list[int]]()
    for owner, slot in enumerate(tables.slot_of.flatten().tolist()):
        claims.setdefault(slot, []).append(owner)
    _, promoting, first, end = tables.promotion.tolist()
    closed = [slot for slot, offset in enumerate(cache._offsets) if offset == -1][:spare_slots]
    for slot, owner in enumerate(tables.owners.tolist()):
        is_sound = bool(tables.slot_scores[slot] < UNAVAILABLE) != (slot in closed)
        is_sound &= claims.get(slot, [-1]) == [owner]
        if is_sound and owner >= 0 and not (slot == promoting and first < end):
            record = cache.bank.record(*divmod(owner, cache.bank.experts))
            is_sound = torch.equal(cache._slot(slot)[: len(record)].cpu(), record)
        if is_sound:
            yield slot
