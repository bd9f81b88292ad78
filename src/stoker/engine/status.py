"""What `LLM.status` reports. It reads host data without a lock, so the engine never waits for it."""

from itertools import accumulate
from typing import Any

from stoker.engine.plan import Plan
from stoker.engine.scheduler import QUEUE_BOUNDS_S, Scheduler
from stoker.kernels.ops import PAGE_TOKENS


def read_status(plan: Plan, scheduler: Scheduler, stopped: bool) -> dict[str, Any]:
    """A stopped engine has failed its requests, but leaves them in the scheduler."""
    pages = scheduler.pages
    return {
        "running": 0 if stopped else len(scheduler.running),
        "waiting": 0 if stopped else len(scheduler.waiting),
        "preemptions": scheduler.preemptions,
        "queue_seconds": scheduler.queue_seconds,
        "admitted_within": dict(zip(QUEUE_BOUNDS_S, accumulate(scheduler.admissions), strict=True)),
        "kv_tokens": pages.total * PAGE_TOKENS,
        "kv_tokens_used": 0 if stopped else (pages.total - pages.available) * PAGE_TOKENS,
        "backend": plan.backend,
        "memory": {
            budget.name.lower(): {"limit_bytes": budget.limit_bytes, "parts": dict(budget.parts)}
            for budget in plan.budgets
        },
    }
