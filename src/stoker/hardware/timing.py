"""Times short work on any device, starting from cold caches."""

import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from stoker.hardware.device import Device
from stoker.hardware.memory import device_bytes

_GPU_SWEEP_BYTES = 512 << 20  # twice the largest last-level cache, which not every driver reports
_CPU_SWEEP_BYTES = range(32 << 20, 512 << 20)
_SWEEPS_WITHOUT_GRAPHS = 3

Work = Callable[[], None]


def sweep_bytes(device: Device) -> int:
    """Reading this much leaves nothing else in the device's caches."""
    if device.is_gpu:
        return _GPU_SWEEP_BYTES
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    largest = max((int(size.read_text().strip().removesuffix("K")) << 10 for size in sizes), default=0)
    return min(max(2 * largest, _CPU_SWEEP_BYTES.start), _CPU_SWEEP_BYTES.stop)


class Stopwatch:
    """Times work after a *sweep*: a read of enough memory to flush the caches."""

    def __init__(self, device: Device, read: Callable[[Tensor], object] | None = None) -> None:
        """`read` should sweep on the threads that will do the work, since each core has caches of its own."""
        self._device = device
        self._swept = device_bytes(sweep_bytes(device), device).fill_(1)
        self._read = read or (lambda memory: memory.view(torch.float32).sum())  # writing would leave dirty cache lines
        self._replays = device.is_gpu and device.has_graphs

    def ready(self, work: Work) -> Work:
        """Captures `work` in a graph if the device has graphs. `work` must already have run once."""
        return self._device.capture(work, alone=True) if self._replays else work

    def start(self, work: Work) -> Callable[[], float]:
        """Queues one cold run. The function that it returns waits for that, and gives its seconds.

        The sweep also keeps a GPU busy while the host launches the work, so that the launches are not timed.
        """
        for _ in range(_SWEEPS_WITHOUT_GRAPHS if self._device.is_gpu and not self._replays else 1):
            self._read(self._swept)
        return start_timing(self._device, work)


def start_timing(device: Device, work: Callable[[], object]) -> Callable[[], float]:
    """Queues `work` on the device. Returns a function that waits for it, and gives the seconds that it took."""
    start, began = device.record_event(timed=True), time.perf_counter()
    work()
    end, ended = device.record_event(timed=True), time.perf_counter()

    def seconds() -> float:
        if start is None or end is None:
            return ended - began
        end.synchronize()
        return start.elapsed_time(end) / 1000

    return seconds
