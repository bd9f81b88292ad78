"""Routing traces, and a reader for their `.npz` files that trusts no size. docs/formats.md describes the format."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tokenize import TokenError
from typing import IO
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy

from stoker.errors import StokerError
from stoker.kernels.placement import MAX_EXPERTS

VERSION = 1
MAX_LAYERS = 1 << 10
UNFINISHED = b"unfinished"  # the archive's comment while it is being written, and its arrays have spare room
_PIECE_ROUTES = 1 << 20
_MEMBERS = {f"{name}.npy" for name in ("experts", "sequence", "step", "num_experts", "version")}
_DAMAGE = (
    OSError, EOFError, ValueError, OverflowError, RuntimeError, MemoryError, TokenError, BadZipFile, zlib.error
)  # fmt: skip


@dataclass(frozen=True)
class Trace:
    """The experts that each decoded token was routed to."""

    experts: np.ndarray  # [tokens, MoE layers, top-k] int16
    sequence: np.ndarray  # [tokens] int32
    step: np.ndarray  # [tokens] int64, never decreasing; the tokens of one decode batch share a number
    num_experts: int

    def __len__(self) -> int:
        return len(self.experts)

    def __getitem__(self, tokens: slice) -> "Trace":
        return replace(self, experts=self.experts[tokens], sequence=self.sequence[tokens], step=self.step[tokens])

    def pieces(self) -> Iterator[slice]:
        """Cuts the trace into runs of whole steps, each short enough to be processed in little memory."""
        start, tokens = 0, max(1, _PIECE_ROUTES // math.prod(self.experts.shape[1:]))
        while start < len(self):
            stop = int(np.searchsorted(self.step, self.step[start : start + tokens][-1], side="right"))
            yield slice(start, stop)
            start = stop


def holds_only_a_trace(path: Path) -> bool:
    """Whether the file is a trace of this version or an earlier one, with no other arrays in it."""
    try:
        with ZipFile(path) as archive, archive.open("experts.npy") as experts:
            shape, dtype = _read_header(experts)
            is_trace = len(shape) == 3 and dtype.kind in "iu" and set(archive.namelist()) <= _MEMBERS
            return is_trace and (_number(archive, "version") or VERSION) <= VERSION
    except (KeyError, *_DAMAGE):
        return False


def read_trace(path: Path) -> Trace:
    try:
        with ZipFile(path) as archive:
            return _read(archive)
    except _DAMAGE as error:
        raise StokerError(
            f"{path} cannot be read as a trace: {getattr(error, 'strerror', None) or str(error) or 'it is cut short'}. "
            "A trace is an .npz file with an 'experts' array, such as --moe-record-trace writes."
        ) from None


def _read(archive: ZipFile) -> Trace:
    if (version := _number(archive, "version")) is not None and version > VERSION:
        raise StokerError(
            f"{archive.filename} is a trace of format version {version}, but this Stoker reads up to {VERSION}. "
            "Upgrade Stoker."
        )
    experts = _integers(archive, "experts", 3, "[tokens, layers, top-k]")
    if experts is None or experts.size == 0:
        raise ValueError(f"'experts' is {'missing' if experts is None else 'empty'}")
    if experts.shape[1] > MAX_LAYERS:
        raise ValueError(f"'experts' has {experts.shape[1]} layers, and the limit is {MAX_LAYERS}")
    lowest, highest = int(experts.min()), int(experts.max())
    if (num_experts := _number(archive, "num_experts")) is None:
        num_experts = max(1, min(highest + 1, MAX_EXPERTS))
    if not 1 <= num_experts <= MAX_EXPERTS:
        raise ValueError(f"'num_experts' must be from 1 to {MAX_EXPERTS}, not {num_experts}")
    if lowest < 0 or highest >= num_experts:
        raise ValueError(f"'experts' has ids from {lowest} to {highest}, outside 0 to {num_experts - 1}")

    sequence = _per_token(archive, "sequence", np.zeros(len(experts), np.int32))
    step = _per_token(archive, "step", np.arange(len(experts), dtype=np.int64))
    if (step[1:] < step[:-1]).any():
        raise ValueError("'step' decreases")
    trace = Trace(np.ascontiguousarray(experts, np.int16), sequence, step, num_experts)
    if any((np.diff(np.sort(trace.experts[piece])) == 0).any() for piece in trace.pieces()):
        raise ValueError("a token routes to the same expert twice in one layer")
    return trace


def _integers(archive: ZipFile, name: str, dimensions: int, meaning: str) -> np.ndarray | None:
    """Reads an array, or returns None if there is none. Its header is checked before any memory is allocated."""
    if f"{name}.npy" not in archive.namelist():
        return None
    info = archive.getinfo(f"{name}.npy")
    if info.compress_type not in (ZIP_STORED, ZIP_DEFLATED):  # other methods can expand without bound
        raise ValueError(f"'{name}' is compressed in a way that NumPy does not write")
    with archive.open(info) as member:
        shape, dtype = _read_header(member)
        if dtype.hasobject:
            raise ValueError(f"'{name}' holds pickled objects")
        held_bytes = info.file_size - member.tell()
        spare_bytes = held_bytes - math.prod(shape) * dtype.itemsize
        if spare_bytes < 0 or (spare_bytes and archive.comment != UNFINISHED):
            raise ValueError(f"'{name}' declares the shape {list(shape)}, but holds {held_bytes} bytes")
        if len(shape) != dimensions or dtype.kind not in "iu":
            raise ValueError(f"'{name}' must be integers of shape {meaning}, not {dtype} {list(shape)}")
        member.seek(0)
        return npy.read_array(member)


def _read_header(member: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    read = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read(member)
    return shape, dtype


def _number(archive: ZipFile, name: str) -> int | None:
    array = _integers(archive, name, 0, "[]")
    return None if array is None else int(array)


def _per_token(archive: ZipFile, name: str, default: np.ndarray) -> np.ndarray:
    if (array := _integers(archive, name, 1, "[tokens]")) is None:
        return default
    if archive.comment == UNFINISHED:  # the writer may have died before `experts` caught up
        array = array[: len(default)]
    if len(array) != len(default):
        raise ValueError(f"'{name}' has {len(array)} tokens, but 'experts' has {len(default)}")
    return array.astype(default.dtype)
