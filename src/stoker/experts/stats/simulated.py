"""Caches of other sizes that follow decode's routing."""

import threading
from collections import Counter, deque
from collections.abc import Iterable

import numpy as np

from stoker.experts.simulator import Simulator, distinct_routes
from stoker.experts.trace import Trace

_HELD_STRETCHES = 16


class SimulatedCaches:
    def __init__(self, layers: int, experts: int, sizes: Iterable[int], policy: str) -> None:
        self.sizes = sorted(set(sizes))
        self._simulators = {slots: Simulator(layers, experts, slots, policy) for slots in self.sizes}

    def misses(self, trace: Trace, distinct: np.ndarray) -> dict[int, int]:
        """By slots. `distinct` is the trace's `distinct_routes`."""
        return {slots: int(np.count_nonzero(each.run(trace) & distinct)) for slots, each in self._simulators.items()}


class MissCurve:
    """It is worked out only when asked for, since that takes a core from the experts. Any thread may ask."""

    def __init__(self, shadows: SimulatedCaches) -> None:
        self._shadows, self._active, self._missing = shadows, 0, Counter(dict.fromkeys(shadows.sizes, 0))
        self._unseen: deque[Trace] = deque(maxlen=_HELD_STRETCHES)
        self._lock = threading.Lock()

    def add(self, trace: Trace) -> None:
        self._unseen.append(trace)

    def points(self) -> list[dict[str, float]]:
        with self._lock:
            for _ in range(len(self._unseen)):
                distinct = distinct_routes(trace := self._unseen.popleft())
                self._active += int(np.count_nonzero(distinct))
                self._missing.update(self._shadows.misses(trace, distinct))
            return [{"slots": slots, "miss_rate": n / max(1, self._active)} for slots, n in self._missing.items()]
