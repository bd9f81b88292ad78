"""Reads byte ranges of weight files. They are never mapped, since a mapped file would count as a second copy in RAM."""

import errno
import os
import time
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter

import numpy as np

from stoker.checkpoint.bits import Bytes
from stoker.checkpoint.file_version import FileVersion
from stoker.checkpoint.hub import is_on_hub
from stoker.errors import StokerError

FileLocation = tuple[FileVersion, int, str]  # a file, an offset in it, and the tensor's name for error messages

_MAX_BUFFERS = os.sysconf("SC_IOV_MAX")
# Receives the unwanted bytes between two nearby ranges, which are cheaper to read than to skip.
_GAP = memoryview(bytearray(16 << 10))
_BAND_BYTES = 1 << 20
_OPEN_TRIES, _OPEN_RETRY_SECONDS = 600, 0.05


class ReadBatch:
    """Collects reads, so that neighbouring ranges of a file take one system call."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[tuple[FileLocation, ...], int, int, int], Bytes] = {}

    def add(self, locations: Sequence[FileLocation], nbytes: int, runs: int = 1, pitch: int = 0) -> Bytes:
        """Returns a buffer of [locations, runs, nbytes], which `run` will fill. Equal requests share a buffer.

        At each location, `runs` runs of `nbytes` bytes are read, which start `pitch` bytes apart.
        """
        key = tuple(locations), nbytes, runs, pitch
        if key not in self._buffers:
            self._buffers[key] = np.empty((len(locations), runs, nbytes), np.uint8)
        return self._buffers[key]

    def run(self) -> None:
        spans: list[tuple[FileLocation, memoryview]] = []
        for (locations, nbytes, runs, pitch), buffer in self._buffers.items():
            if runs > 1 and pitch != nbytes:
                for location, columns in zip(locations, buffer, strict=True):
                    _read_columns(location, columns, pitch)
            else:
                flat, size = buffer.reshape(-1).data, runs * nbytes
                spans += [
                    (location, flat[index * size : (index + 1) * size]) for index, location in enumerate(locations)
                ]
        for _, of_file in groupby(sorted(spans, key=itemgetter(0)), key=lambda span: span[0][0]):
            _read_spans(list(of_file))


def read_bytes(location: FileLocation, nbytes: int) -> Bytes:
    """Reads a small tensor. Returns zeros for a file that is still on the hub, whose model is only being checked."""
    return np.zeros(nbytes, np.uint8) if is_on_hub(location[0].path) else _read_span(location, nbytes)


def open_weights(version: FileVersion) -> int:
    """Opens the file for reading. If no descriptor is free, it waits up to 30 seconds for one to be closed."""
    for _ in range(_OPEN_TRIES):
        try:
            return os.open(version.path, os.O_RDONLY)
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
        time.sleep(_OPEN_RETRY_SECONDS)
    raise StokerError(
        f"{version} cannot be opened, because no file descriptor is free. Raise the limit with `ulimit -n`."
    )


def _read_span(location: FileLocation, nbytes: int) -> Bytes:
    buffer = np.empty(nbytes, np.uint8)
    _read_spans([(location, buffer.data)])
    return buffer


def _read_columns(location: FileLocation, columns: Bytes, pitch: int) -> None:
    """Reads some columns of a matrix. It reads bands of whole rows, because a call for each row would cost more."""
    version, offset, name = location
    height, width = max(1, _BAND_BYTES // pitch), columns.shape[1]
    for first in range(0, len(columns), height):
        band = columns[first : first + height]
        data = _read_span((version, offset + first * pitch, name), (len(band) - 1) * pitch + width)
        band[...] = np.ndarray(band.shape, np.uint8, data, strides=(pitch, 1))


def _read_spans(spans: Sequence[tuple[FileLocation, memoryview]]) -> None:
    """Fills each buffer from its location. All must be in one file, and sorted by offset."""
    calls: list[tuple[FileLocation, list[memoryview]]] = []
    end = 0
    for location, buffer in spans:
        gap = location[1] - end
        if calls and 0 <= gap <= len(_GAP) and len(calls[-1][1]) + 2 <= _MAX_BUFFERS:
            calls[-1][1].extend((_GAP[:gap], buffer))
        else:
            calls.append((location, [buffer]))
        end = location[1] + len(buffer)
    version, _, name = calls[0][0]
    try:
        # Linux tracks read-ahead per descriptor, so threads do not share one.
        file = open_weights(version)
        try:
            for (_, offset, name), buffers in calls:  # noqa: B007 (the message uses it)
                _fill(file, buffers, offset)
            if not version.is_open_as(file):
                raise StokerError(version.describe_change())
        finally:
            os.close(file)
    except OSError as error:
        raise StokerError(f"{version}: {name} could not be read ({error}).") from None


def _fill(file: int, buffers: list[memoryview], offset: int) -> None:
    """Reads until the buffers are full, since network file systems may return less than was asked for."""
    while (moved := os.preadv(file, buffers, offset)) < sum(map(len, buffers)):
        if not moved:
            raise OSError("the file has become shorter")
        offset += moved
        while moved >= len(buffers[0]):
            moved -= len(buffers.pop(0))
        buffers[0] = buffers[0][moved:]
