"""Copies pinned payloads to the GPU's arena from where they lie, with no staging buffer between."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from stoker.hardware.device import Device
from stoker.kernels.interface import Kernels
from stoker.state.offload.slabs import PinnedPayload, Slab
from stoker.state.pool import Extent

# The most extents in one launch. Their table stays under 64 KiB, which CUDA uploads without waiting for the stream.
TABLE_EXTENTS = 2048

PinnedSegment = tuple[Sequence[Extent], PinnedPayload]  # extents of the arena, and a payload that ends with their bytes


class InPlaceMover:
    """Copies on the calling thread's stream, and returns when the bytes have arrived. Only one thread may use it."""

    def __init__(self, device: Device, kernels: Kernels, memory: Tensor) -> None:
        self._device = device
        self._kernels = kernels
        self._memory = memory
        # The table is on the device, because each extent that the kernel read over the link would cost it about 2 µs.
        self._table = torch.empty(TABLE_EXTENTS, 3, dtype=torch.int64, device=device.torch)
        device.synchronize()  # work on this stream may still use the memory that the table was given

    def to_device(self, batches: Iterable[Sequence[PinnedSegment]]) -> None:
        """Copies each batch with a launch for each slab. `batches` may be lazy: it advances while the GPU copies."""
        held = []  # so that no block is reused while the GPU reads it, even if its entry is evicted
        try:
            for batch in batches:
                held.append(batch)
                for slab, table in _tables(batch).items():
                    self._scatter(slab, table)
        finally:
            if held:
                self._device.sleep_until(self._device.record_event())

    def _scatter(self, slab: Slab, table: list[int]) -> None:
        rows = np.array(table, np.int64).reshape(-1, 3)
        for first in range(0, len(rows), TABLE_EXTENTS):
            # The stream runs this copy after the launch that last read the table. Its source is pageable, so the
            # driver has taken the bytes when the call returns.
            part = rows[first : first + TABLE_EXTENTS]
            extents = self._table[: len(part)].copy_(torch.from_numpy(part), non_blocking=True)
            self._kernels.scatter(self._memory, extents, slab.memory)


def _tables(segments: Iterable[PinnedSegment]) -> dict[Slab, list[int]]:
    """Returns each slab's extents as `Kernels.scatter` takes them, but flat.

    Extents that are neighbours both in the arena and in the slab are joined, since a short one leaves some of the
    kernel's programs idle.
    """
    tables: defaultdict[Slab, list[int]] = defaultdict(list)
    for extents, payload in segments:
        parts = iter(payload.parts(payload.nbytes - sum([nbytes for _, nbytes in extents])))
        available = 0
        for target, left in extents:
            while left:
                if not available:
                    slab, source, available = next(parts)
                    table = tables[slab]
                nbytes = min(left, available)
                if table and target - table[-3] == source - table[-2] == table[-1]:
                    table[-1] += nbytes
                else:
                    table += target, source, nbytes
                target, source, left, available = target + nbytes, source + nbytes, left - nbytes, available - nbytes
    return tables
