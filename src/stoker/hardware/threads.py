"""Threads for the engine's background work.

`ThreadPoolExecutor` would not do. It takes no work once the program begins to exit, which is when the last context is
saved, and it would keep the program alive for a store that hangs.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any

_STARTING = threading.Lock()  # the size of a new thread's stack is a setting of the whole process


class DaemonExecutor(Executor):
    """A thread pool of daemon threads, which starts jobs in the order of submission."""

    def __init__(
        self, name: str, threads: int = 1, prepare: Callable[[], None] = lambda: None, stack_bytes: int = 0
    ) -> None:
        """Each thread calls `prepare` first. A `stack_bytes` of 0 means the system's default."""
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=_serve, args=(self._jobs, prepare), name=f"stoker-{name}", daemon=True)
            for _ in range(threads)
        ]
        with _STARTING:
            usual = threading.stack_size(stack_bytes)
            try:
                for thread in self._threads:
                    thread.start()
            finally:
                threading.stack_size(usual)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((future, partial(function, *arguments, **keywords)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads if wait else ():
            thread.join()


def _serve(jobs: queue.SimpleQueue[Any], prepare: Callable[[], None]) -> None:
    prepare()
    while job := jobs.get():
        _run(*job)
        del job  # or its arguments, which may be large, would live until the next job


def _run(future: Future[Any], work: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
