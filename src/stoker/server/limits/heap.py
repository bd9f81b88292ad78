"""Shrinks a server's memory after a burst of requests, and keeps the garbage collector's pauses short."""

import gc
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from stoker.hardware.memory import release_heap

_CHECK_SECONDS = 0.5
_WORK_SECONDS = 0.1  # of CPU time since the last trim
_QUIET_SHARE = 0.1  # of one core


@contextmanager
def serving_heap() -> Iterator[None]:
    """Returns freed memory to the system whenever the process is quiet. Enter it once the model is loaded.

    It also hides the existing objects from the garbage collector, whose visit to them would stop all threads for 0.1 s.
    """
    ended = threading.Event()
    thread = threading.Thread(target=_release_when_quiet, args=(ended,), name="stoker-heap", daemon=True)
    gc.collect()
    gc.freeze()
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        gc.unfreeze()


def _release_when_quiet(ended: threading.Event) -> None:
    """Trims the heap in the first quiet interval after some work. A busy engine would fault the same pages in again."""
    began = trimmed_at = time.process_time()
    while not ended.wait(_CHECK_SECONDS):
        now = time.process_time()
        if now - began < _QUIET_SHARE * _CHECK_SECONDS and now - trimmed_at > _WORK_SECONDS:
            gc.collect()  # an idle process allocates too little to start a collection, so a burst's cycles would stay
            release_heap()
            trimmed_at = time.process_time()
        began = time.process_time()
