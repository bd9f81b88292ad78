"""Moves bytes between the arena and ordinary host memory, a stage at a time."""

from collections.abc import Iterable, Iterator

import numpy as np
from torch import Tensor

from stoker.hardware.device import Device
from stoker.kernels.ops import Kernels
from stoker.state.offload.admission import STAGE_EXTENTS, Stage, StagingPool

Piece = tuple[int, np.ndarray]  # an offset in the arena, and the bytes on the host that match it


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
            for extents, copies in self._fill(stage, pieces):
                self._kernels.gather(self._memory, extents, stage.memory)
                self._device.sleep_until_done()
                for host, staged in copies:
                    np.copyto(host, staged)

    def to_device(self, pieces: Iterable[Piece]) -> None:
        with self._staging.stage() as stage:
            for extents, copies in self._fill(stage, pieces):
                for host, staged in copies:
                    np.copyto(staged, host)
                self._kernels.scatter(self._memory, extents, stage.memory)
                self._device.sleep_until_done()

    def _fill(
        self, stage: Stage, pieces: Iterable[Piece]
    ) -> Iterator[tuple[Tensor, list[tuple[np.ndarray, np.ndarray]]]]:
        """For each stage-full, its extents, and each one's bytes on the host with their place in the stage."""
        memory, extents = stage.memory.numpy(), stage.extents.numpy()
        copies: list[tuple[np.ndarray, np.ndarray]] = []
        used = 0
        for offset, host in pieces:
            while nbytes := min(len(host), len(memory) - used):
                extents[len(copies)] = offset, used, nbytes
                copies.append((host[:nbytes], memory[used : used + nbytes]))
                offset, host, used = offset + nbytes, host[nbytes:], used + nbytes
                if used == len(memory) or len(copies) == STAGE_EXTENTS:
                    yield stage.extents[: len(copies)], copies
                    copies, used = [], 0
        if copies:
            yield stage.extents[: len(copies)], copies
