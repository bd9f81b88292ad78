"""What is known of one HTTP request, and how the log and the page say it. A record never holds a client's text."""

import logging
import re
import time
from contextvars import ContextVar
from urllib.parse import quote

from stoker.chat.conversation import Json
from stoker.server.activity.timings import Timings

log = logging.getLogger("stoker")

PROGRESS_SECONDS = 5.0  # a prompt logs its progress no more often than this
CLIENT_LEFT = 499  # nginx's status for a client that left before it got one
_MAX_PATH_CHARACTERS, _MAX_ERROR_CHARACTERS = 80, 300
# An error's message gives a client's value in quotes, and a library's words, which may quote anything, after a colon.
_QUOTATION = re.compile(r""": |(?<!\w)['"`]|[^ -~]""")

current_record: ContextVar["RequestRecord"] = ContextVar("record")


class RequestRecord:
    """Only the event loop writes a record. Any thread may read it."""

    def __init__(self, method: str, path: str) -> None:
        self.label = ""  # such as "#12", if the page lists it
        self.route = f"{method} {quote(path[:_MAX_PATH_CHARACTERS], errors='replace')}"
        self.status: int | None = None
        self.timings: Timings | None = None  # if it has reached the engine
        self.finish_reasons: set[str] = set()  # of its choices
        self.prefix_remark = ""
        self.is_logged = True  # False in a process that leaves the line to another
        self._is_read_only = method in ("GET", "HEAD", "OPTIONS")
        self._error, self._error_status = "", 0
        self._arrived_at, self._arrived = time.time(), time.perf_counter()
        self._seconds: float | None = None  # set at its end
        self._progress_logged_ms = 0

    def fail(self, status: int, message: str) -> None:
        """Notes an error, up to where its message could quote the request. A stream's own status is 200 by then."""
        head, *rest = _QUOTATION.split(message[:_MAX_ERROR_CHARACTERS], maxsplit=1)
        self._error, self._error_status = f"{head.rstrip()} [...]" if rest else head, status

    def log_progress(self) -> None:
        assert self.timings
        progress = self.timings.progress()
        is_due = progress.time_ms >= self._progress_logged_ms + 1000 * PROGRESS_SECONDS
        if is_due and progress.cache < progress.processed < progress.total:
            self._progress_logged_ms, speed = progress.time_ms, self.timings.report()["prompt_per_second"]
            figures = (
                f"prompt {100 * progress.processed // progress.total}% done, {progress.processed} of {progress.total} "
                f"tokens ({progress.cache} cached) at {speed:.1f} tok/s"
            )
            self._log_line(logging.INFO, ": " + "; ".join(filter(None, [figures, self.prefix_remark])))

    def end(self) -> None:
        """Logs the request's line. Polling, as by the page or a health check, is logged only at the debug level."""
        self._seconds, self.status = time.perf_counter() - self._arrived, self.status or CLIENT_LEFT
        level = logging.DEBUG if self._is_read_only else logging.INFO
        if (status := self._error_status or self.status) >= 400 and status != CLIENT_LEFT:
            level = logging.ERROR if status >= 500 else logging.WARNING
        if self.is_logged and log.isEnabledFor(level):
            details = "; ".join(filter(None, [self._summary(), *self._remarks()]))
            self._log_line(level, f" {self.status} in {self._seconds:.2f} s{': ' * bool(details)}{details}")

    def figures(self) -> Json:
        """Returns the request's row for the page."""
        return {
            "label": self.label,
            "arrived_at": self._arrived_at,
            "route": self.route,
            "status": self.status,
            "is_open": self._seconds is None,
            "prompt_tokens": self.timings and self.timings.prompt_tokens,
            "timings": self.timings.report() if self.timings and self.timings.has_started else None,
            "finish_reason": self._finish_reason(),
            "remarks": self._remarks(),
        }

    def _summary(self) -> str:
        if not self.timings:
            return ""
        timings, total = self.timings.report(), self.timings.prompt_tokens
        done = "" if self.timings.done_tokens == total else f"{self.timings.done_tokens} of "
        return (
            f"prompt {done}{total} tokens ({timings['cache_n']} cached) at {timings['prompt_per_second']:.1f} tok/s, "
            f"{timings['predicted_n']} new at {timings['predicted_per_second']:.1f} tok/s, "
            f"finish {self._finish_reason()}"
        )

    def _finish_reason(self) -> str:
        return "error" if self._error and self.timings else "+".join(sorted(self.finish_reasons))

    def _remarks(self) -> list[str]:
        return list(filter(None, [*(self.timings.remarks() if self.timings else ()), self.prefix_remark, self._error]))

    def _log_line(self, level: int, text: str) -> None:
        log.log(level, "%s %s%s", time.strftime("%Y-%m-%d %H:%M:%S"), f"{self.label} {self.route}".lstrip(), text)
