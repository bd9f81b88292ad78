"""Collects decode's routes on the device, and sends them to the host with the counters, without ever blocking."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stoker.experts.stats.totals import WINDOW_STEPS, RecordedSteps
from stoker.experts.stats.worker import StatisticsWorker
from stoker.experts.trace import Trace
from stoker.hardware.device import Device

_BUFFER_TOKENS = 8 * WINDOW_STEPS  # with larger batches the buffer fills, and is sent, before a window ends


class Recorder:
    def __init__(
        self,
        device: Device,
        shape: tuple[int, int, int],  # MoE layers, most rows in a decode step, top-k
        experts: int,
        counters: Tensor | None,  # the decode executor's, which only ever grow
        statistics: StatisticsWorker,
    ) -> None:
        layers, rows, top_k = shape
        self.routes = torch.zeros(shape, dtype=torch.int32, device=device.torch)  # each decode step overwrites it
        self._buffer = self.routes.new_empty(_BUFFER_TOKENS + rows, layers, top_k, dtype=torch.int16)
        self._device, self._experts, self._counters = device, experts, counters
        self._sequences: list[int] = []
        self._batch_sizes: list[int] = []
        self._steps, self._timed_tokens, self._seconds = 0, 0, 0.0
        self.statistics = statistics

    def add_step(self, sequences: Sequence[int], is_rejected: Tensor | None = None) -> None:
        """Buffers the routes of the decode step that was just queued. `sequences` numbers the request of each row.

        Rejected drafts are marked with -1, and the statistics thread leaves them out.
        """
        first, count = len(self._sequences), len(sequences)
        self._buffer[first : first + count].copy_(self.routes[:, :count].transpose(0, 1))
        if is_rejected is not None:
            self._buffer[first : first + count].masked_fill_(is_rejected[:count, None, None], -1)
        self._sequences += sequences
        self._batch_sizes.append(count)
        self._steps += 1
        if self._steps % WINDOW_STEPS == 0 or len(self._sequences) >= _BUFFER_TOKENS:
            self.send()

    def add_time(self, tokens: int, seconds: float) -> None:
        self._timed_tokens += tokens
        self._seconds += seconds

    def send(self) -> None:
        """Queues a copy of the buffer and the counters to the host, and hands it to the statistics thread."""
        if not self._batch_sizes:
            return
        steps = np.arange(self._steps - len(self._batch_sizes), self._steps).repeat(self._batch_sizes)
        trace = Trace(_on_host(self._buffer[: len(steps)]), np.array(self._sequences, np.int32), steps, self._experts)
        counters = None if self._counters is None else _on_host(self._counters)
        self.statistics.add(
            RecordedSteps(trace, counters, self._timed_tokens, self._seconds), self._device.record_event()
        )
        self._sequences, self._batch_sizes, self._timed_tokens, self._seconds = [], [], 0, 0.0


def _on_host(tensor: Tensor) -> np.ndarray:
    """Starts a copy to the host. The array is valid only once the device has reached this point in its stream."""
    return tensor.to("cpu", non_blocking=True, copy=True).numpy()
