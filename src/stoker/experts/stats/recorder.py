"""Keeps decode's routes on the device, and sends them to the host with the counters. It never waits for either."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stoker.experts.stats.totals import WINDOW_STEPS, RecordedSteps
from stoker.experts.stats.worker import StatisticsWorker
from stoker.experts.trace import Trace
from stoker.hardware.device import Device

_HELD_TOKENS = 8 * WINDOW_STEPS  # larger batches are read more often than once a window


class Recorder:
    def __init__(
        self,
        device: Device,
        shape: tuple[int, int, int],  # MoE layers, most sequences in a step, top-k
        experts: int,
        counters: Tensor | None,  # the decode executor's, which only ever grow
        statistics: StatisticsWorker,
    ) -> None:
        layers, rows, top_k = shape
        self.routes = torch.zeros(shape, dtype=torch.int32, device=device.torch)  # a decode step writes its own here
        self._held = self.routes.new_empty(_HELD_TOKENS + rows, layers, top_k, dtype=torch.int16)
        self._device, self._experts, self._counters = device, experts, counters
        self._sequences: list[int] = []
        self._batches: list[int] = []
        self._steps, self._timed_tokens, self._seconds = 0, 0, 0.0
        self.statistics = statistics

    def add_step(self, sequences: Sequence[int]) -> None:
        """Call once a decode step is queued, with its requests' numbers in the batch's order."""
        first, count = len(self._sequences), len(sequences)
        self._held[first : first + count].copy_(self.routes[:, :count].transpose(0, 1))
        self._sequences += sequences
        self._batches.append(count)
        self._steps += 1
        if self._steps % WINDOW_STEPS == 0 or len(self._sequences) >= _HELD_TOKENS:
            self.send()

    def add_time(self, tokens: int, seconds: float) -> None:
        self._timed_tokens += tokens
        self._seconds += seconds

    def send(self) -> None:
        """Queues the copies to the host behind the steps so far."""
        if not self._batches:
            return
        steps = np.arange(self._steps - len(self._batches), self._steps).repeat(self._batches)
        trace = Trace(_on_host(self._held[: len(steps)]), np.array(self._sequences, np.int32), steps, self._experts)
        counters = None if self._counters is None else _on_host(self._counters)
        self.statistics.add(
            RecordedSteps(trace, counters, self._timed_tokens, self._seconds), self._device.record_event()
        )
        self._sequences, self._batches, self._timed_tokens, self._seconds = [], [], 0, 0.0


def _on_host(tensor: Tensor) -> np.ndarray:
    """Valid once the device has come this far."""
    return tensor.to("cpu", non_blocking=True, copy=True).numpy()
