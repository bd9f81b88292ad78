"""Transfers, and how their ends get from the workers' threads to the scheduler."""

import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from stoker.state.pool import Extent


@dataclass(eq=False)
class Transfer:
    """A prefix of whole chunks to save or to load. Its pages and checkpoints are held until it is reported."""

    is_load: bool
    keys: Sequence[bytes]  # one for each page
    pages: Sequence[int]
    snapshots: Mapping[int, Sequence[Extent]]  # by their places, in tokens
    resident_pages: int = 0  # that a load leaves alone
    patience_seconds: float = math.inf  # for a load, from its start
    deadline: float = math.inf  # by `time.monotonic`; the scheduler may bring it forward

    # A load's results:
    reached: int = 0  # tokens whose pages are on the device
    seconds: float = 0.0


@dataclass
class FinishedTransfers:
    saved: list[Transfer] = field(default_factory=list)  # with those that were refused
    failed_saves: list[Transfer] = field(default_factory=list)
    loaded: list[Transfer] = field(default_factory=list)
    failed_loads: list[Transfer] = field(default_factory=list)


class Completions:
    """Any thread reports, and one takes. Each report is in exactly one record."""

    def __init__(self) -> None:
        self._record = FinishedTransfers()
        self._lock = threading.Lock()
        self._news = threading.Event()
        self.wake, self.wait = self._news.set, self._news.wait

    def report(self, transfer: Transfer, succeeded: bool) -> None:
        with self._lock:
            if transfer.is_load:
                (self._record.loaded if succeeded else self._record.failed_loads).append(transfer)
            else:
                (self._record.saved if succeeded else self._record.failed_saves).append(transfer)
            self._news.set()

    def take(self) -> FinishedTransfers:
        with self._lock:
            self._news.clear()
            record, self._record = self._record, FinishedTransfers()
        return record
