"""Transfers, and the queue through which worker threads tell the scheduler that they have finished."""

import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from stoker.state.pool import Extent


@dataclass(eq=False)
class Transfer:
    """A prefix of whole chunks to save or to load. Its pages and snapshots are held until it is reported."""

    is_load: bool
    keys: Sequence[bytes]  # one for each page
    pages: Sequence[int]
    snapshots: Mapping[int, Sequence[Extent]]  # where each snapshot is on the device, by its position
    resident_pages: int = 0  # leading pages that the device already has, which a load leaves alone
    patience_seconds: float = math.inf  # a load is given up this long after it starts
    deadline: float = math.inf  # by `time.monotonic`; the scheduler may bring it forward

    # A load's results:
    reached: int = 0  # tokens whose pages are on the device
    seconds: float = 0.0


@dataclass
class FinishedTransfers:
    saved: list[Transfer] = field(
        default_factory=list
    )  # including saves that were skipped because too many were running
    failed_saves: list[Transfer] = field(default_factory=list)
    loaded: list[Transfer] = field(default_factory=list)
    failed_loads: list[Transfer] = field(default_factory=list)


class Completions:
    """Collects finished transfers. Any thread may report one, and exactly one call of `take` returns it."""

    def __init__(self) -> None:
        self._finished = FinishedTransfers()
        self._lock = threading.Lock()
        self._has_news = threading.Event()
        self.wake, self.wait = self._has_news.set, self._has_news.wait

    def report(self, transfer: Transfer, succeeded: bool) -> None:
        with self._lock:
            if transfer.is_load:
                (self._finished.loaded if succeeded else self._finished.failed_loads).append(transfer)
            else:
                (self._finished.saved if succeeded else self._finished.failed_saves).append(transfer)
            self._has_news.set()

    def take(self) -> FinishedTransfers:
        with self._lock:
            self._has_news.clear()
            finished, self._finished = self._finished, FinishedTransfers()
        return finished
