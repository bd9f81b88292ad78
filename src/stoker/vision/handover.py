"""Passes a tower's work from the images' thread to the engine's, which alone may use the GPU's memory.

The engine does that work between two steps, so it can never race a step, a graph's capture, a new budget or sleep.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.errors import EngineError, StokerError

log = logging.getLogger("stoker")

Lender = Callable[[int], AbstractContextManager[None]]  # keeps that many bytes of the GPU free within its block

_GPU_IS_FULL = "The GPU ran out of memory for it. Close other programs on the GPU, or lower --image-max-tokens."


class _Job(NamedTuple):
    work: Callable[[], Tensor]
    nbytes: int
    is_wanted: Callable[[], bool]
    result: Future[Tensor | None]


class Handover:
    def __init__(self, notify: Callable[[], None]) -> None:
        """`notify` is called when there is work to `serve`."""
        self._notify = notify
        self._job: _Job | None = None
        self._is_closed = False
        self._closing = threading.Lock()

    def run(self, work: Callable[[], Tensor], nbytes: int, is_wanted: Callable[[], bool]) -> Tensor | None:
        """Waits for the engine to do `work` with `nbytes` of its GPU. Returns None if it was not wanted by then."""
        with self._closing:
            if self._is_closed:
                raise CancelledError
            self._job = job = _Job(work, nbytes, is_wanted, Future())
        self._notify()
        try:
            return job.result.result()
        finally:
            del job  # it holds any error, whose traceback holds this frame, and that cycle would keep the weights

    @property
    def has_work(self) -> bool:
        return self._job is not None

    def serve(self, lend: Lender) -> None:
        """Does the waiting work. An error in it goes to the thread that waits, and not to the caller."""
        job, rows, failure = self._job, None, None
        assert job
        with ExitStack() as loan:
            try:
                if job.is_wanted():
                    loan.enter_context(lend(job.nbytes))
                    rows = job.work()
            except Exception as error:  # its traceback holds borrowed memory, so it must be gone before the loan ends
                failure = _without_traceback(error)
        self._job = None
        if failure:
            job.result.set_exception(failure)
        else:
            job.result.set_result(rows)

    def close(self) -> None:
        with self._closing:
            self._is_closed, job, self._job = True, self._job, None
        if job:
            job.result.cancel()


def _without_traceback(error: Exception) -> Exception:
    if isinstance(error, torch.OutOfMemoryError):
        return EngineError(_GPU_IS_FULL)
    if isinstance(error, StokerError | EngineError):
        return error.with_traceback(None)
    log.error("The vision tower has failed: %s", repr(error))  # a log's record must not keep the traceback either
    return EngineError(repr(error))
