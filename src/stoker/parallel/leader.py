"""Rank 0's side: it starts the followers, calls their methods, and stops them all if one dies or hangs.

`torch.multiprocessing` cannot start them, because it imports the user's main module again in each child. Calls use a
socket and not a collective, so that several threads can make them, and so that a follower can say why it failed.
"""

import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from stoker.checkpoint.shard import Shard
from stoker.errors import EngineError, StokerError
from stoker.hardware.collectives import NO_COLLECTIVES, Collectives
from stoker.hardware.device import Device
from stoker.hardware.pauses import wait_while_running
from stoker.parallel.rendezvous import HEARTBEAT_SECONDS, SOCKET, Channel, share_folder_through_torchrun, torchrun_rank

_MAX_MISSED_HEARTBEATS = 8
_CLOSING_SECONDS = 90  # a rank's last saves may take 60
_EXIT_SECONDS = 5


class Leader:
    """The `RankGroup` of rank 0, and the engine's `OtherRanks`. Any thread may make calls."""

    def __init__(self, ranks: int, follower_module: str) -> None:
        """Starts each follower as `python -m follower_module FOLDER RANK`, unless torchrun has started them."""
        self.shard = Shard(0, ranks)
        self.failure: str | None = None
        self._on_failure: Callable[[str], None] | None = None
        self._collectives = NO_COLLECTIVES
        self._heartbeats = [0] * ranks
        self._channels: dict[int, Channel] = {}
        self._pids: dict[int, int] = {}
        self._replies: dict[tuple[int, int], Future[Any]] = {}  # those still awaited, by rank and call id
        self._call_ids, self._lock, self._stopped = itertools.count(), threading.Lock(), threading.Event()
        is_under_torchrun = torchrun_rank(ranks) is not None
        self._temporary = TemporaryDirectory(prefix="stoker-", ignore_cleanup_errors=True)
        self._folder = Path(self._temporary.name)
        self._listener = socket.create_server(str(self._folder / SOCKET), family=socket.AF_UNIX)
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        if is_under_torchrun:
            share_folder_through_torchrun(self._folder)
        else:
            self._children = {rank: _start(follower_module, self._folder, rank) for rank in range(1, ranks)}

    def accept_followers(self, load_spec: object) -> None:
        """Waits until every follower has connected, and tells them what to load."""
        self._listener.settimeout(HEARTBEAT_SECONDS)
        while len(self._channels) < self.shard.ranks - 1:
            if ended := [rank for rank, child in self._children.items() if child.poll() is not None]:
                raise StokerError(f"Rank {ended[0]} {self._describe_exit(ended[0])} as it started.")
            with suppress(TimeoutError):
                channel = Channel(Connection(self._listener.accept()[0].detach()))
                rank, self._pids[rank] = channel.receive()
                self._channels[rank] = channel
        threading.Thread(target=self._monitor, name="stoker-ranks", daemon=True).start()
        self.send("load", load_spec)

    def gather(self, value: Any) -> list[Any]:
        try:
            values = [value, *(reply.result() for reply in self.call("gather"))]
        except EngineError as error:
            raise StokerError(str(error)) from None
        self.send("gathered", values)
        return values

    def connect_devices(self, device: Device) -> Collectives:
        self.gather(None)
        self._collectives = Collectives.join(device, 0, self.shard.ranks, self._folder)
        return self._collectives

    def watch(self, on_failure: Callable[[str], None]) -> None:
        """Also starts counting missed heartbeats, which cannot count earlier: a rank that loads may hold its GIL."""
        self._on_failure = on_failure
        if self.failure:
            on_failure(self.failure)

    def heartbeat(self) -> int:
        """Returns a number that changes as any follower advances within its step."""
        return sum(self._heartbeats)

    def send(self, method: str, *arguments: Any, call_id: int | None = None) -> None:
        """Has every follower run a method. They reply only if there is a `call_id`."""
        for channel in self._channels.values():
            with suppress(OSError):  # the monitor thread reports a broken connection
                channel.send(call_id, method, arguments)

    def call(self, method: str, *arguments: Any) -> list[Future[Any]]:
        """Has every follower run a method. Each future gets a follower's result, or an `EngineError`."""
        replies: dict[int, Future[Any]] = {rank: Future() for rank in sorted(self._channels)}
        with self._lock:
            call_id = next(self._call_ids)
            self._replies |= {(rank, call_id): reply for rank, reply in replies.items()}
        self.send(method, *arguments, call_id=call_id)
        if self._stopped.is_set():
            self._fail_awaited_replies()
        return list(replies.values())

    def fail_step(self, cause: str) -> str:
        """Like `fail`, for an error in rank 0's own step, whose true cause may be a follower that has just died."""
        if self._stopped.wait(HEARTBEAT_SECONDS):  # time for the monitor thread to hear from a follower
            return self.fail(cause)
        return self.fail(self._find_killed() or cause)

    def fail(self, reason: str) -> str:
        """Kills the followers. Returns the first reason that was given."""
        with self._lock:
            is_first, self.failure = not self._stopped.is_set(), self.failure or reason
            self._stopped.set()
        if is_first:
            if self._on_failure:
                self._on_failure(reason)
            self._kill_followers()
            self._collectives.abort()
        self._fail_awaited_replies()
        return self.failure

    def close(self) -> None:
        """Lets followers that have been serving finish their saves. No process is left when it returns."""
        is_orderly = self._on_failure and not self._stopped.is_set()
        if is_orderly:
            replies = self.call("close")
            wait_while_running(lambda seconds: not futures.wait(replies, seconds).not_done, _CLOSING_SECONDS)
        self._on_failure = None
        self._stopped.set()
        if is_orderly:
            self.send("exit")
            for child in self._children.values():
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_EXIT_SECONDS)
        if self._children or not is_orderly:
            self._kill_followers()
        self._fail_awaited_replies()
        self._collectives.abort()
        self._collectives = NO_COLLECTIVES
        self._listener.close()
        self._temporary.cleanup()

    def _monitor(self) -> None:
        """Receives the followers' messages, and counts their missed heartbeats.

        A pause of this process counts as one, so that a suspended machine does not look like silent followers.
        """
        ranks = {channel.connection: rank for rank, channel in self._channels.items()}
        missed, counted_at = dict.fromkeys(self._channels, 0), time.monotonic()
        while not self._stopped.is_set():
            for connection in wait(ranks, HEARTBEAT_SECONDS):
                missed[rank := ranks[cast(Connection, connection)]] = 0
                self._receive(rank)
            if self._on_failure and time.monotonic() - counted_at >= HEARTBEAT_SECONDS:
                missed, counted_at = {rank: count + 1 for rank, count in missed.items()}, time.monotonic()
                if missed[rank := max(missed, key=missed.__getitem__)] > _MAX_MISSED_HEARTBEATS:
                    self.fail(f"Rank {rank} has not answered for {_MAX_MISSED_HEARTBEATS * HEARTBEAT_SECONDS:g} s.")

    def _receive(self, rank: int) -> None:
        try:
            kind, *rest = self._channels[rank].receive()
        except (EOFError, OSError):
            self.fail(f"Rank {rank} {self._describe_exit(rank)}.")
            return
        if kind == "failed":
            self.fail(self._find_killed() or f"Rank {rank}: {rest[0]}")
        elif kind == "heartbeat":
            self._heartbeats[rank] = rest[0]
        elif kind == "reply":
            with self._lock:
                reply = self._replies.pop((rank, rest[0]), None)
            if reply:
                reply.set_result(rest[1])

    def _find_killed(self) -> str | None:
        """A killed rank breaks the others' collectives at once, but is seen to exit only after its GPU has let go."""
        deadline = time.monotonic() + HEARTBEAT_SECONDS
        while self._children and time.monotonic() < deadline:
            if killed := [rank for rank, child in self._children.items() if (child.poll() or 0) < 0]:
                return f"Rank {killed[0]} {self._describe_exit(killed[0])}."
            time.sleep(HEARTBEAT_SECONDS / 20)
        return None

    def _describe_exit(self, rank: int) -> str:
        with suppress(KeyError, subprocess.TimeoutExpired):
            code = self._children[rank].wait(HEARTBEAT_SECONDS)
            if code == -signal.SIGKILL:
                return "was killed, perhaps for lack of memory"
            return f"ended with {signal.strsignal(-code) if code < 0 else f'status {code}'}"
        return "has ended"

    def _fail_awaited_replies(self) -> None:
        with self._lock:
            replies, self._replies = self._replies, {}
        for reply in replies.values():
            reply.set_exception(EngineError(self.failure or "The model has been closed."))

    def _kill_followers(self) -> None:
        for child in self._children.values():
            child.kill()
            with suppress(subprocess.TimeoutExpired):  # a GPU driver may keep the process for a while
                child.wait(_EXIT_SECONDS)
        while not self._children and self._pids:  # torchrun started them
            with suppress(ProcessLookupError, KeyError):
                os.kill(self._pids.popitem()[1], signal.SIGKILL)


def _start(module: str, folder: Path, rank: int) -> subprocess.Popen[bytes]:
    """The follower gets a session of its own, so that Ctrl-C reaches only rank 0, which stops the others in order."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, str(folder), str(rank)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,
    )
