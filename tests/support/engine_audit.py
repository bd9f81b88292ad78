"""Checks that an idle engine has leaked nothing, by reading its private state. The soak benchmark uses it too."""

import gc
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

from stoker import LLM
from stoker.engine.request import Request
from stoker.kernels.placement import UNAVAILABLE
from stoker.planning import layout
from stoker.state.lending import LendingPages


def inventory(llm: LLM) -> dict[str, Counter[int]]:
    """Counts, by kind, each resource that is free, cached or lent. An idle engine has the same as a new one."""
    engine: Any = llm._loop._engine
    scheduler, windows = engine.scheduler, engine.model_runner.pool.windows
    found: dict[str, Iterable[int]] = {"pages": _free_pages(scheduler.pages), "rows": _free_pages(scheduler.rows)}
    if windows:
        found["window pages"] = _window_pages(windows)
    if engine.backend.cache:
        found["expert slots"] = _expert_slots(engine.backend.cache, engine.plan.spare_slots)
    if scheduler.offloading:
        connector = scheduler.offloading.connector
        stages = [*connector._save_mover._staging._free.queue, *connector._load_mover._staging._free.queue]
        found["staging buffers"] = [stage.memory.data_ptr() for stage in stages]
        found["save credits"] = range(connector.save_limit._left._value)
        found["backlog credits"] = range(connector.tiers._backlog._left._value)
    return {kind: Counter(things) for kind, things in found.items()}


def discrepancies(llm: LLM, new: dict[str, Counter[int]]) -> list[str]:
    """Describes how the engine differs from `new`, its inventory before the first request."""
    now = inventory(llm)
    return [
        f"{kind}: {(new[kind] - now[kind]).total()} lost, {(now[kind] - new[kind]).total()} too many"
        for kind in new
        if now[kind] != new[kind]
    ]


def is_busy(llm: LLM) -> bool:
    assert llm._loop._engine, llm.error
    return llm._loop._engine.busy


def finish_saves(llm: LLM) -> None:
    engine: Any = llm._loop._engine
    engine.scheduler.offloading.connector.tiers.flush()


def borrowing_slots() -> AbstractContextManager[object]:
    """Lets an expert cache of a given size borrow from the KV pool, which only a cache of a planned size does.

    Left to the planner, a tiny model would get a slot for every expert, and have no need to borrow.
    """
    usual = layout._spare_slots
    return patch.object(layout, "_spare_slots", lambda given, *rest: usual(replace(given, moe_cache_size=None), *rest))


def live_requests() -> int:
    gc.collect()
    return sum(type(object_) is Request for object_ in gc.get_objects())


def _free_pages(allocator: Any) -> Iterator[int]:
    keyed = {page for key, page in allocator._page_of.items() if allocator._key_of.get(page) == key}
    yield from (page for page in allocator._free if page not in allocator._holders and page not in keyed)
    yield from (page for page in allocator._idle if page not in allocator._holders and page in keyed)
    if isinstance(allocator, LendingPages):
        yield from (page for page, block in allocator._block_of.items() if block in allocator._lent)


def _window_pages(windows: Any) -> Iterator[int]:
    """Yields the free window pages, and the held ones whose reference count is right.

    A state row keeps its window pages until the row is used again.
    """
    holders = Counter(page for pages in windows._held.values() for page in pages.values())
    yield from (page for page in windows._free if not windows._holders[page])
    yield from (page for page, count in holders.items() if windows._holders[page] == count)


def _expert_slots(cache: Any, spare_slots: int) -> Iterator[int]:
    """Yields the slots that can be evicted, and are empty or hold the bytes of the one expert that the tables name.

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
            is_sound = torch.equal(cache.slot(slot)[: len(record)].cpu(), record)
        if is_sound:
            yield slot
