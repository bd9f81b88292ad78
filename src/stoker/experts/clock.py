"""Measures on the device how long each layer waits for its cache misses."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from stoker.kernels.interface import Kernels
from stoker.kernels.placement import Placement


@dataclass(frozen=True)
class MissClock:
    """Adds the time from `start` to `stop` to a layer's WAITED_NS counter, if the layer had a miss.

    Each call launches a kernel that subtracts or adds the device's clock, so the two may be on different streams.
    """

    kernels: Kernels | None = None
    counters: Tensor | None = None  # [layers, COUNTERS]
    weight: int = 0  # multiplies the time, so that one clocked step can stand for several

    def start(self, layer: int, placement: Placement) -> None:
        if self.kernels and self.counters is not None:
            self.kernels.add_clock(self.counters[layer], placement, -self.weight)

    def stop(self, layer: int, placement: Placement) -> None:
        if self.kernels and self.counters is not None:
            self.kernels.add_clock(self.counters[layer], placement, self.weight)

    @contextmanager
    def timing(self, layer: int, placement: Placement) -> Iterator[None]:
        self.start(layer, placement)
        yield
        self.stop(layer, placement)


NO_CLOCK = MissClock()  # launches nothing
