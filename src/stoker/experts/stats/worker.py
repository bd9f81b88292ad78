"""The thread that adds up decode's steps, logs the reports and writes the trace. It holds no device memory."""

import logging
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch

from stoker.experts.stats.report import report_lines
from stoker.experts.stats.totals import DecodeTotals, RecordedSteps
from stoker.experts.trace_writer import TraceWriter

log = logging.getLogger("stoker")


class StatisticsWorker:
    def __init__(self, totals: DecodeTotals | None, writer: TraceWriter | None) -> None:
        self._decode_totals, self._writer = totals, writer
        self._queue: queue.Queue[tuple[RecordedSteps, torch.Event | None] | None] = queue.Queue()
        self._thread: threading.Thread | None = None  # started by `add`, so that a failed start-up leaves no thread

    def add(self, steps: RecordedSteps, copied: torch.Event | None) -> None:
        """Queues steps for the thread. Their arrays are valid once the event `copied` has passed."""
        self._queue.put((steps, copied))
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="stoker-statistics", daemon=True)
            self._thread.start()

    def wait_for_totals(self) -> DecodeTotals | None:
        """Returns the totals once they include all steps that were added. Any thread may call it."""
        self._queue.join()
        return self._decode_totals

    def close(self) -> None:
        """Reports the last window, however short, and completes the trace."""
        if self._thread:
            self._queue.put(None)
            self._thread.join()
            self._queue.task_done()
        self._report()
        self._write(TraceWriter.close)

    def _work(self) -> None:
        while item := self._queue.get():
            try:
                self._take(*item)
            except Exception:
                log.exception("The expert statistics have lost some steps")
            finally:
                self._queue.task_done()

    def _take(self, steps: RecordedSteps, copied: torch.Event | None) -> None:
        if copied:
            copied.synchronize()
        # This drops rejected drafts. It also copies the routes, which frees their pinned memory.
        kept, sequence, step = steps.trace.experts[:, 0, 0] >= 0, steps.trace.sequence, steps.trace.step
        trace = replace(steps.trace, experts=steps.trace.experts[kept], sequence=sequence[kept], step=step[kept])
        self._write(lambda writer: writer.add(trace))
        if self._decode_totals and self._decode_totals.add(replace(steps, trace=trace)):
            self._report()

    def _write(self, action: Callable[[TraceWriter], None]) -> None:
        if not self._writer:
            return
        try:
            action(self._writer)
        except OSError as error:
            log.warning("The routing trace ends here, since it cannot be written: %s", error)
            with suppress(OSError):
                self._writer.close()
            self._writer = None

    def _report(self) -> None:
        if (totals := self._decode_totals) and totals.end_window():
            for line in report_lines(totals.misses(), totals.layers(), totals.routing(), totals.cache.is_hybrid):
                log.info("%s", line)
