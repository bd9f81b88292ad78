"""A store that keeps entries as opaque bytes in one of LMCache's remote back ends.

LMCache's StorageManager opens and closes the connection, but we call the connection directly. The manager's own puts
return before they are written, and it turns every error into a miss.
"""

import asyncio
import math
import os
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
import xxhash

from stoker.errors import StokerError
from stoker.hardware.threads import DaemonExecutor
from stoker.state.offload.stores.base import Blob
from stoker.state.offload.stores.lmcache_files import KEY_PREFIX, PrivateFiles

_STAGING = "LocalCPUBackend"
_THREADS = 8
_CLOSING_SECONDS = 1


class _Workers(DaemonExecutor, ThreadPoolExecutor):  # type: ignore[misc]
    """A `DaemonExecutor` that passes for a `ThreadPoolExecutor`, the only default executor that asyncio accepts."""


class LmcacheStore:
    tier, capacity_bytes, used_bytes = "lmcache", math.inf, None

    def __init__(self, config_path: Path) -> None:
        self.location = f"LMCache ({config_path})"
        self._dropped: set[str] = set()  # most back ends cannot delete, but all can overwrite
        self._workers = _Workers("lmcache", _THREADS)
        try:
            # Threads that a daemon starts are daemons, so LMCache's will not keep the program from exiting.
            self._manager = self._workers.submit(_start, config_path, self._workers).result()
        except Exception as error:  # a bad config can raise anything
            self._workers.shutdown()
            if isinstance(error, ImportError):
                advice = "Run `pip install '.[lmcache]'` in Stoker's clone."
                raise StokerError(f"--kv-store needs an extra ({error}). {advice}") from None
            reason = getattr(error, "strerror", None) or " ".join(str(error).split()) or type(error).__name__
            raise StokerError(f"--kv-store cannot use the LMCache config {config_path}: {reason}.") from None
        backends = dict(self._manager.storage_backends)
        self._staging = backends.pop(_STAGING)
        connections = [getattr(backend, "connection", None) for backend in backends.values()]
        if len(connections) != 1 or connections[0] is None:
            self.close()
            raise StokerError(
                f"{config_path} must give LMCache one remote back end that it can open, and no local_disk, as in "
                "'remote_url: fs://localhost:0/FOLDER'. Set LMCACHE_LOG_LEVEL=WARNING to see its own reasons."
            )
        self._connection: Any = connections[0]
        connector = self._connection.getWrappedConnector()
        self._files = PrivateFiles(connector) if type(connector).__name__ == "FSConnector" else None

    def has(self, names: Sequence[str]) -> list[bool]:
        async def exist() -> list[bool]:
            return [name not in self._dropped and await self._connection.exists(_key(name)) for name in names]

        return self._wait(exist())

    def get(self, name: str) -> Blob | None:
        if name in self._dropped:
            return None
        if (entry := self._wait(self._connection.get(_key(name)))) is not None:
            return entry.tensor.numpy().reshape(-1).data
        if self.has([name])[0]:  # it is listed but truncated, and would never be saved again
            self.drop(name)
        return None

    def put(self, name: str, blob: Blob) -> None:
        entry = self._staging.allocate(torch.Size([1, 1, 1, len(blob)]), torch.uint8)
        entry.tensor.numpy()[:] = blob
        with self._files.writing(_key(name)) if self._files else nullcontext():
            self._wait(self._connection.put(_key(name), entry))
        self._dropped.discard(name)

    def touch(self, names: Sequence[str]) -> None:
        """Does nothing, since LMCache's remote back ends have no such call."""

    def drop(self, name: str) -> None:
        self._dropped.add(name)
        with suppress(NotImplementedError):
            self._connection.remove_sync(_key(name))

    def close(self) -> None:
        """Every put has been written by now. The wait is short because LMCache's Redis connector deadlocks here."""
        with suppress(TimeoutError):
            self._workers.submit(self._manager.close).result(_CLOSING_SECONDS)
        self._workers.shutdown(wait=False)

    def _wait(self, call: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(call, self._manager.loop).result()


def _key(name: str) -> Any:
    from lmcache.utils import CacheEngineKey

    return CacheEngineKey(KEY_PREFIX + name, 1, 0, xxhash.xxh32_intdigest(name.encode()), torch.uint8)


def _start(config_path: Path, workers: _Workers) -> Any:
    config_path.stat()  # before an import that takes seconds
    os.environ["LMCACHE_TRACK_USAGE"] = "false"
    os.environ.setdefault("LMCACHE_LOG_LEVEL", "CRITICAL")  # it logs each failed call, and URLs with their passwords
    from lmcache.inprocess.v1.config import LMCacheEngineConfig
    from lmcache.inprocess.v1.event_manager import EventManager
    from lmcache.inprocess.v1.metadata import LMCacheMetadata
    from lmcache.inprocess.v1.storage_backend.local_cpu_backend import LocalCPUBackend
    from lmcache.inprocess.v1.storage_backend.storage_manager import StorageManager
    from lmcache.v1.memory_allocators.ad_hoc_memory_allocator import AdHocMemoryAllocator

    config = LMCacheEngineConfig.from_file(str(config_path))
    config.extra_config = (config.extra_config or {}) | {"save_chunk_meta": True}  # which records an entry's length
    config.remote_serde = "naive"  # the others would interpret the bytes as K and V tensors
    # In the scheduler's role, LMCache creates no CUDA stream and no pinned pool.
    metadata = LMCacheMetadata("stoker", 1, 1, 0, 0, torch.uint8, (1, 1, 256, 1, 1), role="scheduler")

    class Manager(StorageManager):
        def create_backends(self) -> Any:
            self.loop.set_default_executor(workers)  # the usual one takes no work once the program begins to exit
            # Allocates plain tensors, which live as long as their views. With a pool, a read could wait for ever.
            self.storage_backends[_STAGING] = LocalCPUBackend(config, metadata, "cpu", None, AdHocMemoryAllocator())
            return super().create_backends()

    return Manager(config, metadata, EventManager())
