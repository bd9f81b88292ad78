"""The RAM tier: an LRU store in this process's memory."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stoker.state.offload.codec import HEADER_BYTES
from stoker.state.offload.slabs import PinnedPayload, SlabAllocator
from stoker.state.offload.stores.base import Blob


class _Stored(NamedTuple):
    pageable: Blob  # the entry's header if its payload is pinned, and otherwise all of it
    pinned: PinnedPayload | None

    @property
    def nbytes(self) -> int:
        return len(self.pageable) + (self.pinned.nbytes if self.pinned else 0)


class MemoryStore:
    """Keeps payloads in `slabs`. An entry stays in the blob that it came in if there are none, or they have no room."""

    tier, location = "host", "host memory"

    def __init__(self, capacity_bytes: float, slabs: SlabAllocator | None = None) -> None:
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self._slabs = slabs
        self._entries: OrderedDict[str, _Stored] = OrderedDict()  # the least recently used first
        self._lock = threading.RLock()

    def has(self, names: Sequence[str]) -> list[bool]:
        return [name in self._entries for name in names]

    def get(self, name: str) -> Blob | None:
        if not (stored := self._entries.get(name)):
            return None
        if not stored.pinned:
            return stored.pageable
        return np.concatenate([np.frombuffer(stored.pageable, np.uint8), *stored.pinned.arrays()]).data

    def get_pinned(self, name: str) -> PinnedPayload | None:
        """Returns an entry's payload if that is pinned. It stays valid while the caller refers to it."""
        stored = self._entries.get(name)
        return stored.pinned if stored else None

    def put(self, name: str, blob: Blob) -> None:
        if len(blob) > self.capacity_bytes:
            return
        stored = _Stored(blob, None)
        if self._slabs and len(blob) > HEADER_BYTES:
            self._make_room(name, len(blob))  # first, so that the payload can take the blocks of what it evicts
            if pinned := self._slabs.copy_of(np.frombuffer(blob[HEADER_BYTES:], np.uint8)):
                stored = _Stored(memoryview(bytes(blob[:HEADER_BYTES])), pinned)
        with self._lock:
            self._make_room(name, len(blob))
            self.used_bytes += len(blob) - self._bytes_of(name)
            self._entries[name] = stored

    def touch(self, names: Sequence[str]) -> None:
        with self._lock:
            for name in reversed(names):
                if name in self._entries:
                    self._entries.move_to_end(name)

    def drop(self, name: str) -> None:
        with self._lock:
            self.used_bytes -= self._bytes_of(name)
            self._entries.pop(name, None)

    def close(self) -> None:
        with self._lock:
            self._entries.clear()
            self.used_bytes = 0
        if self._slabs:
            self._slabs.clear()

    def _make_room(self, name: str, nbytes: int) -> None:
        """Evicts other entries until `nbytes` fit in place of whatever has this name now."""
        with self._lock:
            self.touch([name])
            while self.used_bytes - self._bytes_of(name) + nbytes > self.capacity_bytes:
                self.drop(next(iter(self._entries)))

    def _bytes_of(self, name: str) -> int:
        stored = self._entries.get(name)
        return stored.nbytes if stored else 0
