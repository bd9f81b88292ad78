"""Copies bytes between the GPU's arena and pageable host memory, one pinned staging buffer at a time."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from torch import Tensor

from stoker.hardware.device import Device
from stoker.kernels.interface import Kernels
from stoker.state.offload.staging import BUFFER_EXTENTS, StagingBuffer, StagingPool
from stoker.state.pool import Extent

Segment = tuple[Sequence[Extent], np.ndarray]  # extents of the arena, and a host array with their bytes end to end


class Mover:
    """Copies on the calling thread's stream, and returns when the bytes have arrived. It is thread-safe."""

    def __init__(self, device: Device, kernels: Kernels, memory: Tensor, staging: StagingPool) -> None:
        self._device = device
        self._kernels = kernels
        self._memory = memory
        self._staging = staging
        with staging.buffer() as buffer:  # compiles both kernels; a new buffer's extents are empty
            kernels.gather(memory, buffer.extents[:1], buffer.memory)
            kernels.scatter(memory, buffer.extents[:1], buffer.memory)
            device.synchronize()

    def to_host(self, segments: Iterable[Segment]) -> None:
        with self._staging.buffer() as buffer:
            for group in split_into_buffers(segments, len(buffer.memory)):
                extents, copies = _lay_out(buffer, group)
                self._kernels.gather(self._memory, extents, buffer.memory)
                self._device.sleep_until(self._device.record_event())
                for host, staged in copies:
                    np.copyto(host, staged)

    def to_device(self, segments: Iterable[Segment]) -> None:
        """Uploads the segments. `segments` may be lazy: it is advanced while earlier bytes cross the PCIe link."""
        with self._staging.buffer() as buffer:
            copied = None
            try:
                for group in split_into_buffers(segments, len(buffer.memory)):
                    self._device.sleep_until(copied)
                    extents, copies = _lay_out(buffer, group)
                    for host, staged in copies:
                        np.copyto(staged, host)
                    self._kernels.scatter(self._memory, extents, buffer.memory)
                    copied = self._device.record_event()
            finally:
                self._device.sleep_until(copied)


def split_into_buffers(segments: Iterable[Segment], buffer_bytes: int) -> Iterator[list[Segment]]:
    """Regroups the segments, cutting them where needed, so that each group fits one staging buffer."""
    group: list[Segment] = []
    free, count = buffer_bytes, 0
    for extents, host in segments:
        taken: list[Extent] = []
        start = end = 0
        for offset, left in extents:
            while nbytes := min(left, free):
                taken.append((offset, nbytes))
                offset, left, end, free, count = offset + nbytes, left - nbytes, end + nbytes, free - nbytes, count + 1
                if not free or count == BUFFER_EXTENTS:
                    yield [*group, (taken, host[start:end])]
                    group, taken, start, free, count = [], [], end, buffer_bytes, 0
        if taken:
            group.append((taken, host[start:end]))
    if group:
        yield group


def _lay_out(buffer: StagingBuffer, segments: Iterable[Segment]) -> tuple[Tensor, list[tuple[np.ndarray, np.ndarray]]]:
    """Fills the buffer's table of extents. Returns that, and each segment's host array with its slice of the buffer.

    A segment takes a single host copy, since the thread has to win the GIL back after each one.
    """
    memory, table = buffer.arrays
    rows, copies, used = [], [], 0
    for extents, host in segments:
        copies.append((host, memory[used : used + len(host)]))
        for offset, nbytes in extents:
            rows.append((offset, used, nbytes))
            used += nbytes
    table[: len(rows)] = rows
    return buffer.extents[: len(rows)], copies
