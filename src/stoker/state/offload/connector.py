"""The scheduler's interface to saved context. One thread calls it, and no call waits for a store or the device."""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from typing import Any

from stoker.hardware.arena import Arena
from stoker.hardware.cores import default_threads
from stoker.hardware.device import Device
from stoker.hardware.threads import DaemonExecutor
from stoker.kernels.interface import Kernels
from stoker.state.layout import StateLayout
from stoker.state.offload.completion import Completions, Transfer
from stoker.state.offload.in_place import InPlaceMover
from stoker.state.offload.mover import Mover
from stoker.state.offload.staging import LOAD_THREADS, MAX_SAVES, InFlightLimit, StagingPool
from stoker.state.offload.tiers import Tiers
from stoker.state.offload.worker import StoredPrefix, TransferWorker


class Connector:
    """Runs saves, loads and searches on separate threads. Saves and loads have their own streams and buffers too."""

    def __init__(self, device: Device, kernels: Kernels, arena: Arena, state_layout: StateLayout, tiers: Tiers) -> None:
        self.tiers = tiers
        self.completions = Completions()
        self.save_limit = InFlightLimit(MAX_SAVES)
        self._worker = TransferWorker(state_layout, tiers)
        readers = min(LOAD_THREADS, max(2, default_threads(beside_gpu=False)))
        self._save_mover = Mover(device, kernels, arena.memory, StagingPool(device, 1))
        self._load_mover = Mover(device, kernels, arena.memory, StagingPool(device, readers))
        self._in_place_mover = InPlaceMover(device, kernels, arena.memory)
        self._saves = DaemonExecutor("kv-save", 1, device.new_stream())
        self._loads = DaemonExecutor("kv-load", 1, device.new_stream())
        self._readers = DaemonExecutor("kv-read", readers, device.new_stream())
        self._searches = DaemonExecutor("kv-find")

    def find(self, keys: Sequence[bytes], resident_pages: int, resident_tokens: int) -> Future[StoredPrefix]:
        """Starts a search for a stored prefix. With no outer store to ask, the future is already done."""
        if self.tiers.outer:
            future = self._searches.submit(self._worker.find, keys, resident_pages, resident_tokens)
            future.add_done_callback(lambda _: self.completions.wake())
        else:
            future = Future()
            future.set_result(self._worker.find(keys, resident_pages, resident_tokens))
        return future

    def start(self, transfers: Iterable[Transfer]) -> None:
        """Starts transfers, each of which is later reported once to `completions`.

        The device must have finished every step that had been launched when they were created.
        """
        for transfer in transfers:
            if transfer.is_load:
                self._loads.submit(self._load, transfer)
            elif self.save_limit.take():
                self._saves.submit(self._save, transfer)
            else:
                self.completions.report(transfer, True)

    def close(self) -> None:
        """Waits for the transfers, and then releases the device's memory. The counters can still be read."""
        self._searches.shutdown(wait=False)
        for executor in (self._loads, self._readers, self._saves):
            executor.shutdown()
        self.tiers.close()
        del self._save_mover, self._load_mover, self._in_place_mover

    def _save(self, transfer: Transfer) -> None:
        succeeded = self._attempt(self._worker.save, transfer, self._save_mover)
        self.save_limit.give_back()
        self.completions.report(transfer, succeeded)

    def _load(self, transfer: Transfer) -> None:
        began = time.monotonic()
        transfer.deadline = min(transfer.deadline, began + transfer.patience_seconds)
        succeeded = self._attempt(self._worker.load, transfer, self._in_place_mover, self._load_mover, self._on_readers)
        transfer.seconds = time.monotonic() - began
        self.completions.report(transfer, succeeded)

    def _on_readers(self, work: Callable[[Any], None], items: Iterable[Any]) -> list[None]:
        """A parallel map that waits for every item even if one fails, since the others still write to the pages."""
        return [future.result() for future in wait([self._readers.submit(work, item) for item in items]).done]

    def _attempt(self, work: Callable[..., bool], *arguments: object) -> bool:
        try:
            return work(*arguments)
        except Exception as error:  # such as a lack of memory; the transfer must be reported to free its pages
            self.tiers.faults.report(f"A transfer of context has failed ({error!r})")
            return False
