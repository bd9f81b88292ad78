"""A fault costs a recompute, and one line in the log."""

import logging
import math
import threading
import time

log = logging.getLogger("stoker")

_QUIET_SECONDS = 600


class Faults:
    """Any thread may report one. Those that soon follow a warning are only counted."""

    def __init__(self) -> None:
        self.count = 0
        self._warned_at = -math.inf
        self._lock = threading.Lock()

    def report(self, problem: str) -> None:
        with self._lock:
            self.count += 1
            if time.monotonic() < self._warned_at + _QUIET_SECONDS:
                return
            self._warned_at = time.monotonic()
        log.warning("%s. Such context is computed again; answers are not affected.", problem)
