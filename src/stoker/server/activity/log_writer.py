"""Writes a server's log on a thread, so that a full pipe or a stopped terminal cannot hold up its requests."""

import logging
import os
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

MAX_UNWRITTEN_LINES = 4096
_FLUSH_SECONDS = 1.0
_STANDARD_ERROR = 2


@contextmanager
def log_in_background() -> Iterator[None]:
    """Replaces the handlers of Stoker's log with one that never waits for standard error."""
    log, writer = logging.getLogger("stoker"), LogWriter(_STANDARD_ERROR)
    usual, log.handlers = log.handlers, [writer]
    try:
        yield
    finally:
        log.handlers = usual
        writer.flush()


class LogWriter(logging.Handler):
    """Drops lines while too many are unwritten, and then says how many.

    The standard `QueueListener` would block while it holds a handler's lock, which Python waits for when it exits.
    """

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor, self._dropped = descriptor, 0
        self._unwritten: queue.SimpleQueue[str | threading.Event] = queue.SimpleQueue()  # safe in a signal's handler
        threading.Thread(target=self._write, name="stoker-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._unwritten.qsize() >= MAX_UNWRITTEN_LINES:
            self._dropped += 1
            return
        if self._dropped:
            self._unwritten.put(f"{self._dropped} lines of the log were dropped, since nothing was reading it.")
            self._dropped = 0
        self._unwritten.put(self.format(record))

    def flush(self) -> None:
        self._unwritten.put(written := threading.Event())
        written.wait(_FLUSH_SECONDS)

    def _write(self) -> None:
        while True:
            if isinstance(item := self._unwritten.get(), threading.Event):
                item.set()
                continue
            data = f"{item}\n".encode(errors="backslashreplace")
            with suppress(OSError):  # the reader has gone, or the disk is full
                while data:
                    data = data[os.write(self._descriptor, data) :]
