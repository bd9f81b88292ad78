"""Simulated caches of other sizes, which are fed decode's routes to show what those sizes would miss."""

from collections.abc import Iterable

import numpy as np

from stoker.experts.simulator import Simulator
from stoker.experts.trace import Trace


class SimulatedCaches:
    def __init__(self, layers: int, experts: int, sizes: Iterable[int], policy: str) -> None:
        self.sizes = sorted(set(sizes))
        self._simulators = {slots: Simulator(layers, experts, slots, policy) for slots in self.sizes}

    def misses(self, trace: Trace, distinct: np.ndarray) -> dict[int, int]:
        """Runs the trace, and returns the misses by cache size. `distinct` is the trace's `distinct_routes`."""
        return {slots: int(np.count_nonzero(each.run(trace) & distinct)) for slots, each in self._simulators.items()}
