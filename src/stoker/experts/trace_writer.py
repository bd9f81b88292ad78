"""Writes a routing trace as it is recorded, to an `.npz` file that `np.load` can read at any moment.

NumPy can only write such a file whole, and docs/expert-cache.md promises a readable one during the run and after
SIGKILL. So each array is an uncompressed ZIP member with spare room behind its rows. New rows go into that room, and
then the length in the array's header is raised. When the room runs out, a copy with twice as much replaces the file.
"""

import errno
import io
import os
import tempfile
from pathlib import Path
from typing import IO
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy

from stoker.errors import StokerError
from stoker.experts.trace import UNFINISHED, VERSION, Trace, holds_only_a_trace

_BLOCK_BYTES = 1 << 20
_MARGIN_BYTES = 1 << 16  # more than a reader buffers, so that it never reaches a member's end and its stale checksum


class TraceWriter:
    """Appends to a trace that only its owner can read. An earlier trace at `path` stays until a token is written."""

    def __init__(self, path: Path, layers: int, top_k: int, num_experts: int) -> None:
        self._path, self._num_experts = Path(os.path.realpath(path)), num_experts
        try:
            if self._path.exists() and not (self._path.is_file() and os.access(self._path, os.W_OK)):
                raise StokerError(f"Cannot write a trace to {path}: it is not a writable file. Name another.")
            if not _may_replace(self._path):
                raise StokerError(
                    f"Cannot write a trace to {path}: it holds something other than a trace such as this Stoker "
                    "writes, which would be lost. Name another file."
                )
            tempfile.TemporaryFile(dir=self._path.parent).close()
        except OSError as error:
            raise StokerError(f"Cannot write a trace to {path}: {error.strerror}. Name another file.") from None
        # The type of one row of each array. `experts` grows last, so the others cover it if the process dies meanwhile.
        rows = {"sequence": "<i4", "step": "<i8", "experts": f"({layers},{top_k})<i2"}
        self._rows = {name: np.dtype(row) for name, row in rows.items()}
        self._length = self._capacity = 0  # in tokens
        self._starts: dict[str, int] = {}  # where each array's first row is in the file
        self._identity: tuple[int, int] | None = None  # the inode and size of the file that we last made

    def add(self, trace: Trace) -> None:
        """Appends tokens. After an OSError the file keeps the earlier ones, and `add` may be called again."""
        if trace.experts.shape[1:] != self._rows["experts"].shape:
            raise ValueError(f"Each token must have {self._rows['experts'].shape} routes")
        if not len(trace):
            return
        self._check_file_is_ours()
        added = {name: getattr(trace, name).astype(row.base).tobytes() for name, row in self._rows.items()}
        length = self._length + len(trace)
        if length > self._capacity:
            self._rewrite(length, max(length, 2 * self._capacity), added)
        else:
            with self._path.open("r+b") as file:
                for name, row in self._rows.items():
                    file.seek(self._starts[name] + self._length * row.itemsize)
                    file.write(added[name])
                for name, row in self._rows.items():
                    file.seek(self._starts[name] - len(header := _header(row, length)))
                    file.write(header)
        self._length = length

    def close(self) -> None:
        """Rewrites the file with no spare room and with valid checksums. After an OSError it is still readable."""
        if self._capacity:
            self._check_file_is_ours()
            self._rewrite(self._length, 0, dict.fromkeys(self._rows, b""))

    def _check_file_is_ours(self) -> None:
        """The user or another server may have put a file of their own at the path since our last write."""
        if not (self._identity == _inode_and_size(self._path) if self._identity else _may_replace(self._path)):
            raise FileExistsError(errno.EEXIST, "Another file has taken its place", str(self._path))

    def _rewrite(self, length: int, capacity: int, added: dict[str, bytes]) -> None:
        """Atomically replaces the file by a copy that ends with `added`. A `capacity` of 0 leaves no spare room."""
        descriptor, draft_name = tempfile.mkstemp(".tmp", f"{self._path.name[:50]}.", self._path.parent)
        draft, starts = Path(draft_name), {}
        try:
            with os.fdopen(descriptor, "wb") as file, ZipFile(file, "w") as archive:
                archive.comment = UNFINISHED if capacity else b""
                for name, value in ("num_experts", self._num_experts), ("version", VERSION):
                    with archive.open(f"{name}.npy", "w") as member:
                        npy.write_array(member, np.asarray(value))
                for name, row in self._rows.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        member.write(_header(row, length))
                        starts[name] = file.tell()
                        self._copy_rows(name, member)
                        member.write(added[name])
                        for size in _block_sizes((capacity - length) * row.itemsize + _MARGIN_BYTES if capacity else 0):
                            member.write(bytes(size))
            identity = _inode_and_size(draft)
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)
        self._capacity, self._starts, self._identity = capacity, starts, identity

    def _copy_rows(self, name: str, member: IO[bytes]) -> None:
        if self._length:
            with self._path.open("rb") as file:
                file.seek(self._starts[name])
                for size in _block_sizes(self._length * self._rows[name].itemsize):
                    member.write(file.read(size))


def _may_replace(path: Path) -> bool:
    return not path.exists() or not path.stat().st_size or holds_only_a_trace(path)


def _inode_and_size(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_ino, status.st_size


def _block_sizes(total_bytes: int) -> list[int]:
    return [min(_BLOCK_BYTES, total_bytes - done) for done in range(0, total_bytes, _BLOCK_BYTES)]


def _header(row: np.dtype, length: int) -> bytes:
    """An `.npy` header. NumPy pads it so that its size does not depend on `length`."""
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": row.base.str, "fortran_order": False, "shape": (length, *row.shape)})
    return header.getvalue()
