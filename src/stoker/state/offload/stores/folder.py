"""Entries as files. A file's time of modification is its last use, so there is no index to lose or to lock."""

import os
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from stoker.errors import StokerError
from stoker.state.offload.stores.base import Blob

SUBFOLDER = "stoker-kv"  # we delete files, so never among the user's own
_DRAFT = "draft."
_ABANDONED_NS = 600 * 10**9  # a draft's age, once its writer must have been killed
_SCANS = 16  # per capacity written, to see what other servers have added


class FolderStore:
    tier = "disk"

    def __init__(self, folder: Path, capacity_bytes: float) -> None:
        self._folder = folder.absolute() / SUBFOLDER
        self.place, self.capacity_bytes = str(self._folder), capacity_bytes
        self.used_bytes = self._unscanned_bytes = 0
        self._by_age: list[tuple[int, str]] = []  # times and names at the last scan, with the oldest last
        self._lock = threading.Lock()
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            if self._folder.stat().st_uid != os.geteuid():
                raise StokerError(f"{self._folder} belongs to another user. Give --kv-store a folder of your own.")
            self._folder.chmod(0o700)
            self._scan()
            self._make_room(0)
        except OSError as error:
            raise StokerError(f"--kv-store cannot use {self._folder}: {error.strerror}.") from None

    def has(self, names: Sequence[str]) -> list[bool]:
        return [os.access(f"{self.place}/{name}", os.F_OK) for name in names]

    def get(self, name: str) -> Blob | None:
        try:
            return memoryview((self._folder / name).read_bytes())
        except FileNotFoundError:
            return None

    def put(self, name: str, blob: Blob) -> None:
        """There is no fsync: after a power cut, the checksum finds what was lost."""
        if len(blob) > self.capacity_bytes:
            return
        with suppress(FileNotFoundError):  # the folder was deleted or the draft evicted, which is no fault
            self._folder.mkdir(0o700, parents=True, exist_ok=True)  # deleting it is how a user clears the store
            self._make_room(len(blob) - self._size(name))
            self._write(name, blob)

    def touch(self, names: Sequence[str]) -> None:
        now = time.time_ns()
        for index, name in enumerate(names):
            with suppress(FileNotFoundError):
                os.utime(f"{self.place}/{name}", ns=(now - 100 * index,) * 2)  # NTFS counts in hundreds

    def drop(self, name: str) -> None:
        with self._lock:
            self._remove(self._folder / name)

    def close(self) -> None:
        pass

    def _size(self, name: str) -> int:
        """Of an entry that is about to be replaced, and so must not be what is evicted for it."""
        self.touch([name])
        with suppress(FileNotFoundError):
            return (self._folder / name).stat().st_size
        return 0

    def _write(self, name: str, blob: Blob) -> None:
        descriptor, path = tempfile.mkstemp(prefix=_DRAFT, dir=self._folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(blob)
            Path(path).replace(self._folder / name)
        except OSError:
            Path(path).unlink(missing_ok=True)
            with self._lock:
                self._scan()
            raise
        self.touch([name])  # the file system's own clock lags by milliseconds

    def _make_room(self, nbytes: int) -> None:
        with self._lock:
            if self._unscanned_bytes > self.capacity_bytes / _SCANS:
                self._scan()
            while self.used_bytes + nbytes > self.capacity_bytes:
                if self._by_age:
                    modified, name = self._by_age.pop()
                    self._remove(self._folder / name, modified)
                else:
                    self._scan()
            self.used_bytes += nbytes
            self._unscanned_bytes += nbytes

    def _remove(self, path: Path, modified_ns: int | None = None) -> None:
        """Given a time, only if the file has not been used since."""
        with suppress(FileNotFoundError):
            stat = path.stat()
            if modified_ns in (None, stat.st_mtime_ns):
                path.unlink()
                self.used_bytes = max(0, self.used_bytes - stat.st_size)  # another server may have written it

    def _scan(self) -> None:
        """A write waits for it, so it keeps names, which cost far less than paths."""
        files, used_bytes = [], 0
        for entry in os.scandir(self._folder):
            with suppress(FileNotFoundError):
                stat = entry.stat()
                if entry.name.startswith(_DRAFT) and stat.st_mtime_ns < time.time_ns() - _ABANDONED_NS:
                    Path(entry.path).unlink()
                elif entry.is_file():
                    files.append((stat.st_mtime_ns, entry.name))
                    used_bytes += stat.st_size
        files.sort(key=lambda file: -file[0])
        self._by_age, self.used_bytes, self._unscanned_bytes = files, used_bytes, 0
