"""The moves by which a type's blocks are described. A `Repacker` runs them, so they need not be fast."""

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


def join(*pieces: Bytes) -> Bytes:
    return np.concatenate(pieces, -1)


def split(blocks: Bytes, *sizes: int) -> list[Bytes]:
    """Copies of the first columns, in runs of these sizes."""
    return [piece.copy() for piece in np.split(blocks, np.cumsum(sizes), -1)[:-1]]


def squeeze(data: Bytes, bits: int, shift: int = 0) -> Bytes:
    """The `bits` bits from `shift` up of each byte, packed with the first byte's lowest."""
    entries = np.unpackbits(data[..., None], -1, bitorder="little")[..., shift : shift + bits]
    return np.packbits(entries.reshape(*data.shape[:-1], -1), -1, bitorder="little")


def unstride(data: Bytes, bits: int, stride: int) -> Bytes:
    """Into natural order, from runs of `stride` bytes in which byte j holds entries j, j + stride, and so on."""
    runs = data.reshape(-1, stride)
    return join(*(squeeze(runs, bits, shift) for shift in range(0, 8, bits))).reshape(data.shape)
