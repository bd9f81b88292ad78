"""The limits on transfers: how many saves are in flight, and the pinned memory that their bytes pass through."""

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
STAGE_BYTES = 8 << 20
STAGE_EXTENTS = 512
LOAD_THREADS = 8  # one for each thread that loads; saves have one thread and a stage of their own
STAGING_BYTES = (LOAD_THREADS + 1) * STAGE_BYTES


class InFlightLimit:
    def __init__(self, count: int) -> None:
        self._left = threading.BoundedSemaphore(count)
        self.give_back = self._left.release
        self.refusals = 0

    def take(self) -> bool:
        """It never waits."""
        granted = self._left.acquire(blocking=False)
        self.refusals += not granted
        return granted


@dataclass(frozen=True)
class Stage:
    memory: Tensor
    extents: Tensor  # [STAGE_EXTENTS, 3], as `Kernels.gather` takes them

    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return self.memory.numpy(), self.extents.numpy()


class StagingPool:
    def __init__(self, device: Device, count: int, stage_bytes: int = STAGE_BYTES) -> None:
        self._free: queue.LifoQueue[Stage] = queue.LifoQueue()
        memory = host_bytes(count * stage_bytes, device).view(count, -1)
        extents = host_bytes(count * STAGE_EXTENTS * 3 * 8, device).view(torch.int64).view(count, -1, 3)
        for stage in map(Stage, memory, extents):
            self._free.put(stage)

    @contextmanager
    def stage(self) -> Iterator[Stage]:
        """Waits until one is free."""
        stage = self._free.get()
        try:
            yield stage
        finally:
            self._free.put(stage)
