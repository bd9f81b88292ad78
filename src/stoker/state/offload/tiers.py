"""Treats RAM and the outer store as one: reads take the fastest valid copy, and writes go to RAM first."""

import math
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from stoker.hardware.threads import DaemonExecutor
from stoker.state.offload.codec import BadEntryError, Codec, EntryInfo, NewerEntryError
from stoker.state.offload.faults import Faults
from stoker.state.offload.slabs import PinnedPayload
from stoker.state.offload.staging import InFlightLimit
from stoker.state.offload.stores.base import Blob, Store
from stoker.state.offload.stores.guard import GuardedStore, StoreError
from stoker.state.offload.stores.memory import MemoryStore

_MAX_BACKLOG = 64  # prefixes that wait to be written back to the outer store; they hold only names
_CLOSING_SECONDS = 60


class Tiers:
    """The stores that are in use, with counters of their traffic. It is thread-safe."""

    def __init__(self, codec: Codec, host: MemoryStore | None, outer: Store | None, faults: Faults) -> None:
        self.codec = codec
        self.faults = faults
        self._host = host
        self.outer = outer and GuardedStore(outer, faults)
        self.stores: list[Store] = [store for store in (host, self.outer) if store]  # the fastest first
        self.read_bytes: Counter[str] = Counter()  # by tier
        self.written_bytes: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._writer, self._backlog = DaemonExecutor("kv-write"), InFlightLimit(_MAX_BACKLOG)
        self._closes_at = math.inf

    def depths(self, infos: Sequence[EntryInfo]) -> list[int | None]:
        """For each entry, the index of the fastest store that has it."""
        names = list(map(self.codec.name, infos))
        found: dict[str, int] = {}
        for depth, store in enumerate(self.stores):
            if asked := [name for name in names if name not in found]:
                found |= {name: depth for name, has in zip(asked, store.has(asked), strict=True) if has}
        return list(map(found.get, names))

    def read_pinned(self, info: EntryInfo) -> PinnedPayload | None:
        """Returns an entry's payload if it is pinned in RAM. That has never left this process, so it is not checked."""
        if not self._host or not (payload := self._host.get_pinned(self.codec.name(info))):
            return None
        self._count(self.read_bytes, self._host, info.nbytes)
        return payload

    def read(self, info: EntryInfo) -> np.ndarray | None:
        """Returns an entry's checked payload, or None. A damaged copy is dropped, so that the next save replaces it."""
        name, problem = self.codec.name(info), None
        for store in self.stores:
            if (blob := store.get(name)) is None:
                continue
            try:
                payload = self.codec.open(info, blob)
            except BadEntryError as error:
                self.faults.report(problem := f"The KV entry {name} in {store.location} {error}")
                if not isinstance(error, NewerEntryError):
                    store.drop(name)
            else:
                self._count(self.read_bytes, store, len(blob))
                return payload
        if not problem and not info.kind.is_mtp:  # context that was saved without a head has no such entry
            self.faults.report(f"The KV entry {name} has gone from {self.stores[-1].location}")
        return None

    def store_for(self, nbytes: int) -> Store:
        """The fastest store that can hold `nbytes`, or else the largest."""
        return max(self.stores, key=lambda store: min(nbytes, store.capacity_bytes))

    def write(self, store: Store, name: str, blob: Blob) -> None:
        store.put(name, blob)
        self._count(self.written_bytes, store, len(blob))

    def write_back(self, store: Store, infos: Sequence[EntryInfo]) -> None:
        """Queues a copy of these entries, in order, from `store` to the outer store. Entries it has are skipped."""
        if self.outer and store is not self.outer and self._backlog.take():
            by_name = {self.codec.name(info): info for info in prefix_that_fits(infos, self.outer)}
            self._writer.submit(self._copy, store, self.outer, by_name)

    def flush(self) -> None:
        self._writer.submit(lambda: None).result()

    def close(self) -> None:
        """Waits up to _CLOSING_SECONDS for the backlog to be written, and closes the stores."""
        self._closes_at = time.monotonic() + _CLOSING_SECONDS
        self._writer.shutdown()
        for store in self.stores:
            store.close()

    def _copy(self, source: Store, target: Store, infos: Mapping[str, EntryInfo]) -> None:
        names = list(infos)
        try:
            for name in missing_names(target, names):
                if time.monotonic() > self._closes_at:
                    break
                if (blob := source.get(name)) is not None:
                    self.write(target, name, blob)
                elif not infos[name].kind.is_mtp:  # the entries after it would be of no use
                    break
        except StoreError:
            pass  # `GuardedStore` has reported it
        finally:
            target.touch(names)
            self._backlog.give_back()

    def _count(self, counter: Counter[str], store: Store, nbytes: int) -> None:
        with self._lock:
            counter[store.tier] += nbytes


def prefix_that_fits(infos: Sequence[EntryInfo], store: Store) -> Sequence[EntryInfo]:
    """The leading entries that fit in the store. A prefix's tail would be useless without its head."""
    return infos[: int((np.cumsum([info.nbytes for info in infos]) <= store.capacity_bytes).sum())]


def missing_names(store: Store, names: Sequence[str]) -> list[str]:
    """The names that the store lacks. The others are touched, so that making room does not evict them."""
    store.touch(names)
    return [name for name, has in zip(names, store.has(names), strict=True) if not has]
