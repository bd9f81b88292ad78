"""Reads scattered rows of a matrix that is too large to load, such as an n-gram table."""

import os
import weakref
from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from stoker.checkpoint.reads import FileLocation, open_weights
from stoker.errors import EngineError
from stoker.formats import Planes
from stoker.kernels import _native


class RowReader(Protocol):
    def announce(self, rows: np.ndarray) -> None:
        """Starts to read all these rows in the background, and returns at once."""

    def read(self, rows: np.ndarray) -> Planes:
        """Returns a matrix of these rows, in the format that the source gives for the whole."""


class FileRows:
    def __init__(self, location: FileLocation, row_bytes: int, to_planes: Callable[[Tensor], Planes]) -> None:
        """`location` is that of the first row. `to_planes` takes stored bytes of [1, rows, row_bytes]."""
        self._version, offset, self._name = location
        self._row_bytes, self._to_planes = row_bytes, to_planes
        # Open it now, since clients may hold every descriptor by the time of the first read.
        self._file = open_weights(self._version)
        weakref.finalize(self, os.close, self._file)
        os.posix_fadvise(self._file, 0, 0, os.POSIX_FADV_RANDOM)
        self._native = _native.FileRows(self._file, offset, row_bytes)

    def announce(self, rows: np.ndarray) -> None:
        self._native.announce(rows)

    def read(self, rows: np.ndarray) -> Planes:
        data = np.empty((1, len(rows), self._row_bytes), np.uint8)
        if not self._native.read(rows, data):
            raise EngineError(f"{self._version} has become shorter, or its disk has failed within {self._name}.")
        if not self._version.is_open_as(self._file):
            raise EngineError(self._version.describe_change())
        return tuple(plane[0] for plane in self._to_planes(torch.from_numpy(data)))
