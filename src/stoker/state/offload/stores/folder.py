"""A store with a file for each entry. A file's mtime is its last use, so there is no index to lose or to lock."""

import errno
import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from stoker.errors import StokerError
from stoker.hardware.host import write_atomically
from stoker.state.offload.stores.base import Blob

log = logging.getLogger("stoker")

SUBFOLDER = "stoker-kv"  # we delete files, so ours must not lie among the user's own
DEFAULT_FOLDER_BYTES = 32 << 30
_CAPACITY = "capacity"  # a file with the cap in bytes, if that is above the default
_DRAFT = "draft."  # the prefix of a file that is still being written
_ABANDONED_NS = 600 * 10**9  # the writer of a draft this old must have been killed
_SCANS = 16  # the folder is scanned this often per capacity written, to see what other servers have added
_SPARE_BYTES, _SPARE_SHARE = 256 << 20, 0.05  # the lesser of these is left free on the disk for other programs


class FolderStore:
    tier = "disk"

    def __init__(self, folder: Path, capacity_bytes: int | None) -> None:
        """Nothing on disk changes before the first `put`, since the command that opens the store may still fail."""
        self._folder = folder.absolute() / SUBFOLDER
        self.location = str(self._folder)
        self.used_bytes = self._unscanned_bytes = 0
        self._by_age: list[tuple[int, str]] = []  # times and names at the last scan, with the oldest last
        self._lock = threading.Lock()
        self._has_written = self._is_disk_short = False
        try:
            self._check_usable()
            self._cap_bytes = capacity_bytes or self._recorded_capacity()
            self.capacity_bytes: float = self._cap_bytes  # or less, while the disk has no room for that
            with suppress(FileNotFoundError):
                self._scan()
        except OSError as error:
            raise StokerError(f"--kv-store cannot use {self._folder}: {error.strerror}.") from None

    def has(self, names: Sequence[str]) -> list[bool]:
        if self._is_disk_short:  # a store that looks too small gets no `put`, so its capacity must recover here too
            with suppress(FileNotFoundError):
                self.capacity_bytes = max(self.capacity_bytes, min(self._cap_bytes, self._disk_room()))
        return [os.access(f"{self.location}/{name}", os.F_OK) for name in names]

    def get(self, name: str) -> Blob | None:
        try:
            self._check_owner()
            return memoryview((self._folder / name).read_bytes())
        except FileNotFoundError:
            return None

    def put(self, name: str, blob: Blob) -> None:
        """There is no fsync: after a power cut, the checksum finds what was lost."""
        if len(blob) > self._cap_bytes:
            return
        with suppress(FileNotFoundError):  # the folder was deleted or the draft evicted, which is no fault
            self._prepare_to_write()
            replaced_bytes = self._size(name)
            self._fit_to_disk(len(blob))
            self._make_room(len(blob) - replaced_bytes)
            try:
                self._write(name, blob)
            except OSError:
                with self._lock:
                    self._scan()
                raise

    def touch(self, names: Sequence[str]) -> None:
        now = time.time_ns()
        for index, name in enumerate(names):
            with suppress(FileNotFoundError):
                os.utime(f"{self.location}/{name}", ns=(now - 100 * index,) * 2)  # NTFS counts in hundreds

    def drop(self, name: str) -> None:
        with self._lock:
            self._remove(self._folder / name)

    def close(self) -> None:
        pass

    def _check_usable(self) -> None:
        with suppress(FileNotFoundError):
            self._check_owner()
        nearest = next(path for path in (self._folder, *self._folder.parents) if path.exists())
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, f"{nearest} is not writable")

    def _check_owner(self) -> None:
        """Another user could read the prompts, or plant entries. The folder may be made after the store is opened."""
        if self._folder.stat().st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, "it belongs to another user")

    def _recorded_capacity(self) -> int:
        """The cap when no size is given: the one on record, so that a larger store is not cut to the default."""
        with suppress(FileNotFoundError, ValueError):
            return max(DEFAULT_FOLDER_BYTES, int((self._folder / _CAPACITY).read_text()))
        return DEFAULT_FOLDER_BYTES

    def _prepare_to_write(self) -> None:
        with self._lock:
            if self._has_written and self._folder.exists():  # deleting it is how a user clears the store
                self._check_owner()
                return
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            self._check_owner()
            self._folder.chmod(0o700)
            if self._cap_bytes > DEFAULT_FOLDER_BYTES:
                write_atomically(self._folder / _CAPACITY, f"{self._cap_bytes}\n")
            else:
                (self._folder / _CAPACITY).unlink(missing_ok=True)
            self._has_written = True
            self._scan()

    def _size(self, name: str) -> int:
        """The size of an entry that is about to be replaced. It is touched, so that it is not evicted meanwhile."""
        self.touch([name])
        with suppress(FileNotFoundError):
            return (self._folder / name).stat().st_size
        return 0

    def _disk_room(self) -> int:
        """The bytes that the disk has room for, including the entries that are already on it."""
        total, _, free = shutil.disk_usage(self._folder)
        if not total:  # some network file systems report no sizes
            return self._cap_bytes
        return self.used_bytes + free - min(_SPARE_BYTES, int(total * _SPARE_SHARE))

    def _fit_to_disk(self, nbytes: int) -> None:
        """Lowers the capacity once the disk has no room for an entry of `nbytes`, and from then on follows the disk."""
        with self._lock:
            if (room := self._disk_room()) < nbytes:  # evicting everything would not help
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if self._is_disk_short or room < min(self._cap_bytes, self.used_bytes + nbytes):
                self.capacity_bytes = min(self._cap_bytes, room)
                self._note_short_disk()

    def _note_short_disk(self) -> None:
        if not self._is_disk_short:
            log.warning("The disk of %s is too full for --kv-store-size. The oldest context is evicted.", self.location)
        self._is_disk_short = True

    def _write(self, name: str, blob: Blob) -> None:
        """Writes an entry, and evicts and retries if the disk is full. A quota does not show in the free space."""
        while True:
            try:
                return self._write_once(name, blob)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._evict(len(blob)):
                    raise
                self._note_short_disk()

    def _write_once(self, name: str, blob: Blob) -> None:
        descriptor, path = tempfile.mkstemp(prefix=_DRAFT, dir=self._folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(blob)
            Path(path).replace(self._folder / name)
        except OSError:
            Path(path).unlink(missing_ok=True)
            raise
        self.touch([name])  # the file system's own clock lags by milliseconds

    def _evict(self, nbytes: int) -> bool:
        """Frees `nbytes`, or as much as it can. Returns whether there was anything to evict."""
        with self._lock:
            if not self._by_age:
                self._scan()
                self.used_bytes += nbytes  # the scan has not seen the entry that waits to be written
            target, had_entries = self.used_bytes - max(1, nbytes), bool(self._by_age)
            while self._by_age and self.used_bytes > target:
                modified, name = self._by_age.pop()
                self._remove(self._folder / name, modified)
            return had_entries

    def _make_room(self, nbytes: int) -> None:
        with self._lock:
            if self._unscanned_bytes > self.capacity_bytes / _SCANS:
                self._scan()
            while self.used_bytes and self.used_bytes + nbytes > self.capacity_bytes:
                if self._by_age:
                    modified, name = self._by_age.pop()
                    self._remove(self._folder / name, modified)
                else:
                    self._scan()
            self.used_bytes += nbytes
            self._unscanned_bytes += nbytes

    def _remove(self, path: Path, modified_ns: int | None = None) -> None:
        """Deletes a file. With `modified_ns`, it does so only if the file has not been used since that time."""
        with suppress(FileNotFoundError):
            stat = path.stat()
            if modified_ns in (None, stat.st_mtime_ns):
                path.unlink()
                self.used_bytes = max(0, self.used_bytes - stat.st_size)  # another server may have written it

    def _scan(self) -> None:
        """Lists the entries by age. A write waits for this, so it keeps names, which are far cheaper than paths."""
        files, used_bytes = [], 0
        for entry in os.scandir(self._folder):
            with suppress(FileNotFoundError):
                stat = entry.stat()
                is_abandoned = entry.name.startswith(_DRAFT) and stat.st_mtime_ns < time.time_ns() - _ABANDONED_NS
                if is_abandoned and self._has_written:
                    Path(entry.path).unlink()
                elif entry.is_file() and entry.name != _CAPACITY:
                    files.append((stat.st_mtime_ns, entry.name))
                    used_bytes += stat.st_size
        files.sort(key=lambda file: -file[0])
        self._by_age, self.used_bytes, self._unscanned_bytes = files, used_bytes, 0
