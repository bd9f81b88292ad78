"""Adds up decode's misses for each window of steps, and its routing over the whole run."""

import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stoker.experts.simulator import belady, distinct_routes, miss_rate
from stoker.experts.stats.routing import routing_figures
from stoker.experts.stats.simulated import SimulatedCaches
from stoker.experts.trace import Trace
from stoker.kernels.placement import ACTIVE, COPIED, COPY_UNIT, COUNTERS, FETCHED, MISSING, WAITED_NS

WINDOW_STEPS = 256
_CURVE_SHARES = (0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)


@dataclass(frozen=True)
class CacheShape:
    layers: int
    experts: int  # in a layer
    top_k: int
    slots: int  # without a cache, this is all experts if they are resident and 0 if the CPU runs them
    policy: str
    is_hybrid: bool
    times_waits: bool
    expert_bytes: int  # the mean size of an expert, with its parts on all ranks


@dataclass(frozen=True)
class RecordedSteps:
    """Consecutive decode steps within one window."""

    trace: Trace
    counters: np.ndarray | None  # [layers, COUNTERS]: the running totals after these steps, or None without a cache
    timed_tokens: int  # the tokens that were committed meanwhile; their steps took `seconds`
    seconds: float


@dataclass
class _Sums:
    counters: np.ndarray
    steps: int = 0
    tokens: int = 0
    timed_tokens: int = 0
    seconds: float = 0.0
    simulated: Counter[int] = field(default_factory=Counter)  # misses, by slots
    simulated_lookups: int = 0  # unlike the counters, they leave out rejected drafts

    def rate(self, misses: int) -> float:
        return _ratio(misses, self.counters[:, ACTIVE].sum())

    def simulated_rate(self, slots: int) -> float:
        return _ratio(self.simulated[slots], self.simulated_lookups)


