"""Moves bytes between the arena and ordinary host memory, a stage at a time."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from torch import Tensor

from stoker.hardware.device import Device
from stoker.kernels.interface import Kernels
from stoker.state.offload.staging import STAGE_EXTENTS, Stage, StagingPool
from stoker.state.pool import Extent

Piece = tuple[Sequence[Extent], np.ndarray]  # parts of the arena, and the bytes on the host that match them end to end


class Mover:
    """Any thread may call it. It uses that thread's stream, and returns when the bytes have arrived."""

    def __init__(self, device: Device, kernels: Kernels, memory: Tensor, staging: StagingPool) -> None:
        self._device = device
        self._kernels = kernels
        self._memory = memory
        self._staging = staging
        with staging.stage() as stage:  # compiles them; a new stage's extents are empty
            kernels.gather(memory, stage.extents[:1], stage.memory)
            kernels.scatter(memory, stage.extents[:1], stage.memory)
            device.synchronize()

    def to_host(self, pieces: Iterable[Piece]) -> None:
        with self._staging.stage() as stage:
            for full in by_stage(pieces, len(stage.memory)):
                extents, copies = _lay_out(stage, full)
                self._kernels.gather(self._memory, extents, stage.memory)
                self._device.sleep_until(self._device.record_event())
                for host, staged in copies:
                    np.copyto(host, staged)

    def to_device(self, pieces: Iterable[Piece]) -> None:
        """It takes the next stage-full from `pieces` while the last one crosses the link."""
        with self._staging.stage() as stage:
            crossed = None
            try:
                for full in by_stage(pieces, len(stage.memory)):
                    self._device.sleep_until(crossed)
                    extents, copies = _lay_out(stage, full)
                    for host, staged in copies:
                        np.copyto(staged, host)
                    self._kernels.scatter(self._memory, extents, stage.memory)
                    crossed = self._device.record_event()
            finally:
                self._device.sleep_until(crossed)


def by_stage(pieces: Iterable[Piece], stage_bytes: int) -> Iterator[list[Piece]]:
    """The same bytes, cut where a stage is full."""
    full: list[Piece] = []
    room, count = stage_bytes, 0
    for extents, host in pieces:
        taken: list[Extent] = []
        start = end = 0
        for offset, left in extents:
            while nbytes := min(left, room):
                taken.append((offset, nbytes))
                offset, left, end, room, count = offset + nbytes, left - nbytes, end + nbytes, room - nbytes, count + 1
                if not room or count == STAGE_EXTENTS:
                    yield [*full, (taken, host[start:end])]
                    full, taken, start, room, count = [], [], end, stage_bytes, 0
        if taken:
            full.append((taken, host[start:end]))
    if full:
        yield full


def _lay_out(stage: Stage, pieces: Iterable[Piece]) -> tuple[Tensor, list[tuple[np.ndarray, np.ndarray]]]:
    """The stage's extents, and each piece's bytes on the host with their place in the stage.

    A piece is one copy, since a thread has to win the interpreter back after each.
    """
    memory, table = stage.arrays
    rows, copies, used = [], [], 0
    for extents, host in pieces:
        copies.append((host, memory[used : used + len(host)]))
        for offset, nbytes in extents:
            rows.append((offset, used, nbytes))
            used += nbytes
    table[: len(rows)] = rows
    return stage.extents[: len(rows)], copies
