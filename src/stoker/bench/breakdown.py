"""Where a decode step's time goes, and how close each part comes to its ceiling. docs/cli.md defines the parts."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.experts.calibration.costs import Calibration
from stoker.kernels.ops import PAGE_TOKENS
from stoker.kernels.placement import ACTIVE, COPIED, COPY_UNIT, MISSING
from stoker.planning.sizes import ModelSizes

Part = dict[str, Any]


@dataclass(frozen=True)
class StepMeans:
    """The means per step, over the timed steps of one decode run."""

    batch: int
    context_tokens: float
    seconds: float
    counters: np.ndarray | None  # [layers, COUNTERS], if there is an expert cache
    waited_seconds: float | None  # the wait for missed experts, if the run timed it
    cpu_seconds: float | None  # how long the CPU's expert threads were busy, if there are any
    cpu_bytes: float

    @property
    def tok_s(self) -> float:
        return self.batch / self.seconds

    @property
    def miss_rate(self) -> float | None:
        if self.counters is None or not (active := self.counters[:, ACTIVE].sum()):
            return None
        return float(self.counters[:, MISSING].sum() / active)


def breakdown(seconds: float, step: StepMeans, sizes: ModelSizes, ceilings: Calibration) -> dict[str, Part]:
    """Splits one rank's step of `seconds` into parts. `step.seconds` may be longer, since timing the waits slows it."""
    sizes = sizes.without_mtp()
    dram, link = ceilings.dram_bytes_per_s, ceilings.link_bytes_per_s
    device = ceilings.gpu_bytes_per_s or dram
    non_expert_bytes = sizes.dense_bytes + step.batch * _state_bytes(sizes, step.context_tokens)
    if step.counters is None and step.cpu_seconds is None:
        return {"device": _part(seconds, non_expert_bytes + _routed_bytes(sizes, step.batch), device)}

    if step.counters is None:  # the CPU runs every expert, while the device waits
        parts = {"device": _part(seconds - (step.cpu_seconds or 0), non_expert_bytes, device)}
    else:
        active, missing = np.array(sizes.record_bytes) @ step.counters[:, [ACTIVE, MISSING]] / sizes.expert_groups
        cpu = min(dram, ceilings.cpu_bytes_per_s) if dram else 0
        parts = {
            "device": _part(seconds - (step.waited_seconds or 0), non_expert_bytes + active - missing, device),
            "misses": _part(step.waited_seconds, missing, link + cpu),
            "link": _part(seconds, step.counters[:, COPIED].sum() * COPY_UNIT / sizes.ranks, link or dram),
        }
    if step.cpu_seconds is not None:
        parts["cpu"] = _part(step.cpu_seconds, step.cpu_bytes, dram)
    return parts


def _state_bytes(sizes: ModelSizes, context_tokens: float) -> float:
    """Returns the bytes that one sequence moves in a step: it reads its KV, and reads and writes recurrent state."""
    state = sizes.state
    pages = context_tokens * state.page_bytes + min(context_tokens, state.window) * state.window_page_bytes
    return pages / PAGE_TOKENS + 2 * state.recurrent_bytes


def _routed_bytes(sizes: ModelSizes, batch: int) -> float:
    """Estimates the expert bytes that a step reads, since only a cache has counters.

    The estimate is exact for one token. For several, it assumes that they choose their experts at random.
    """
    return sizes.expert_bytes * (1 - (1 - sizes.routed_share) ** batch)


def _part(seconds: float | None, nbytes: float, ceiling: float) -> Part:
    rate = float(nbytes / seconds) if seconds and seconds > 0 else None
    return {
        "ms": None if seconds is None else round(1000 * max(0.0, seconds), 3),
        "bytes": round(nbytes),
        "gb_s": None if rate is None else round(rate / 1e9, 2),
        "ceiling_gb_s": round(ceiling / 1e9, 2),
        "of_ceiling": None if rate is None else round(rate / ceiling, 3),
    }
