"""The pinned memory in which the RAM tier keeps payloads, so that the GPU can read them where they lie.

Memory is pinned in large *slabs* that are kept until the tier closes. On an H200, pinning 64 MiB takes 28 ms and delays
no other thread, while unpinning even one entry holds up the engine's launches for up to 5 ms.
"""

import threading
from collections import deque
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from stoker.formats.base import round_up
from stoker.hardware.device import Device
from stoker.hardware.memory import partly_pinned_bytes

SLAB_BYTES = 64 << 20
_ROUNDING_PERCENT = 1  # by which the slabs may exceed the capacity, since a payload's last block may be partly empty


class Slab:
    def __init__(self, memory: Tensor) -> None:
        self.memory, self.array = memory, memory.numpy()


Run = tuple[Slab, int, int]  # neighbouring blocks: their slab, their offset in it, and their length in bytes


@dataclass(eq=False, slots=True)
class PinnedPayload:
    """Bytes that lie end to end in `runs`. The last run may be longer than they need.

    The blocks are reused only once this object is gone. So a reader keeps a reference to it for as long as it reads,
    and eviction needs to know nothing of readers.
    """

    runs: list[Run]
    nbytes: int
    _released: deque[Run]

    def __del__(self) -> None:
        self._released.extend(self.runs)  # this takes no lock, since the garbage collector may call it anywhere

    def parts(self, start: int = 0) -> list[Run]:
        """Where the payload's bytes lie, from byte `start` to its end."""
        parts, position = [], 0
        for slab, offset, nbytes in self.runs:
            first, end = max(start, position), min(position + nbytes, self.nbytes)
            if first < end:
                parts.append((slab, offset + first - position, end - first))
            position += nbytes
        return parts

    def arrays(self) -> list[np.ndarray]:
        return [slab.array[offset : offset + nbytes] for slab, offset, nbytes in self.parts()]


class SlabAllocator:
    """Hands out whole blocks, and pins another slab when the free ones do not suffice. It is thread-safe.

    A payload may lie in any number of runs, so all free blocks can be used, however they are scattered.
    """

    def __init__(self, device: Device, capacity_bytes: int, block_bytes: int, slab_bytes: int = SLAB_BYTES) -> None:
        """`block_bytes` must be a multiple of 16, as `Kernels.scatter` needs its offsets to be."""
        self._device = device
        self._block_bytes = block_bytes
        self._slab_bytes = max(1, slab_bytes // block_bytes) * block_bytes
        self._limit_bytes = round_up(capacity_bytes * (100 + _ROUNDING_PERCENT) // 100, block_bytes)
        self._lock = threading.Lock()
        self.clear()

    def clear(self) -> None:
        """Lets go of all slabs. Each is unpinned and freed once no payload lies in it."""
        with self._lock:
            self.pinned_bytes = self._free_bytes = 0
            # The free runs, by their start and by their end, so that a released run finds its neighbours at once.
            self._end_of: dict[tuple[Slab, int], int] = {}
            self._start_of: dict[tuple[Slab, int], int] = {}
            self._released: deque[Run] = deque()

    def copy_of(self, source: np.ndarray) -> PinnedPayload | None:
        """Copies the bytes to pinned memory. Returns None if that has no room, and no more can be pinned."""
        if payload := self._allocate(len(source)):
            for array in payload.arrays():
                np.copyto(array, source[: len(array)])
                source = source[len(array) :]
        return payload

    def _allocate(self, nbytes: int) -> PinnedPayload | None:
        needed = round_up(nbytes, self._block_bytes)
        with self._lock:
            while self._released:
                self._add_free(*self._released.popleft())
            while self._free_bytes < needed:
                if not self._grow():
                    return None
            runs = []
            while needed:
                (slab, start), end = self._end_of.popitem()
                del self._start_of[slab, end]
                self._free_bytes -= end - start
                runs.append((slab, start, taken := min(needed, end - start)))
                needed -= taken
                if start + taken < end:
                    self._add_free(slab, start + taken, end - start - taken)
            return PinnedPayload(runs, nbytes, self._released)

    def _add_free(self, slab: Slab, start: int, nbytes: int) -> None:
        self._free_bytes += nbytes
        end = start + nbytes
        start, end = self._start_of.pop((slab, start), start), self._end_of.pop((slab, end), end)
        self._end_of[slab, start], self._start_of[slab, end] = end, start

    def _grow(self) -> bool:
        if not (nbytes := min(self._slab_bytes, self._limit_bytes - self.pinned_bytes)):
            return False
        memory, pinned = partly_pinned_bytes(nbytes, self._device, [nbytes])
        if not pinned:
            self._limit_bytes = self.pinned_bytes  # a refusal can take seconds, so the driver is not asked again
            return False
        self.pinned_bytes += nbytes
        self._add_free(Slab(memory), 0, nbytes)
        return True
