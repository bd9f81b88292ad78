"""The side of a rank other than 0. It keeps no record of requests, so it cannot come to disagree with rank 0."""

import os
import queue
import shutil
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from stoker.checkpoint.shard import Shard
from stoker.engine.runner import Runner
from stoker.engine.step import Step
from stoker.errors import EngineError, StokerError
from stoker.hardware.collectives import Collectives
from stoker.hardware.device import Device
from stoker.hardware.threads import DaemonExecutor
from stoker.parallel.rendezvous import HEARTBEAT_SECONDS, SOCKET, Channel


class _Call(NamedTuple):
    id: int | None  # None if rank 0 wants no reply
    method: str
    arguments: tuple[Any, ...]


class Follower:
    """The `RankGroup` of a rank other than 0."""

    def __init__(self, folder: Path, rank: int) -> None:
        """Connects to rank 0, and waits until that says what to load."""
        self._folder, self._channel = folder, Channel(Client(str(folder / SOCKET)))
        self._calls: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        self._heartbeat: Callable[[], int] = lambda: 0  # until the model has loaded
        self._channel.send(rank, os.getpid())
        threading.Thread(target=self._receive_calls, name="stoker-ranks", daemon=True).start()
        threading.Thread(target=self._send_heartbeats, name="stoker-heartbeat", daemon=True).start()
        [self.load_spec] = self._calls.get().arguments
        self.shard = Shard(rank, self.load_spec.options.tp_size)

    def gather(self, value: Any) -> list[Any]:
        self._reply(self._calls.get().id, value)
        return self._calls.get().arguments[0]

    def connect_devices(self, device: Device) -> Collectives:
        self.gather(None)
        return Collectives.join(device, self.shard.rank, self.shard.ranks, self._folder)

    def serve(self, runner: Runner, device: Device, other_methods: dict[str, Callable[..., Any]]) -> NoReturn:
        """Runs rank 0's calls until the process ends. If a method returns a future, the reply waits for it."""
        completions = DaemonExecutor("completion", 1, device.make_current)

        def run_step(step: Step) -> Future[None]:
            runner.forward(step)
            return completions.submit(runner.finish().wait)

        self._heartbeat = runner.heartbeat
        methods: dict[str, Callable[..., Any]] = {"step": run_step, **other_methods}
        methods |= {name: getattr(runner, name) for name in ("set_budget", "sleep", "restore", "resume")}
        self.gather(None)  # tells rank 0 that this rank is ready
        while True:
            call = self._calls.get()
            self._reply(call.id, methods[call.method](*call.arguments))

    def fail(self, error: BaseException) -> NoReturn:
        with suppress(OSError):
            self._channel.send("failed", str(error) if isinstance(error, StokerError | EngineError) else f"{error!r}.")
        exit_now(1)

    def _reply(self, call_id: int | None, result: Any) -> None:
        if isinstance(result, Future):
            result.add_done_callback(partial(self._reply_from_future, call_id))
        elif call_id is not None:
            self._channel.send("reply", call_id, result)

    def _reply_from_future(self, call_id: int | None, future: Future[Any]) -> None:
        if error := future.exception():
            self.fail(error)
        self._reply(call_id, future.result())

    def _receive_calls(self) -> None:
        """Runs on a thread of its own, so that this rank exits with rank 0 even if it is stuck in a step."""
        with suppress(EOFError, OSError):
            while (call := _Call(*self._channel.receive())).method != "exit":
                self._calls.put(call)
            exit_now(0)
        shutil.rmtree(self._folder, ignore_errors=True)  # rank 0 has died without removing it
        exit_now(1)

    def _send_heartbeats(self) -> None:
        with suppress(OSError):
            while True:
                self._channel.send("heartbeat", self._heartbeat())
                time.sleep(HEARTBEAT_SECONDS)


def exit_now(status: int) -> NoReturn:
    """The interpreter's own exit would wait for threads that are waiting for other ranks."""
    sys.stderr.flush()
    os._exit(status)
