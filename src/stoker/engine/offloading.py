"""The scheduler's side of offloading: what to save and to load, and what is held meanwhile. Host data only.

A load fills the device's prefix cache while its request waits, and the request then finds it there like any other. So
a load that fails, or whose request has left, needs no undoing.
"""

import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass

from stoker.engine.request import Request
from stoker.kernels.ops import PAGE_TOKENS
from stoker.state.offload.completion import Transfer
from stoker.state.offload.connector import Connector
from stoker.state.offload.policy import LoadPolicy, aligned
from stoker.state.offload.worker import StoredPrefix
from stoker.state.pages import PageAllocator, key_at
from stoker.state.pool import StatePool

_GRACE_SECONDS = 5  # for a save straight to an outer store, once its pages are needed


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
        self._queued: list[Transfer] = []
        self._held_rows: dict[Transfer, list[int]] = {}  # of every transfer that has not been reported
        self._searches: dict[Request, Future[StoredPrefix]] = {}
        self._load: _Load | None = None  # one at a time, with all the readers

    @property
    def busy(self) -> bool:
        return bool(self._held_rows)

    def save(self, request: Request, is_leaving: bool) -> None:
        """Moves the request's frontier up to what it has computed or, where those are needed, its last checkpoint."""
        end = aligned(min(request.computed, len(request.keys) * PAGE_TOKENS))
        rows = {}
        if self._pool.state_layout.needs_snapshots:
            places = [place for place in (*request.places, end * is_leaving) if request.saved < place <= end]
            rows = {place: row for place in places for row in self._rows.match([key_at(request.keys, place)])}
            end = max(rows, default=0)
        if end > request.saved:
            request.saved, count = end, end // PAGE_TOKENS
            self.queue_save(request.keys[:count], request.pages[:count], rows)

    def queue_save(self, keys: list[bytes], pages: list[int], rows: dict[int, int]) -> None:
        """`rows` are checkpoints by their places. They and the pages stay held, whatever becomes of their request."""
        checkpoints = {place: self._pool.snapshot_extents(row) for place, row in rows.items()}
        self._pages.acquire(pages, 0)
        self._queue(Transfer(False, keys, pages, checkpoints), self._rows.acquire(list(rows.values()), 0))

    def is_loading(self, request: Request) -> bool:
        return self._load is not None and self._load.request is request

    def delays(self, request: Request, resident: list[int], resident_tokens: int) -> bool:
        """Whether a request that has room should wait for a search or a load, which this starts.

        The device has the `resident` pages of its prefix, and can go on from `resident_tokens`.
        """
        most = aligned(min(request.loadable, request.length - 1))
        if most <= resident_tokens or request.scores_prompt:
            return False
        if request not in self._searches:
            count = most // PAGE_TOKENS
            search = self.connector.find(request.keys[:count], min(count, len(resident)), resident_tokens)
            self._searches[request] = search
        if not self._searches[request].done():
            return True
        found = self._searches[request].result()
        gain = found.tokens - resident_tokens
        if gain <= 0 or not self.policy.should_load(found.tier, found.nbytes, gain):
            return False
        if not self._load:
            self._start_load(request, found, resident[: found.tokens // PAGE_TOKENS], resident_tokens)
        return True

    def forget(self, request: Request) -> None:
        """It is no longer waiting."""
        self._searches.pop(request, None)
        if self._load and self._load.request is request:
            self._load.transfer.deadline = 0

    def hurry(self) -> None:
        """Something waits for memory that a save may hold."""
        for transfer in self._held_rows:
            if not transfer.is_load:
                transfer.deadline = min(transfer.deadline, time.monotonic() + _GRACE_SECONDS)

    def take_queued(self) -> list[Transfer]:
        """For `Connector.start`, once the steps launched so far have ended."""
        queued, self._queued = self._queued, []
        return queued

    def drop_queued(self) -> None:
        for transfer in self.take_queued():
            self._finish(transfer, False)

    def collect(self) -> None:
        record = self.connector.completions.take()
        for transfer in (*record.saved, *record.loaded):
            self._finish(transfer, True)
        for transfer in (*record.failed_saves, *record.failed_loads):
            self._finish(transfer, False)

    def close(self) -> None:
        if self._load:
            self._load.transfer.deadline = 0
        self.hurry()
        self.connector.close()
        del self._pool  # the scheduler outlives the engine, for the status

    def _queue(self, transfer: Transfer, rows: list[int] | None) -> None:
        assert rows is not None
        self._held_rows[transfer] = rows
        self._queued.append(transfer)

    def _start_load(self, request: Request, found: StoredPrefix, resident: list[int], resident_tokens: int) -> None:
        count = found.tokens // PAGE_TOKENS
        pages = self._pages.acquire(resident, count - len(resident))
        rows = self._rows.acquire((), int(self._pool.state_layout.needs_snapshots))
        assert pages is not None and rows is not None, "the request had no room"
        checkpoints = {found.tokens: self._pool.blank_snapshot(rows[0], found.tokens)} if rows else {}
        patience = self.policy.patience_seconds(found.tokens - resident_tokens)
        transfer = Transfer(True, request.keys[:count], pages, checkpoints, len(resident), patience)
        self._load = _Load(request, transfer, found, resident_tokens)
        self._queue(transfer, rows)

    def _finish(self, transfer: Transfer, succeeded: bool) -> None:
        rows = self._held_rows.pop(transfer)
        if self._load and self._load.transfer is transfer:
            self._offer(self._load, rows, succeeded)
            self._load = None
        self._pages.release(transfer.pages)
        self._rows.release(rows)

    def _offer(self, load: _Load, rows: list[int], succeeded: bool) -> None:
        """What has arrived joins the prefix cache. After a failure, the request may still find a shorter prefix."""
        request, transfer, found = load.request, load.transfer, load.found
        for index in range(transfer.resident_pages, transfer.reached // PAGE_TOKENS):
            self._pages.publish(transfer.pages[index], transfer.keys[index])
        for row in rows if succeeded else ():
            self._rows.publish(row, transfer.keys[-1])
        gain = max(0, transfer.reached - load.resident_tokens) if succeeded or not rows else 0
        self.hit_tokens[found.tier] += gain
        request.loaded += gain
        if succeeded:
            self.policy.loads[found.tier].add(found.nbytes, transfer.seconds)
        else:
            request.loadable = transfer.reached
        self._searches.pop(request, None)
