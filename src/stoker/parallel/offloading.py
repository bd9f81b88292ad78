"""Saved context with several ranks. Each keeps its own shard, and rank 0 makes them look like one connector.

Pages and rows lie at the same offsets on every rank, so one transfer serves them all.
"""

import itertools
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch

from stoker.errors import EngineError
from stoker.hardware.threads import DaemonExecutor
from stoker.parallel.leader import Team
from stoker.startup.load import Rank
from stoker.state.offload.codec import EntryInfo
from stoker.state.offload.completion import Completions, FinishedTransfers, Transfer
from stoker.state.offload.connector import Connector
from stoker.state.offload.tiers import Tiers

Outcome = tuple[bool, int, float]  # whether it succeeded, and a load's `reached` and `seconds`


class JointTiers(Tiers):
    """An entry counts only where every rank has it, and is as far away as the furthest shard."""

    def __init__(self, team: Team, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._team = team

    def depths(self, labels: Sequence[EntryInfo]) -> list[int | None]:
        answers, own = self._team.ask("depths", labels), super().depths(labels)
        try:
            by_entry = zip(own, *(answer.result() for answer in answers), strict=True)
        except EngineError:  # the team has stopped the engine
            return [None] * len(labels)
        return [None if None in depths else max(depths) for depths in by_entry]


class JointConnector(Connector):
    def __init__(self, rank: Rank, team: Team) -> None:
        super().__init__(*rank.for_connector)
        self.completions = self._joint = _JointCompletions(team)

    def start(self, transfers: Iterable[Transfer]) -> None:
        super().start(map(self._joint.start_others, transfers))


class _JointCompletions(Completions):
    """A transfer is reported when it has ended on all ranks, and has got only as far as on the last of them."""

    def __init__(self, team: Team) -> None:
        super().__init__()
        self._team, self._numbers = team, itertools.count()
        self._own: dict[Transfer, Future[Outcome]] = {}
        self._told: dict[Transfer, tuple[int, float]] = {}  # its number, and the deadline that the others know

    def start_others(self, transfer: Transfer) -> Transfer:
        self._own[transfer], self._told[transfer] = Future(), (number := next(self._numbers), transfer.deadline)
        outcomes = [self._own[transfer], *self._team.ask("transfer", number, transfer)]
        left = threading.Semaphore(len(outcomes) - 1)

        def note(_: object) -> None:
            if not left.acquire(blocking=False):
                self._report_all(transfer, outcomes)

        for outcome in outcomes:
            outcome.add_done_callback(note)
        return transfer

    def report(self, transfer: Transfer, succeeded: bool) -> None:
        self._own.pop(transfer).set_result((succeeded, transfer.reached, transfer.seconds))

    def take(self) -> FinishedTransfers:
        record = super().take()
        for transfer in (*record.saved, *record.failed_saves, *record.loaded, *record.failed_loads):
            del self._told[transfer]
        for transfer, (number, deadline) in self._told.items():
            if transfer.deadline < deadline:
                self._told[transfer] = number, transfer.deadline
                self._team.tell("hurry", number, transfer.deadline)
        return record

    def _report_all(self, transfer: Transfer, outcomes: Sequence[Future[Outcome]]) -> None:
        successes, reached, seconds = zip(
            *((False, 0, 0) if f.exception() else f.result() for f in outcomes), strict=True
        )
        transfer.reached, transfer.seconds = min(reached), max(seconds)
        super().report(transfer, all(successes))


class FollowedContext(Completions):
    """The side of the other ranks."""

    def __init__(self, rank: Rank) -> None:
        super().__init__()
        assert rank.tiers
        self._device = rank.device
        self._connector = Connector(*rank.for_connector)
        self._connector.completions = self
        self._starts, self._searches = (
            DaemonExecutor("kv-start", 1, rank.device.make_current),
            DaemonExecutor("kv-depths"),
        )
        self._running: dict[Transfer, tuple[int, Future[Outcome]]] = {}
        depths = partial(self._searches.submit, rank.tiers.depths)
        self.methods: dict[str, Any] = {"depths": depths, "transfer": self._start, "hurry": self._hurry}

    def report(self, transfer: Transfer, succeeded: bool) -> None:
        self._running.pop(transfer)[1].set_result((succeeded, transfer.reached, transfer.seconds))

    def close(self) -> None:
        self._starts.shutdown()
        for transfer in list(self._running):
            if transfer.is_load:
                transfer.deadline = 0
        self._connector.close()

    def _start(self, number: int, transfer: Transfer) -> Future[Outcome]:
        outcome: Future[Outcome] = Future()
        self._running[transfer] = number, outcome
        self._starts.submit(self._start_after, self._device.record_event(), transfer)
        return outcome

    def _start_after(self, steps: torch.Event | None, transfer: Transfer) -> None:
        """Rank 0 knows only that its own device has ended them."""
        if steps:
            steps.synchronize()
        self._connector.start([transfer])

    def _hurry(self, number: int, deadline: float) -> None:
        for transfer, (its_number, _) in list(self._running.items()):
            if its_number == number:
                transfer.deadline = min(transfer.deadline, deadline)
