"""What bounds the transfers: how many may run at once, and the pinned buffers that their bytes pass through."""

import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from stoker.hardware.device import Device
from stoker.hardware.memory import host_bytes

MAX_SAVES = 16
BUFFER_BYTES = 8 << 20
BUFFER_EXTENTS = 512  # the most extents that one gather or scatter moves
LOAD_THREADS = 8  # at most; each has a staging buffer, and so has the one thread that saves
STAGING_BYTES = (LOAD_THREADS + 1) * BUFFER_BYTES


class InFlightLimit:
    """A semaphore that refuses instead of waiting, and counts its refusals."""

    def __init__(self, count: int) -> None:
        self._left = threading.BoundedSemaphore(count)
        self.give_back = self._left.release
        self.refusals = 0

    def take(self) -> bool:
        granted = self._left.acquire(blocking=False)
        self.refusals += not granted
        return granted


@dataclass(frozen=True)
class StagingBuffer:
    memory: Tensor
    extents: Tensor  # [BUFFER_EXTENTS, 3], as `Kernels.gather` takes them

    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return self.memory.numpy(), self.extents.numpy()


class StagingPool:
    def __init__(self, device: Device, count: int, buffer_bytes: int = BUFFER_BYTES) -> None:
        self._free: queue.LifoQueue[StagingBuffer] = queue.LifoQueue()
        memory = host_bytes(count * buffer_bytes, device).view(count, -1)
        extents = host_bytes(count * BUFFER_EXTENTS * 3 * 8, device).view(torch.int64).view(count, -1, 3)
        for buffer in map(StagingBuffer, memory, extents):
            self._free.put(buffer)

    @contextmanager
    def buffer(self) -> Iterator[StagingBuffer]:
        """Lends a buffer, waiting until one is free."""
        buffer = self._free.get()
        try:
            yield buffer
        finally:
            self._free.put(buffer)
