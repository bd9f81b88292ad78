"""NumPy helpers that describe how a GGUF block's bits are rearranged.

They run only once per type, when a `Repacker` is built, so they need not be fast.
"""

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


def join(*pieces: Bytes) -> Bytes:
    return np.concatenate(pieces, -1)


def split(blocks: Bytes, *sizes: int) -> list[Bytes]:
    """Returns copies of consecutive groups of columns of these sizes, starting at the first column."""
    return [piece.copy() for piece in np.split(blocks, np.cumsum(sizes), -1)[:-1]]


def squeeze(data: Bytes, bits: int, shift: int = 0) -> Bytes:
    """Takes `bits` bits of each byte, from bit `shift` up, and packs them. The first byte's bits go lowest."""
    entries = np.unpackbits(data[..., None], -1, bitorder="little")[..., shift : shift + bits]
    return np.packbits(entries.reshape(*data.shape[:-1], -1), -1, bitorder="little")


def unstride(data: Bytes, bits: int, stride: int) -> Bytes:
    """Puts entries into natural order, from runs of `stride` bytes in which byte j holds entries j, j + stride, ..."""
    runs = data.reshape(-1, stride)
    return join(*(squeeze(runs, bits, shift) for shift in range(0, 8, bits))).reshape(data.shape)
