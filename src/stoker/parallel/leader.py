"""Rank 0's hold on the others: it starts them, asks things of them, and stops them all if one dies or hangs."""

import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import torch

from stoker.checkpoint.shard import Shard
from stoker.engine.batch import Orders
from stoker.errors import EngineError, StokerError
from stoker.hardware.collectives import NO_COLLECTIVES, Collectives
from stoker.hardware.device import Device
from stoker.hardware.pauses import wait_while_running
from stoker.parallel.rendezvous import BEAT_SECONDS, SOCKET, Line, folder_through_torchrun, torchrun_rank

_SILENT_BEATS = 8
_CLOSING_SECONDS = 90  # a rank's last saves may take 60
_EXIT_SECONDS = 5


class Team:
    """The `Seat` of rank 0. Any thread may ask."""

    def __init__(self, ranks: int) -> None:
        self.shard = Shard(0, ranks)
        self.failure: str | None = None
        self._on_failure: Callable[[str], None] | None = None
        self._collectives = NO_COLLECTIVES
        self._heartbeats = [0] * ranks
        self._lines: dict[int, Line] = {}
        self._pids: dict[int, int] = {}
        self._asked: dict[tuple[int, int], Future[Any]] = {}  # by rank and number
        self._numbers, self._lock, self._over = itertools.count(), threading.Lock(), threading.Event()
        is_started = torchrun_rank(ranks) is not None
        self._temporary = TemporaryDirectory(prefix="stoker-", ignore_cleanup_errors=True)
        self._folder = Path(self._temporary.name)
        self._listener = socket.create_server(str(self._folder / SOCKET), family=socket.AF_UNIX)
        self._children = {} if is_started else {rank: _start(self._folder, rank) for rank in range(1, ranks)}
        if is_started:
            folder_through_torchrun(self._folder)

    def assemble(self, job: object) -> None:
        """Waits for the others, and tells them what to load."""
        self._listener.settimeout(BEAT_SECONDS)
        while len(self._lines) < self.shard.ranks - 1:
            if ended := [rank for rank, child in self._children.items() if child.poll() is not None]:
                raise StokerError(f"Rank {ended[0]} {self._how_it_ended(ended[0])} as it started.")
            with suppress(TimeoutError):
                line = Line(Connection(self._listener.accept()[0].detach()))
                rank, self._pids[rank] = line.receive()
                self._lines[rank] = line
        threading.Thread(target=self._watch, name="stoker-ranks", daemon=True).start()
        self.tell("load", job)

    def gather(self, value: Any) -> list[Any]:
        try:
            values = [value, *(answer.result() for answer in self.ask("offer"))]
        except EngineError as error:
            raise StokerError(str(error)) from None
        self.tell("gathered", values)
        return values

    def join(self, device: Device) -> Collectives:
        self.gather(None)
        self._collectives = Collectives.join(device, 0, self.shard.ranks, self._folder)
        return self._collectives

    def watch(self, on_failure: Callable[[str], None]) -> None:
        """From now on silence is a failure too. While a rank loads, one call may keep its interpreter for long."""
        self._on_failure = on_failure
        if self.failure:
            on_failure(self.failure)

    def heartbeat(self) -> int:
        """A number that changes as any other rank advances within its step."""
        return sum(self._heartbeats)

    def tell(self, method: str, *arguments: Any, number: int | None = None) -> None:
        for line in self._lines.values():
            with suppress(OSError):  # the watch reports it
                line.send(number, method, arguments)

    def ask(self, method: str, *arguments: Any) -> list[Future[Any]]:
        """Each rank's answer, or an `EngineError`."""
        answers: dict[int, Future[Any]] = {rank: Future() for rank in sorted(self._lines)}
        with self._lock:
            number = next(self._numbers)
            self._asked |= {(rank, number): answer for rank, answer in answers.items()}
        self.tell(method, *arguments, number=number)
        if self._over.is_set():
            self._give_up()
        return list(answers.values())

    @contextmanager
    def step(self, orders: Orders) -> Iterator[Callable[[torch.Event | None], "JointMark"]]:
        """Rank 0 runs the same step inside. If that breaks off, the ranks can never be in step again."""
        answers = self.ask("step", orders)
        try:
            yield lambda own: JointMark(self, own, answers)
        except Exception as error:
            self._over.wait(2 * BEAT_SECONDS)  # the watch may know the cause
            raise EngineError(self.fail(f"A step of the ranks has failed: {error!r}.")) from None

    def fail(self, reason: str) -> str:
        """Returns the first reason that was given."""
        with self._lock:
            is_first, self.failure = not self._over.is_set(), self.failure or reason
            self._over.set()
        if is_first:
            if self._on_failure:
                self._on_failure(reason)
            self._kill()
            self._collectives.abort()
        self._give_up()
        return self.failure

    def close(self) -> None:
        """Lets ranks that have served finish their saves. No process is left when it returns."""
        is_orderly = self._on_failure and not self._over.is_set()
        if is_orderly:
            answers = self.ask("close")
            wait_while_running(lambda seconds: not futures.wait(answers, seconds).not_done, _CLOSING_SECONDS)
        self._on_failure = None
        self._over.set()
        if is_orderly:
            self.tell("leave")
            for child in self._children.values():
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_EXIT_SECONDS)
        if self._children or not is_orderly:
            self._kill()
        self._give_up()
        self._collectives.abort()
        self._collectives = NO_COLLECTIVES
        self._listener.close()
        self._temporary.cleanup()

    def _watch(self) -> None:
        """A pause of its own counts as one beat, so that a suspended machine does not look like silent ranks."""
        ranks = {line.connection: rank for rank, line in self._lines.items()}
        silent, counted = dict.fromkeys(self._lines, 0), time.monotonic()
        while not self._over.is_set():
            for connection in wait(ranks, BEAT_SECONDS):
                silent[rank := ranks[cast(Connection, connection)]] = 0
                self._hear(rank)
            if self._on_failure and time.monotonic() - counted >= BEAT_SECONDS:
                silent, counted = {rank: beats + 1 for rank, beats in silent.items()}, time.monotonic()
                if silent[rank := max(silent, key=silent.__getitem__)] > _SILENT_BEATS:
                    self.fail(f"Rank {rank} has not answered for {_SILENT_BEATS * BEAT_SECONDS:g} s.")

    def _hear(self, rank: int) -> None:
        try:
            kind, *rest = self._lines[rank].receive()
        except (EOFError, OSError):
            self.fail(f"Rank {rank} {self._how_it_ended(rank)}.")
            return
        if kind == "failed":
            self.fail(self._find_killed() or f"Rank {rank}: {rest[0]}")
        elif kind == "alive":
            self._heartbeats[rank] = rest[0]
        elif kind == "answer":
            with self._lock:
                answer = self._asked.pop((rank, rest[0]), None)
            if answer:
                answer.set_result(rest[1])

    def _find_killed(self) -> str | None:
        """Such a rank breaks the others' collectives at once, but is seen to end only when its GPU has let go."""
        deadline = time.monotonic() + BEAT_SECONDS
        while self._children and time.monotonic() < deadline:
            if killed := [rank for rank, child in self._children.items() if (child.poll() or 0) < 0]:
                return f"Rank {killed[0]} {self._how_it_ended(killed[0])}."
            time.sleep(BEAT_SECONDS / 20)
        return None

    def _how_it_ended(self, rank: int) -> str:
        with suppress(KeyError, subprocess.TimeoutExpired):
            code = self._children[rank].wait(BEAT_SECONDS)
            if code == -signal.SIGKILL:
                return "was killed, perhaps for lack of memory"
            return f"ended with {signal.strsignal(-code) if code < 0 else f'status {code}'}"
        return "has ended"

    def _give_up(self) -> None:
        with self._lock:
            asked, self._asked = self._asked, {}
        for answer in asked.values():
            answer.set_exception(EngineError(self.failure or "The model has been closed."))

    def _kill(self) -> None:
        for child in self._children.values():
            child.kill()
            with suppress(subprocess.TimeoutExpired):  # a driver may hold on to it
                child.wait(_EXIT_SECONDS)
        while not self._children and self._pids:
            with suppress(ProcessLookupError, KeyError):
                os.kill(self._pids.popitem()[1], signal.SIGKILL)


@dataclass(frozen=True)
class JointMark:
    """As an event, for a step on all ranks. No token is committed before each has vouched for its part."""

    team: Team
    own: torch.Event | None
    answers: Sequence[Future[Any]]

    def query(self) -> bool:
        return all(answer.done() for answer in self.answers) and (self.own is None or self.own.query())

    def synchronize(self) -> None:
        for answer in self.answers:
            answer.result()
        if self.own:
            self.own.synchronize()
        if self.team.failure:  # an aborted collective ends like any other
            raise EngineError(self.team.failure)


def _start(folder: Path, rank: int) -> subprocess.Popen[bytes]:
    """In a session of its own, so that Ctrl-C reaches rank 0 alone, which stops the others in good order."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "stoker.startup", str(folder), str(rank)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,
    )
