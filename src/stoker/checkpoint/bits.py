"""Moves narrow entries about, a machine word at a time.

This is NumPy because it has unsigned words, copies runs of bytes at any alignment, and starts no threads.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stoker.kernels import _native

Bytes = NDArray[np.uint8]  # the last dimension is contiguous


def join(*pieces: Bytes) -> Bytes:
    """Side by side along the last dimension. Each short run of bytes is copied as one element."""
    joined = np.empty((*pieces[0].shape[:-1], sum(piece.shape[-1] for piece in pieces)), np.uint8)
    for piece, place in zip(pieces, _cut(joined, [piece.shape[-1] for piece in pieces]), strict=True):
        _as_run(place)[...] = _as_run(piece)
    return joined


def split(blocks: Bytes, *sizes: int) -> list[Bytes]:
    """The reverse of `join`."""
    return [join(piece) for piece in _cut(blocks, sizes)]


def squeeze(data: Bytes, bits: int, shift: int = 0) -> Bytes:
    """The `bits` bits from `shift` up of each byte, packed with the first byte's lowest."""
    count = 8 // bits
    words = data.view(f"<u{count}") & sum((1 << bits) - 1 << 8 * byte + shift for byte in range(count))
    # Each term carries one byte's entry to its place in the top byte. Other products miss it, and each other.
    words *= sum(1 << 8 * (count - 1 - byte) + bits * byte - shift for byte in range(count))
    words >>= 8 * (count - 1)
    return words.astype(np.uint8)


def unstride(data: Bytes, bits: int, stride: int) -> Bytes:
    """Into natural order, in place, from runs of `stride` bytes in which byte j holds entries j, j + stride, ..."""
    assert data.flags.c_contiguous and data.size % stride == 0
    _native.unstride(data.ctypes.data, data.size, bits, stride)
    return data


def _cut(data: Bytes, sizes: Sequence[int]) -> list[Bytes]:
    return [data[..., sum(sizes[:index]) :][..., :size] for index, size in enumerate(sizes)]


def _as_run(data: Bytes) -> NDArray[np.void]:
    return data.view(f"V{data.shape[-1]}")
