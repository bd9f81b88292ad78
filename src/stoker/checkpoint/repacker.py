"""Runs a rearrangement of a GGUF block's bits as one native call.

As NumPy code it takes dozens of calls, and threads that load in parallel would spend their time queuing for the GIL.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from stoker.checkpoint.bits import Bytes
from stoker.kernels import _native

_LANES = 16  # kRepackLanes in csrc/repack.h


class Repacker:
    def __init__(self, rearrange: Callable[[Bytes], Sequence[Bytes]], block_bytes: int) -> None:
        """Learns where `rearrange` sends each bit, by calling it once with one block per bit. It may also flip bits."""
        assert block_bytes >= _LANES
        probes = np.packbits(np.eye(8 * block_bytes + 1, 8 * block_bytes, dtype=bool), axis=1, bitorder="little")
        planes = [plane.reshape(len(probes), -1) for plane in rearrange(probes)]
        *results, self._flips = np.concatenate(planes, 1)
        masks: Counter[tuple[int, int, int]] = Counter()
        for source, target in np.argwhere(np.unpackbits(results ^ self._flips, axis=1, bitorder="little")).tolist():
            masks[target // 8, source // 8, target % 8 - source % 8] += 1 << target % 8
        self._moves = np.array([(*move, mask) for move, mask in masks.items()], np.int32)
        self._widths = [plane.shape[1] for plane in planes]

    def __call__(self, blocks: Bytes) -> list[Bytes]:
        blocks, count = np.ascontiguousarray(blocks), len(blocks)
        planes = [np.empty((count + _LANES) * width + _LANES, np.uint8) for width in self._widths]
        table = np.array([(plane.ctypes.data, width) for plane, width in zip(planes, self._widths, strict=True)])
        moves = self._flips.ctypes.data, self._moves.ctypes.data, len(self._moves)
        _native.repack(blocks.ctypes.data, *blocks.shape, *moves, table.ctypes.data, len(table))
        return [plane[: count * width] for plane, width in zip(planes, self._widths, strict=True)]
