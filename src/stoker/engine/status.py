"""What `LLM.status` reports. It reads host data without a lock, so the engine never waits for it."""

import math
from dataclasses import asdict
from itertools import accumulate
from typing import Any

from stoker.engine.cache_resizer import Occupancy
from stoker.engine.scheduling.scheduler import QUEUE_BOUNDS_S, Scheduler
from stoker.engine.speculation.controller import DraftCounts
from stoker.kernels.ops import PAGE_TOKENS
from stoker.planning.plan import Plan


def read_status(plan: Plan, scheduler: Scheduler, occupancy: Occupancy, stopped: bool) -> dict[str, Any]:
    """A stopped engine has failed its requests, but leaves them in the scheduler."""
    pages, offloading = scheduler.pages, scheduler.offloading
    return {
        "running": 0 if stopped else len(scheduler.running),
        "waiting": 0 if stopped else len(scheduler.waiting),
        "preemptions": scheduler.preemptions,
        "queue_seconds": scheduler.queue_seconds,
        "admitted_within": dict(zip(QUEUE_BOUNDS_S, accumulate(scheduler.admissions), strict=True)),
        "kv_tokens": pages.total * PAGE_TOKENS,
        "kv_tokens_used": 0 if stopped else (pages.total - pages.available) * PAGE_TOKENS,
        "kv_tiers": _tiers(scheduler),
        "kv_faults": offloading.connector.tiers.faults.count if offloading else 0,
        "kv_saves_skipped": offloading.connector.save_limit.refusals if offloading else 0,
        "drafts": asdict(scheduler.controller.counts if scheduler.controller else DraftCounts()),
        "backend": plan.backend,
        "is_dense": plan.is_dense,
        "expert_slots": occupancy.slots,
        "memory": {
            budget.name.lower(): {"limit_bytes": budget.limit_bytes, "parts": dict(budget.parts)}
            for budget in (occupancy.budget, *plan.budgets[1:])
        },
    }


def _tiers(scheduler: Scheduler) -> dict[str, dict[str, int | None]]:
    """Returns each tier's figures, the fastest tier first. A figure that a store does not report is None."""
    figures: dict[str, dict[str, int | None]] = {"device": {"hit_tokens": scheduler.hit_tokens}}
    if offloading := scheduler.offloading:
        tiers = offloading.connector.tiers
        for store in tiers.stores:
            figures[store.tier] = {
                "hit_tokens": offloading.hit_tokens[store.tier],
                "read_bytes": tiers.read_bytes[store.tier],
                "written_bytes": tiers.written_bytes[store.tier],
                "used_bytes": store.used_bytes,
                "capacity_bytes": int(store.capacity_bytes) if math.isfinite(store.capacity_bytes) else None,
            }
    return figures
