"""Notices a step that hangs. One that is slow but advances, or whose process is paused, does not count."""

import threading
from collections.abc import Callable

from stoker.errors import EngineError

HANG_SECONDS = 300.0  # a GPU's step and a kernel's compilation show no progress until they end
_CHECKS = 300  # within that time


class HungError(EngineError):
    """The engine's thread is stuck, and may never let go of its device or its memory."""


class StepWatchdog:
    """Calls `on_hang` once, from its own thread, when `progress` has returned the same value for `HANG_SECONDS`.

    `progress` returns None while there is nothing to do. The watchdog counts its own checks instead of reading a clock,
    so a pause of any length counts as one check.
    """

    def __init__(self, progress: Callable[[], object], on_hang: Callable[[HungError], None]) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(
            target=self._watch, args=(progress, on_hang, HANG_SECONDS), name="stoker-watchdog", daemon=True
        )

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()

    def join(self) -> None:
        if threading.current_thread() is not self._thread:  # the garbage collector may close a model on any thread
            self._thread.join()

    def _watch(self, progress: Callable[[], object], on_hang: Callable[[HungError], None], seconds: float) -> None:
        seen, silent = None, 0
        while not self._stopped.wait(seconds / _CHECKS):
            before, seen = seen, progress()
            silent = silent + 1 if seen is not None and seen == before else 0
            if silent == _CHECKS:
                on_hang(HungError(f"A step has made no progress for {seconds:g} s. Check the GPU and the disks."))
                return
