"""Reads scattered rows of a matrix that is too large to load, such as an n-gram table."""

import os
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from stoker.checkpoint.reads import FileLocation, open_weights
from stoker.errors import EngineError


class RowReader(Protocol):
    def announce(self, rows: Sequence[int]) -> None:
        """Starts to read all these rows in the background, and returns at once."""

    def read(self, rows: Sequence[int]) -> Tensor:
        """Returns the rows in float32."""


class FileRows:
    def __init__(self, location: FileLocation, row_bytes: int, decode: Callable[[Tensor], Tensor]) -> None:
        """`location` is that of the first row. `decode` turns bytes of [rows, row_bytes] into float32."""
        self._version, self._offset, self._name = location
        self._row_bytes = row_bytes
        self._decode = decode
        # Open it now, since clients may hold every descriptor by the time of the first read.
        self._file = open_weights(self._version)
        weakref.finalize(self, os.close, self._file)
        os.posix_fadvise(self._file, 0, 0, os.POSIX_FADV_RANDOM)

    def announce(self, rows: Sequence[int]) -> None:
        for row in rows:
            os.posix_fadvise(self._file, self._offset + row * self._row_bytes, self._row_bytes, os.POSIX_FADV_WILLNEED)

    def read(self, rows: Sequence[int]) -> Tensor:
        size = self._row_bytes
        data = bytearray().join(os.pread(self._file, size, self._offset + row * size) for row in rows)
        if len(data) != len(rows) * size:
            raise EngineError(f"{self._version} has become shorter, and ends within {self._name}.")
        if not self._version.is_open_as(self._file):
            raise EngineError(self._version.describe_change())
        return self._decode(torch.frombuffer(data, dtype=torch.uint8).view(len(rows), size))
