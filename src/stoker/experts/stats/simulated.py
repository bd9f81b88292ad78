"""Simulated caches of other sizes, which are fed decode's routes to show what those sizes would miss."""

import threading
from collections import Counter, deque
from collections.abc import Iterable

import numpy as np

from stoker.experts.simulator import Simulator, distinct_routes
from stoker.experts.trace import Trace

_MAX_UNSEEN_TRACES = 16  # older ones are dropped if nobody asks for the curve


class SimulatedCaches:
    def __init__(self, layers: int, experts: int, sizes: Iterable[int], policy: str) -> None:
        self.sizes = sorted(set(sizes))
        self._simulators = {slots: Simulator(layers, experts, slots, policy) for slots in self.sizes}

    def misses(self, trace: Trace, distinct: np.ndarray) -> dict[int, int]:
        """Runs the trace, and returns the misses by cache size. `distinct` is the trace's `distinct_routes`."""
        return {slots: int(np.count_nonzero(each.run(trace) & distinct)) for slots, each in self._simulators.items()}


class MissCurve:
    """Miss rate against cache size. It is simulated only on request, as that takes a core. It is thread-safe."""

    def __init__(self, caches: SimulatedCaches) -> None:
        self._caches, self._active, self._missing = caches, 0, Counter(dict.fromkeys(caches.sizes, 0))
        self._unseen: deque[Trace] = deque(maxlen=_MAX_UNSEEN_TRACES)
        self._lock = threading.Lock()

    def add(self, trace: Trace) -> None:
        self._unseen.append(trace)

    def points(self) -> list[dict[str, float]]:
        with self._lock:
            for _ in range(len(self._unseen)):
                distinct = distinct_routes(trace := self._unseen.popleft())
                self._active += int(np.count_nonzero(distinct))
                self._missing.update(self._caches.misses(trace, distinct))
            return [{"slots": slots, "miss_rate": n / max(1, self._active)} for slots, n in self._missing.items()]