class DecodeTotals:
    """The figures of the run and of the latest window, which stays until the next has steps. Reads are thread-safe."""

    def __init__(self, cache: CacheShape) -> None:
        self.cache, layers = cache, cache.layers
        all_experts = layers * cache.experts
        self._half, self._same, self._twice, *curve = (
            min(max(slots, cache.top_k), all_experts)
            for slots in (
                cache.slots // 2,
                cache.slots,
                2 * cache.slots,
                *(round(all_experts * s) for s in _CURVE_SHARES),
            )
        )
        sizes = self._half, self._same, self._twice
        self._simulated = SimulatedCaches(layers, cache.experts, [*sizes, *curve], cache.policy)
        self._routes = np.zeros((layers, cache.experts), np.int64)
        self._run, self._window = (_Sums(np.zeros((layers, COUNTERS), np.int64)) for _ in range(2))
        self._earlier: list[Trace] = []  # the window before, which warms Belady's cache
        self._traces: list[Trace] = []
        self._belady_hit_rate: float | None = None
        self._ended = False
        self._lock = threading.Lock()

    def add(self, steps: RecordedSteps) -> bool:
        """Adds steps to the window and the run. Returns whether the window is now full."""
        trace, (layers, experts) = steps.trace, self._routes.shape
        keys = trace.experts + (experts * np.arange(layers))[:, None]
        distinct = distinct_routes(trace)
        simulated = self._simulated.misses(trace, distinct)
        if steps.counters is None:
            counters = np.zeros_like(self._run.counters)
            counters[:, ACTIVE] = distinct.sum((0, 2))
            counters[:, MISSING] = 0 if self.cache.slots else counters[:, ACTIVE]
        else:
            counters = steps.counters - self._run.counters
        with self._lock:
            if self._ended:
                self._window, self._ended = _Sums(np.zeros_like(counters)), False
                self._earlier, self._traces = self._traces, []
            self._routes += np.bincount(keys.ravel(), minlength=layers * experts).reshape(layers, experts)
            self._traces.append(trace)
            self._belady_hit_rate = None
            for sums in self._run, self._window:
                sums.counters += counters
                sums.steps += int(trace.step[-1] - trace.step[0]) + 1
                sums.tokens += len(trace.step)
                sums.timed_tokens += steps.timed_tokens
                sums.seconds += steps.seconds
                sums.simulated.update(simulated)
                sums.simulated_lookups += int(np.count_nonzero(distinct))
        return self._window.steps >= WINDOW_STEPS

    def end_window(self) -> bool:
        """Ends the window. Returns False, and does nothing, if no step has run since the last window ended."""
        if self._ended or not self._window.steps:
            return False
        self._ended = True
        return True

    def misses(self) -> dict[str, Any]:
        with self._lock:
            window, sums = self._window, self._totals(self._window)
            calls, missing, fetched = window.steps * len(window.counters), sums["missing"], sums["fetched"]
            waited = sums["wait_seconds"]
            return {
                "steps": window.steps,
                "tokens": window.tokens,
                "layer_calls": calls,
                "miss_rate": window.rate(missing),
                "active_per_layer": _ratio(sums["active"], calls),
                "missing_per_layer": _ratio(missing, calls),
                "fetched_per_layer": _ratio(fetched, calls),
                "cpu_per_layer": _ratio(missing - fetched, calls),
                "fetch_rate": _ratio(fetched, missing),
                "tok_s": _ratio(window.timed_tokens, window.seconds),
                "link_mb_per_token": _ratio(sums["link_bytes"] / 1e6, window.tokens),
                "wait_ms_per_token": None if waited is None else _ratio(1000 * waited, window.tokens),
                "belady_hit_rate": self._belady(),
                "simulated": {
                    name: {"slots": slots, "miss_rate": window.simulated_rate(slots)}
                    for name, slots in (("half", self._half), ("same", self._same), ("twice", self._twice))
                },
            }

    def layers(self) -> dict[str, Any]:
        with self._lock:
            steps, counters = self._window.steps, self._window.counters.tolist()
        per_layer = [
            {
                "layer": layer,
                "steps": steps if row[ACTIVE] else 0,
                "miss_rate": _ratio(row[MISSING], row[ACTIVE]),
                "active_per_step": _ratio(row[ACTIVE], steps),
                "missing_per_step": _ratio(row[MISSING], steps),
                "fetched_per_step": _ratio(row[FETCHED], steps),
            }
            for layer, row in enumerate(counters)
        ]
        return {"per_layer": per_layer}

    def routing(self) -> dict[str, Any]:
        with self._lock:
            return routing_figures(self._routes, self.cache.slots) | {
                "routes": self._routes.tolist(),
                "totals": self._totals(self._run),
                "expert_bytes": self.cache.expert_bytes,
                "miss_curve": [
                    {"slots": slots, "miss_rate": self._run.simulated_rate(slots)} for slots in self._simulated.sizes
                ],
            }

    def _totals(self, sums: _Sums) -> dict[str, Any]:
        totals = sums.counters.sum(0).tolist()
        return {
            "steps": sums.steps,
            "tokens": sums.tokens,
            "active": totals[ACTIVE],
            "missing": totals[MISSING],
            "fetched": totals[FETCHED],
            "link_bytes": totals[COPIED] * COPY_UNIT,
            "wait_seconds": totals[WAITED_NS] / 1e9 if self.cache.times_waits else None,
        }

    def _belady(self) -> float:
        if self._belady_hit_rate is None and self._traces:
            parts = self._earlier + self._traces
            experts, sequence, step = map(
                np.concatenate, zip(*((t.experts, t.sequence, t.step) for t in parts), strict=True)
            )
            recent = Trace(experts, sequence, step, self.cache.experts)
            self._belady_hit_rate = 1 - miss_rate(recent, belady(recent, self._same), len(step) - self._window.tokens)
        return self._belady_hit_rate or 0.0


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0
