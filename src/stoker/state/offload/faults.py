"""Counts and logs faults in saving or loading context. A fault costs only a recompute."""

import logging
import math
import threading
import time

log = logging.getLogger("stoker")

_QUIET_SECONDS = 600


class Faults:
    """Warns of a fault, and then only counts further ones for _QUIET_SECONDS. It is thread-safe."""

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
