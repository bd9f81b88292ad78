"""Compiles tiles in helper processes, into Triton's disk cache, from which the measuring process loads them.

Threads would wait for the GIL, and a compiler crash would end the search.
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

_HELPER_BYTES = 1 << 30  # one helper's memory: torch, plus LLVM while it compiles
_TIMEOUT_SECONDS = 120  # a helper that takes longer over one tile is killed

MatmulTile = tuple[int, Tile]  # spaces.GATE_UP or spaces.DOWN, and the tile for that matmul

_shape: Shape  # set once in each helper, since formats are cached by identity and each pickled copy would miss


class TileCompiler:
    def __init__(self, target: Any, shape: Shape, shared_bytes: int, helpers: int) -> None:
        """`target` is Triton's `GPUTarget`, and `shared_bytes` is the GPU's limit on shared memory."""
        self._setup = target, shape
        self._shared_bytes = shared_bytes
        self._helpers = max(1, min(helpers, psutil.virtual_memory().available // _HELPER_BYTES))
        self._pool = self._new_pool()
        self._pending: dict[MatmulTile, Future[int | str]] = {}
        self._failures: dict[MatmulTile, str | None] = {}

    def start(self, matmuls: Iterable[MatmulTile]) -> None:
        for matmul in matmuls:
            if matmul not in self._failures and matmul not in self._pending:
                self._pending[matmul] = self._submit(matmul)

    def failure(self, matmul: MatmulTile, deadline: float = math.inf) -> str | None:
        """Waits for the tile, and returns why it cannot run, or None. Raises TimeoutError at the deadline."""
        if matmul not in self._failures:
            self.start([matmul])
            try:
                shared = self._pending[matmul].result(None if deadline == math.inf else deadline - time.monotonic())
            except BrokenProcessPool:
                shared = self._compile_alone(matmul)
            self._pending.pop(matmul, None)
            fits = isinstance(shared, int) and shared <= self._shared_bytes
            self._failures[matmul] = None if fits else shared if isinstance(shared, str) else "too much shared memory"
        return self._failures[matmul]

    def drop_waiting(self) -> None:
        self._pending = {matmul: future for matmul, future in self._pending.items() if not future.cancel()}

    def close(self) -> None:
        """Kills the helpers, without waiting for what they are compiling."""
        helpers = list((self._pool._processes or {}).values())
        self._pool.shutdown(wait=False, cancel_futures=True)
        for helper in helpers:
            helper.kill()

    def _compile_alone(self, matmul: MatmulTile) -> int | str:
        """Retries a tile by itself. One helper's death fails every pending tile, so this shows which one caused it."""
        others = [other for other in self._pending if other != matmul]
        self._restart()
        try:
            shared = self._submit(matmul).result()
        except BrokenProcessPool:
            shared = "the compiler crashed or hung"
            self._restart()
        self.start(others)
        return shared

    def _submit(self, matmul: MatmulTile) -> Future[int | str]:
        try:
            return self._pool.submit(_compile, *matmul)
        except BrokenProcessPool as error:
            failed: Future[int | str] = Future()
            failed.set_exception(error)
            return failed

    def _restart(self) -> None:
        self.close()
        self._pool, self._pending = self._new_pool(), {}

    def _new_pool(self) -> ProcessPoolExecutor:
        pool = ProcessPoolExecutor(self._helpers, multiprocessing.get_context("spawn"), _become_helper, self._setup)
        for _ in range(self._helpers):  # start them now, since their imports take seconds
            pool.submit(int)
        return pool


def _become_helper(target: Any, shape: Shape) -> None:
    global _shape
    _shape = shape
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for stream in (1, 2):  # a compiler that fails prints its whole input
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    os.nice(5)  # the measuring process must get a core whenever it launches a kernel
    threading.Thread(target=_end_with_parent, daemon=True).start()
    ahead.aim_at(target)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        wait([parent.sentinel])
        os._exit(1)


def _compile(which: int, tile: Tile) -> int | str:
    """Returns the shared memory that the tile needs, or why it does not compile."""
    signal.alarm(_TIMEOUT_SECONDS)
    try:
        return ahead.compile_tile(_shape, which, tile)
    except Exception as error:  # each stage of the compiler has its own exception types
        return f"does not compile: {ahead.last_line(error)}"
    finally:
        signal.alarm(0)
