"""The stores as one: a read takes the fastest sound copy, and a write goes to RAM first and then on."""

import math
import threading
import time
from collections import Counter
from collections.abc import Sequence

import numpy as np

from stoker.hardware.threads import DaemonExecutor
from stoker.state.offload.codec import BadEntryError, Codec, EntryInfo, NewerEntryError
from stoker.state.offload.faults import Faults
from stoker.state.offload.staging import InFlightLimit
from stoker.state.offload.stores.base import Blob, Store
from stoker.state.offload.stores.guard import GuardedStore, StoreError

_MAX_BACKLOG = 64  # prefixes that wait to be written on. They hold only names
_CLOSING_SECONDS = 60


class Tiers:
    """Any thread may call it."""

    def __init__(self, codec: Codec, host: Store | None, outer: Store | None, faults: Faults) -> None:
        self.codec = codec
        self.faults = faults
        self.outer = outer and GuardedStore(outer, faults)
        self.stores: list[Store] = [store for store in (host, self.outer) if store]  # the fastest first
        self.read_bytes: Counter[str] = Counter()  # by tier
        self.written_bytes: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._writer, self._backlog = DaemonExecutor("kv-write"), InFlightLimit(_MAX_BACKLOG)
        self._closes_at = math.inf

    def depths(self, labels: Sequence[EntryInfo]) -> list[int | None]:
        """For each entry, the index of the fastest store that has it."""
        names = list(map(self.codec.name, labels))
        found: dict[str, int] = {}
        for depth, store in enumerate(self.stores):
            if asked := [name for name in names if name not in found]:
                found |= {name: depth for name, has in zip(asked, store.has(asked), strict=True) if has}
        return list(map(found.get, names))

    def read(self, label: EntryInfo) -> np.ndarray | None:
        """A checked payload. A damaged copy is dropped, so that the next save replaces it."""
        name, problem = self.codec.name(label), None
        for store in self.stores:
            if (blob := store.get(name)) is None:
                continue
            try:
                payload = self.codec.open(label, blob)
            except BadEntryError as error:
                self.faults.report(problem := f"The KV entry {name} in {store.location} {error}")
                if not isinstance(error, NewerEntryError):
                    store.drop(name)
            else:
                self._count(self.read_bytes, store, blob)
                return payload
        if not problem:
            self.faults.report(f"The KV entry {name} has gone from {self.stores[-1].location}")
        return None

    def first_for(self, nbytes: int) -> Store:
        """The fastest store that can hold so much, or else the largest."""
        return max(self.stores, key=lambda store: min(nbytes, store.capacity_bytes))

    def write(self, store: Store, name: str, blob: Blob) -> None:
        store.put(name, blob)
        self._count(self.written_bytes, store, blob)

    def write_on(self, store: Store, labels: Sequence[EntryInfo]) -> None:
        """Later copies to the outer store, in order, those of `store`'s entries that it lacks."""
        if self.outer and store is not self.outer and self._backlog.take():
            names = list(map(self.codec.name, fitting(labels, self.outer)))
            self._writer.submit(self._copy, store, self.outer, names)

    def flush(self) -> None:
        self._writer.submit(lambda: None).result()

    def close(self) -> None:
        """Waits for the backlog, within a limit."""
        self._closes_at = time.monotonic() + _CLOSING_SECONDS
        self._writer.shutdown()
        for store in self.stores:
            store.close()

    def _copy(self, source: Store, target: Store, names: list[str]) -> None:
        try:
            for name in lacking(target, names):
                if time.monotonic() > self._closes_at or (blob := source.get(name)) is None:
                    break
                self.write(target, name, blob)
        except StoreError:
            pass  # the guard has reported it
        finally:
            target.touch(names)
            self._backlog.give_back()

    def _count(self, counter: Counter[str], store: Store, blob: Blob) -> None:
        with self._lock:
            counter[store.tier] += len(blob)


def fitting(labels: Sequence[EntryInfo], store: Store) -> Sequence[EntryInfo]:
    """The first ones, since a prefix's tail is of no use without its head."""
    return labels[: int((np.cumsum([label.nbytes for label in labels]) <= store.capacity_bytes).sum())]


def lacking(store: Store, names: Sequence[str]) -> list[str]:
    """It also touches the others, which making room for these must not evict."""
    store.touch(names)
    return [name for name, has in zip(names, store.has(names), strict=True) if not has]
