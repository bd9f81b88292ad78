"""The life of a rank other than 0: it loads its share, and then does as it is told. It keeps no record of requests."""

import logging
import os
import queue
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any, NoReturn

import torch

from stoker.checkpoint.shard import Shard
from stoker.checkpoint.threads import keep_torch_to_one_thread
from stoker.engine.batch import Orders
from stoker.errors import EngineError, StokerError
from stoker.hardware.collectives import Collectives
from stoker.hardware.device import Device
from stoker.hardware.threads import DaemonExecutor
from stoker.options import Options
from stoker.parallel.offloading import FollowedContext
from stoker.parallel.rendezvous import BEAT_SECONDS, SOCKET, Line, folder_through_torchrun, torchrun_rank
from stoker.planning.describe import describe
from stoker.startup.load import Job, Rank, load_rank, open_outer_store

log = logging.getLogger("stoker")


def follow_under_torchrun(options: Options) -> None:
    """There every rank runs the user's program. It returns only in rank 0."""
    if rank := torchrun_rank(options.tp_size):
        follow(folder_through_torchrun(None), rank)


def follow(folder: Path, rank: int) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM):  # rank 0 drains, and needs the others for that
        signal.signal(number, signal.SIG_IGN)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"Rank {rank}: %(message)s"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.WARNING)
    try:
        seat = _Seat(folder, rank)
    except OSError:  # rank 0 has gone, and has said why
        _leave(1)
    try:
        _serve(seat, _load(seat))
    except Exception as error:
        seat.fail(error)


class _Seat:
    def __init__(self, folder: Path, rank: int) -> None:
        self.shard = Shard(rank, 0)  # until the job has come
        self._folder, self._line = folder, Line(Client(str(folder / SOCKET)))
        self._calls: queue.SimpleQueue[tuple[int | None, str, tuple[Any, ...]]] = queue.SimpleQueue()
        self.next_call = self._calls.get
        self.heartbeat: Callable[[], int] = lambda: 0  # until the model has loaded
        self._line.send(rank, os.getpid())
        threading.Thread(target=self._listen, name="stoker-ranks", daemon=True).start()
        threading.Thread(target=self._beat, name="stoker-beat", daemon=True).start()

    def gather(self, value: Any) -> list[Any]:
        self.answer(self.next_call()[0], value)
        return self.next_call()[2][0]

    def join(self, device: Device) -> Collectives:
        self.gather(None)
        return Collectives.join(device, self.shard.rank, self.shard.ranks, self._folder)

    def answer(self, number: int | None, value: Any) -> None:
        """A future is answered when it is done."""
        if isinstance(value, Future):
            value.add_done_callback(partial(self._answer_done, number))
        elif number is not None:
            self._line.send("answer", number, value)

    def fail(self, error: BaseException) -> NoReturn:
        with suppress(OSError):
            self._line.send("failed", str(error) if isinstance(error, StokerError | EngineError) else f"{error!r}.")
        _leave(1)

    def _answer_done(self, number: int | None, future: Future[Any]) -> None:
        if error := future.exception():
            self.fail(error)
        self.answer(number, future.result())

    def _listen(self) -> None:
        """On a thread of its own, so that the rank ends with rank 0 whatever it is stuck in."""
        with suppress(EOFError, OSError):
            while (call := self._line.receive())[1] != "leave":
                self._calls.put(call)
            _leave(0)
        shutil.rmtree(self._folder, ignore_errors=True)
        _leave(1)

    def _beat(self) -> None:
        with suppress(OSError):
            while True:
                self._line.send("alive", self.heartbeat())
                time.sleep(BEAT_SECONDS)


def _load(seat: _Seat) -> Rank:
    job: Job = seat.next_call()[2][0]
    seat.shard = Shard(seat.shard.rank, job.options.tp_size)
    os.sched_setaffinity(0, job.cpus[seat.shard.rank])
    device = Device(job.options.device).of_rank(seat.shard.rank, job.first_card)
    described = describe(job.name, job.options, device, seat.shard)
    return load_rank(job, described, seat, open_outer_store(job.options))


def _serve(seat: _Seat, rank: Rank) -> NoReturn:
    keep_torch_to_one_thread()
    host, calibrated = rank.backend.host, rank.backend.calibrated
    seat.heartbeat = lambda: rank.stepper.heartbeat() + (host.heartbeat() if host else 0)
    landings = DaemonExecutor("landing", 1, rank.device.make_current)
    context = FollowedContext(rank) if rank.tiers else None

    def land(done: torch.Event | None) -> None:
        if done:
            done.synchronize()
        if host:
            host.check()

    def step(orders: Orders) -> Future[None]:
        if host:
            host.wake()
        rank.stepper.begin(orders)
        done = rank.stepper.end(orders)
        if calibrated and orders.is_decode:
            calibrated.after_decode_step()
        return landings.submit(land, done)

    def close() -> None:
        rank.device.synchronize()
        if context:
            context.close()
        if calibrated:
            calibrated.close()

    methods: dict[str, Any] = {"step": step, "budget": rank.stepper.set_budget, "close": close}
    methods |= context.methods if context else {}
    seat.gather(None)
    while True:
        number, method, arguments = seat.next_call()
        seat.answer(number, methods[method](*arguments))


def _leave(status: int) -> NoReturn:
    """At once: the interpreter's own exit would wait for threads that wait for other ranks."""
    sys.stderr.flush()
    os._exit(status)
