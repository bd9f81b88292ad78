"""The RAM tier: an LRU store in this process's memory."""

import threading
from collections import OrderedDict
from collections.abc import Sequence

from stoker.state.offload.stores.base import Blob


class MemoryStore:
    tier, location = "host", "host memory"

    def __init__(self, capacity_bytes: float) -> None:
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self._blobs: OrderedDict[str, Blob] = OrderedDict()  # the least recently used first
        self._lock = threading.RLock()

    def has(self, names: Sequence[str]) -> list[bool]:
        return [name in self._blobs for name in names]

    def get(self, name: str) -> Blob | None:
        return self._blobs.get(name)

    def put(self, name: str, blob: Blob) -> None:
        if len(blob) > self.capacity_bytes:
            return
        with self._lock:
            self.drop(name)
            while self.used_bytes + len(blob) > self.capacity_bytes:
                self.drop(next(iter(self._blobs)))
            self._blobs[name] = blob
            self.used_bytes += len(blob)

    def touch(self, names: Sequence[str]) -> None:
        with self._lock:
            for name in reversed(names):
                if name in self._blobs:
                    self._blobs.move_to_end(name)

    def drop(self, name: str) -> None:
        with self._lock:
            self.used_bytes -= len(self._blobs.pop(name, b""))

    def close(self) -> None:
        with self._lock:
            self._blobs.clear()
            self.used_bytes = 0
