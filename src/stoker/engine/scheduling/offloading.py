"""The scheduler's side of saved context: what to save and load, and which pages are held meanwhile. Host data only.

A load fills the device's prefix cache while its request waits, and the request then finds the prefix there like any
other. So a load that fails, or whose request has left, needs no undoing.
"""

import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from stoker.engine.request import Request
from stoker.kernels.ops import PAGE_TOKENS
from stoker.state.offload.completion import Transfer
from stoker.state.offload.connector import Connector
from stoker.state.offload.policy import LoadPolicy, aligned
from stoker.state.offload.worker import StoredPrefix
from stoker.state.pages import PageAllocator, key_at
from stoker.state.pool import StatePool

_GRACE_SECONDS = 5  # how long a save that goes straight to an outer store may still take once its pages are needed


@dataclass
class _Progress:
    """One request's saves and loads, in tokens."""

    loadable: int  # a load has failed beyond this, so no more is tried
    loaded: int = 0
    saved: int = 0  # the prefix whose save has been queued since the request was last admitted
    search: Future[StoredPrefix] | None = None  # for its longest saved prefix


@dataclass(frozen=True)
class _Load:
    request: Request
    transfer: Transfer
    found: StoredPrefix
    resident_tokens: int


class Offloading:
    def __init__(
        self, connector: Connector, pool: StatePool, pages: PageAllocator, rows: PageAllocator, policy: LoadPolicy
    ) -> None:
        self.connector = connector
        self.policy = policy
        self.hit_tokens: Counter[str] = Counter()  # by tier
        self._pool = pool
        self._pages = pages
        self._rows = rows
        self._progress: WeakKeyDictionary[Request, _Progress] = WeakKeyDictionary()
        self._queued: list[Transfer] = []
        self._held_rows: dict[Transfer, list[int]] = {}  # every unfinished transfer, with its snapshots' rows
        self._load: _Load | None = None  # one runs at a time, so that it has all the reader threads

    @property
    def busy(self) -> bool:
        return bool(self._held_rows)

    def save(self, request: Request, snapshot_positions: Sequence[int], is_leaving: bool) -> None:
        """Queues a save of new KV. Recurrent and windowed models save up to their last snapshot."""
        progress, rows = self._progress_of(request), {}
        end = aligned(min(request.num_computed, len(request.page_keys) * PAGE_TOKENS))
        if self._pool.state_layout.needs_snapshots:
            new = [at for at in (*snapshot_positions, end * is_leaving) if progress.saved < at <= end]
            rows = {at: row for at in new for row in self._rows.match([key_at(request.page_keys, at)])}
            end = max(rows, default=0)
        if end > progress.saved:
            progress.saved, count = end, end // PAGE_TOKENS
            self.queue_save(request.page_keys[:count], request.pages[:count], rows)
        if is_leaving:
            progress.saved = 0

    def queue_save(self, keys: list[bytes], pages: list[int], snapshot_rows: dict[int, int]) -> None:
        """Queues a save, which holds its pages and its snapshots' rows (by position) even if the request leaves."""
        snapshots = {position: self._pool.snapshot_extents(row) for position, row in snapshot_rows.items()}
        self._pages.acquire(pages, 0)
        self._queue(Transfer(False, keys, pages, snapshots), self._rows.acquire(list(snapshot_rows.values()), 0))

    def is_loading(self, request: Request) -> bool:
        return self._load is not None and self._load.request is request

    def loaded_tokens(self, request: Request) -> int:
        return self._progress_of(request).loaded

    def should_wait(self, request: Request, resident_pages: list[int], resident_tokens: int) -> bool:
        """Whether a request that has room should first wait for a search or a load. This starts them.

        The device has the `resident_pages` of its prefix, and could resume after `resident_tokens`.
        """
        progress = self._progress_of(request)
        loadable = aligned(min(progress.loadable, request.length - 1))
        if loadable <= resident_tokens or request.scores_prompt:
            return False
        if not progress.search:
            keys = request.page_keys[: loadable // PAGE_TOKENS]
            progress.search = self.connector.find(keys, min(len(keys), len(resident_pages)), resident_tokens)
        if not progress.search.done():
            return True
        found = progress.search.result()
        gain = found.tokens - resident_tokens
        if gain <= 0 or not self.policy.should_load(found.tier, found.nbytes, gain):
            return False
        if not self._load:
            self._queue_load(request, found, resident_pages[: found.tokens // PAGE_TOKENS], resident_tokens)
        return True

    def cancel_load(self, request: Request) -> None:
        """Call it when the request stops waiting."""
        self._progress_of(request).search = None
        if self._load and self._load.request is request:
            self._load.transfer.deadline = 0

    def hurry_saves(self) -> None:
        """Brings the saves' deadlines forward, because a request waits for memory that they may hold."""
        for transfer in self._held_rows:
            if not transfer.is_load:
                transfer.deadline = min(transfer.deadline, time.monotonic() + _GRACE_SECONDS)

    def take_queued(self) -> list[Transfer]:
        """Returns the transfers to `start` once the steps that have been launched so far have ended."""
        queued, self._queued = self._queued, []
        return queued

    def start(self, transfers: Sequence[Transfer]) -> None:
        self.connector.start(transfers)

    def wait(self, seconds: float) -> None:
        """Waits until a transfer or a search has finished."""
        self.connector.completions.wait(seconds)

    def drop_queued(self) -> None:
        for transfer in self.take_queued():
            self._finish(transfer, False)

    def collect_finished(self) -> None:
        record = self.connector.completions.take()
        for transfer in (*record.saved, *record.loaded):
            self._finish(transfer, True)
        for transfer in (*record.failed_saves, *record.failed_loads):
            self._finish(transfer, False)

    def close(self) -> None:
        if self._load:
            self._load.transfer.deadline = 0
        self.hurry_saves()
        self.connector.close()
        del self._pool  # `LLM.status` keeps the scheduler, and so this, after the engine's memory has been freed

    def _progress_of(self, request: Request) -> _Progress:
        return self._progress.setdefault(request, _Progress(loadable=request.max_len))

    def _queue(self, transfer: Transfer, rows: list[int] | None) -> None:
        assert rows is not None
        self._held_rows[transfer] = rows
        self._queued.append(transfer)

    def _queue_load(
        self, request: Request, found: StoredPrefix, resident_pages: list[int], resident_tokens: int
    ) -> None:
        count = found.tokens // PAGE_TOKENS
        pages = self._pages.acquire(resident_pages, count - len(resident_pages))
        rows = self._rows.acquire((), int(self._pool.state_layout.needs_snapshots))
        assert pages is not None and rows is not None, "the request had no room"
        snapshots = {found.tokens: self._pool.blank_snapshot(rows[0], found.tokens)} if rows else {}
        patience = self.policy.patience_seconds(found.tokens - resident_tokens)
        transfer = Transfer(True, request.page_keys[:count], pages, snapshots, len(resident_pages), patience)
        self._load = _Load(request, transfer, found, resident_tokens)
        self._queue(transfer, rows)

    def _finish(self, transfer: Transfer, succeeded: bool) -> None:
        rows = self._held_rows.pop(transfer)
        if self._load and self._load.transfer is transfer:
            self._publish_loaded(self._load, rows, succeeded)
            self._load = None
        self._pages.release(transfer.pages)
        self._rows.release(rows)

    def _publish_loaded(self, load: _Load, rows: list[int], succeeded: bool) -> None:
        """Adds what has arrived to the prefix cache. After a failure, the request may still find a shorter prefix."""
        progress, transfer, found = self._progress_of(load.request), load.transfer, load.found
        for index in range(transfer.resident_pages, transfer.reached // PAGE_TOKENS):
            self._pages.publish(transfer.pages[index], transfer.keys[index])
        for row in rows if succeeded else ():
            self._rows.publish(row, transfer.keys[-1])
        gain = max(0, transfer.reached - load.resident_tokens) if succeeded or not rows else 0
        self.hit_tokens[found.tier] += gain
        progress.loaded += gain
        progress.search = None
        if succeeded:
            self.policy.loads[found.tier].add(found.nbytes, transfer.seconds)
        else:
            progress.loadable = transfer.reached
