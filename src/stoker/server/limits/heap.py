"""Settings of the allocator and the garbage collector for a process that serves."""

import ctypes
import gc
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from stoker.hardware.memory import release_heap

_M_ARENA_MAX = -8  # from glibc's malloc.h
_CHECK_SECONDS = 2.0
_QUIET_SHARE = 0.1  # of one core


def use_one_arena() -> None:
    """Call it before threads start. glibc would give each its own arena, and keep up to 64 MiB free at its top.

    A large request passes through several threads, and `release_heap` cannot return that part of their arenas.
    """
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


@contextmanager
def tended_heap() -> Iterator[None]:
    """Enter it once the model is loaded. Freed memory then goes back to the system whenever the process is quiet.

    The collector also leaves out the objects that exist by now. Visiting them would stop every thread for 0.1 s.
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
    """A busy engine would only have to fault the same pages in again."""
    while True:
        began = time.process_time()
        if ended.wait(_CHECK_SECONDS):
            return
        if time.process_time() - began < _QUIET_SHARE * _CHECK_SECONDS:
            release_heap()
