"""Saved context with several ranks. Each rank saves its own shard, and rank 0 makes them look like one connector.

Pages and state rows lie at the same offsets on every rank, so one `Transfer` describes the work of all.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import torch

from stoker.errors import EngineError
from stoker.hardware.device import Device
from stoker.hardware.threads import DaemonExecutor
from stoker.parallel.leader import Leader
from stoker.state.offload.codec import EntryInfo
from stoker.state.offload.completion import Completions, FinishedTransfers, Transfer
from stoker.state.offload.connector import Connector
from stoker.state.offload.tiers import Tiers


class Outcome(NamedTuple):
    """How a transfer ended on one rank. The last two are as in `Transfer`."""

    succeeded: bool
    reached: int = 0
    seconds: float = 0.0


class LeaderTiers(Tiers):
    """An entry counts only if every rank has it, and is in the slowest tier that any rank's shard is in."""

    def __init__(self, leader: Leader, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._leader = leader

    def depths(self, entries: Sequence[EntryInfo]) -> list[int | None]:
        replies, own = self._leader.call("depths", entries), super().depths(entries)
        try:
            by_entry = zip(own, *(reply.result() for reply in replies), strict=True)
        except EngineError:  # a rank has failed, which stops the engine
            return [None] * len(entries)
        return [None if None in depths else max(depths) for depths in by_entry]


class LeaderConnector(Connector):
    """Starts each transfer on the followers too."""

    def __init__(self, leader: Leader, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.completions = self._all_ranks = _LeaderCompletions(leader)

    def start(self, transfers: Iterable[Transfer]) -> None:
        super().start(map(self._all_ranks.start_on_followers, transfers))


class _LeaderCompletions(Completions):
    """Reports a transfer once it has ended on all ranks. A load has got only as far as on the least advanced rank."""

    def __init__(self, leader: Leader) -> None:
        super().__init__()
        self._leader, self._ids = leader, itertools.count()
        self._own: dict[Transfer, Future[Outcome]] = {}
        self._sent: dict[Transfer, tuple[int, float]] = {}  # its id, and the deadline that the followers know

    def start_on_followers(self, transfer: Transfer) -> Transfer:
        self._own[transfer], self._sent[transfer] = Future(), (transfer_id := next(self._ids), transfer.deadline)
        outcomes = [self._own[transfer], *self._leader.call("transfer", transfer_id, transfer)]
        unfinished = threading.Semaphore(len(outcomes) - 1)

        def report_if_last(_: object) -> None:
            if not unfinished.acquire(blocking=False):
                self._report_all(transfer, outcomes)

        for outcome in outcomes:
            outcome.add_done_callback(report_if_last)
        return transfer

    def report(self, transfer: Transfer, succeeded: bool) -> None:
        self._own.pop(transfer).set_result(Outcome(succeeded, transfer.reached, transfer.seconds))

    def take(self) -> FinishedTransfers:
        """Also passes on the deadlines that the scheduler has brought forward since the last call."""
        finished = super().take()
        for transfer in (*finished.saved, *finished.failed_saves, *finished.loaded, *finished.failed_loads):
            del self._sent[transfer]
        for transfer, (transfer_id, deadline) in self._sent.items():
            if transfer.deadline < deadline:
                self._sent[transfer] = transfer_id, transfer.deadline
                self._leader.send("set_deadline", transfer_id, transfer.deadline)
        return finished

    def _report_all(self, transfer: Transfer, futures: Sequence[Future[Outcome]]) -> None:
        outcomes = [Outcome(False) if future.exception() else future.result() for future in futures]
        transfer.reached = min(outcome.reached for outcome in outcomes)
        transfer.seconds = max(outcome.seconds for outcome in outcomes)
        super().report(transfer, all(outcome.succeeded for outcome in outcomes))


class FollowerTransfers(Completions):
    """Runs rank 0's searches and transfers on a follower's connector. Rank 0 calls its `methods`."""

    def __init__(self, connector: Connector, device: Device) -> None:
        super().__init__()
        self._connector, self._device = connector, device
        connector.completions = self
        self._starts, self._searches = DaemonExecutor("kv-start", 1, device.make_current), DaemonExecutor("kv-depths")
        self._running: dict[Transfer, tuple[int, Future[Outcome]]] = {}
        self.methods: dict[str, Callable[..., Any]] = {
            "depths": partial(self._searches.submit, connector.tiers.depths),
            "transfer": self._start,
            "set_deadline": self._set_deadline,
        }

    def report(self, transfer: Transfer, succeeded: bool) -> None:
        self._running.pop(transfer)[1].set_result(Outcome(succeeded, transfer.reached, transfer.seconds))

    def close(self) -> None:
        self._starts.shutdown()
        for transfer in list(self._running):
            if transfer.is_load:
                transfer.deadline = 0
        self._connector.close()

    def _start(self, transfer_id: int, transfer: Transfer) -> Future[Outcome]:
        outcome: Future[Outcome] = Future()
        self._running[transfer] = transfer_id, outcome
        self._starts.submit(self._start_after, self._device.record_event(), transfer)
        return outcome

    def _start_after(self, earlier_steps: torch.Event | None, transfer: Transfer) -> None:
        """Rank 0 knows only that its own device has ended the earlier steps."""
        if earlier_steps:
            earlier_steps.synchronize()
        self._connector.start([transfer])

    def _set_deadline(self, transfer_id: int, deadline: float) -> None:
        for transfer, (running_id, _) in list(self._running.items()):
            if running_id == transfer_id:
                transfer.deadline = min(transfer.deadline, deadline)
