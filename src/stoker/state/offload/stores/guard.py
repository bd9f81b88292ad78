"""Keeps a store that is slow, full or gone from costing more than a recompute."""

import time
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from typing import Any

from stoker.hardware.pauses import wait_while_running
from stoker.hardware.threads import DaemonExecutor
from stoker.state.offload.faults import Faults
from stoker.state.offload.staging import LOAD_THREADS
from stoker.state.offload.stores.base import Blob, Store

CALL_SECONDS = 5.0
REST_SECONDS = 30.0
_SLOWEST_BYTES_PER_S = 20e6  # a large entry gets that much longer to be written


class StoreError(Exception):
    """A call to a store failed, or was skipped after an earlier failure. The fault is already reported."""


class GuardedStore:
    """Wraps a store with timeouts and a circuit breaker: after a failure, it is left alone for REST_SECONDS.

    Meanwhile it looks empty. Only `put` raises. A failed write stops only writes, since a full disk can still be read.
    """

    def __init__(self, store: Store, faults: Faults) -> None:
        self.tier, self.location = store.tier, store.location
        self._store = store
        self._faults = faults
        self._executors = {"read": DaemonExecutor("kv-get", LOAD_THREADS + 2), "written": DaemonExecutor("kv-put", 3)}
        self._rests_until = dict.fromkeys(self._executors, 0.0)

    @property
    def capacity_bytes(self) -> float:
        return self._store.capacity_bytes

    @property
    def used_bytes(self) -> int | None:
        return self._store.used_bytes

    def has(self, names: Sequence[str]) -> list[bool]:
        with suppress(StoreError):
            return self._call("read", self._store.has, names)
        return [False] * len(names)

    def get(self, name: str) -> Blob | None:
        with suppress(StoreError):
            return self._call("read", self._store.get, name)
        return None

    def put(self, name: str, blob: Blob) -> None:
        self._call("written", self._store.put, name, blob, more_seconds=len(blob) / _SLOWEST_BYTES_PER_S)

    def touch(self, names: Sequence[str]) -> None:
        with suppress(StoreError):
            self._call("written", self._store.touch, names)

    def drop(self, name: str) -> None:
        with suppress(StoreError):
            self._call("written", self._store.drop, name)

    def close(self) -> None:
        with suppress(StoreError):
            self._call("read", self._store.close)
        for executor in self._executors.values():
            executor.shutdown(wait=False)

    def _call(self, verb: str, function: Callable[..., Any], *arguments: object, more_seconds: float = 0) -> Any:
        if time.monotonic() < max(self._rests_until[verb], self._rests_until["read"]):
            raise StoreError
        future = self._executors[verb].submit(function, *arguments)
        try:
            wait_while_running(lambda seconds: futures.wait([future], seconds).done, CALL_SECONDS + more_seconds)
            return future.result(0)
        except Exception as error:  # each store has errors of its own
            future.cancel()
            self._rests_until[verb] = time.monotonic() + REST_SECONDS
            self._faults.report(f"{self.location} cannot be {verb} ({str(error) or 'it takes too long'})")
            raise StoreError from error
