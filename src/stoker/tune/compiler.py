"""Compiles tiles in helper processes, into the cache on disk from which the measuring process loads them.

Threads would wait for the GIL, and a compiler that crashes would take the search with it.
"""

import math
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import wait
from typing import Any

import psutil

from stoker.kernels.gpu import ahead
from stoker.kernels.tables import Shape, Tile

_HELPER_BYTES = 1 << 30  # torch, and LLVM at work
_PATIENCE_SECONDS = 120  # for one tile; a helper that takes longer ends

Job = tuple[int, Tile]  # which of the two products, and its tile

_shape: Shape  # a helper's. It crosses once, because formats are cached by identity


class Compiler:
    def __init__(self, target: Any, shape: Shape, shared_bytes: int, helpers: int) -> None:
        """`target` is Triton's."""
        self._setup = target, shape
        self._shared_bytes = shared_bytes
        self._helpers = max(1, min(helpers, psutil.virtual_memory().available // _HELPER_BYTES))
        self._pool = self._new_pool()
        self._pending: dict[Job, Future[int | str]] = {}
        self._problems: dict[Job, str | None] = {}

    def start(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if job not in self._problems and job not in self._pending:
                self._pending[job] = self._submit(job)

    def problem(self, job: Job, deadline: float = math.inf) -> str | None:
        """Why the tile cannot run, if it cannot. Raises TimeoutError at the deadline."""
        if job not in self._problems:
            self.start([job])
            try:
                shared = self._pending[job].result(None if deadline == math.inf else deadline - time.monotonic())
            except BrokenProcessPool:
                shared = self._alone(job)
            self._pending.pop(job, None)
            fits = isinstance(shared, int) and shared <= self._shared_bytes
            self._problems[job] = None if fits else shared if isinstance(shared, str) else "too much shared memory"
        return self._problems[job]

    def drop_waiting(self) -> None:
        self._pending = {job: future for job, future in self._pending.items() if not future.cancel()}

    def close(self) -> None:
        """Without waiting for what is being compiled."""
        helpers = list((self._pool._processes or {}).values())
        self._pool.shutdown(wait=False, cancel_futures=True)
        for helper in helpers:
            helper.kill()

    def _alone(self, job: Job) -> int | str:
        """One helper's end fails every job in the pool, so this finds out whether it was this one's fault."""
        others = [each for each in self._pending if each != job]
        self._restart()
        try:
            shared = self._submit(job).result()
        except BrokenProcessPool:
            shared = "the compiler crashed or hung"
            self._restart()
        self.start(others)
        return shared

    def _submit(self, job: Job) -> Future[int | str]:
        try:
            return self._pool.submit(_compile, *job)
        except BrokenProcessPool as error:
            failed: Future[int | str] = Future()
            failed.set_exception(error)
            return failed

    def _restart(self) -> None:
        self.close()
        self._pool, self._pending = self._new_pool(), {}

    def _new_pool(self) -> ProcessPoolExecutor:
        pool = ProcessPoolExecutor(self._helpers, multiprocessing.get_context("spawn"), _become_helper, self._setup)
        for _ in range(self._helpers):  # they start on demand, and take seconds over their imports
            pool.submit(int)
        return pool


def _become_helper(target: Any, shape: Shape) -> None:
    global _shape
    _shape = shape
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for stream in (1, 2):  # a compiler that fails prints its whole input
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    os.nice(5)  # the measuring process must launch on time
    threading.Thread(target=_end_with_parent, daemon=True).start()
    ahead.aim_at(target)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        wait([parent.sentinel])
        os._exit(1)


def _compile(which: int, tile: Tile) -> int | str:
    signal.alarm(_PATIENCE_SECONDS)
    try:
        return ahead.compile_tile(_shape, which, tile)
    except Exception as error:  # each stage of the compiler has its own kinds
        return f"does not compile: {ahead.last_line(error)}"
    finally:
        signal.alarm(0)
