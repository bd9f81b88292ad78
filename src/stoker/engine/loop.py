"""The thread that drives an engine, and the queue by which other threads give it requests."""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from stoker.engine.core import Engine
from stoker.engine.request import Request
from stoker.engine.watchdog import HungError, StepWatchdog
from stoker.errors import EngineError, StokerError

log = logging.getLogger("stoker")

_Result = TypeVar("_Result")
_UNWINDING_SECONDS = 1.0  # for a hung step to break off, as it does once the other ranks have been killed


class ClosedError(EngineError):
    """The engine's owner has stopped it, so nothing has gone wrong."""


@dataclass(frozen=True)
class _Call:
    work: Callable[[Engine], Any]
    result: Future[Any]


class EngineLoop:
    """Runs an engine on a thread. It frees the engine's memory before `close` returns, unless a step hangs."""

    def __init__(self, engine: Engine, sleep_idle_seconds: int | None = None) -> None:
        """The engine sleeps once it has been idle for `sleep_idle_seconds`, and any request wakes it."""
        self._sleep_idle_seconds, self._sleep_refusal = sleep_idle_seconds, ""
        self.error: EngineError | None = None
        self._inbox: queue.SimpleQueue[Sequence[Request] | _Call | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # no request enters the inbox once `error` is set
        self._engine: Engine | None = engine
        self._ended = threading.Event()
        self._iterations, self._is_idle = 0, True  # the watchdog reads these two
        self._call: _Call | None = None  # the one that is running
        self._watchdog = StepWatchdog(self._progress, self._abandon)
        self._watchdog.start()
        # torch's own threads spin after each op, on the cores that our kernels need, so the engine's thread limits
        # torch to one. That also changes the default for new threads, so the caller's setting is put back afterwards.
        threads, started = torch.get_num_threads(), threading.Event()
        self._thread = threading.Thread(target=self._run, args=(started,), name="stoker-engine", daemon=True)
        self._thread.start()
        started.wait()
        torch.set_num_threads(threads)
        if engine.other_ranks:
            engine.other_ranks.watch(self.fail)

    def add(self, requests: Sequence[Request]) -> None:
        """Requests that are added together can start in one batch."""
        self._put(requests)

    @property
    def is_asleep(self) -> bool:
        return bool((engine := self._engine) and engine.is_asleep)

    def notify(self) -> None:
        """Makes an idle engine look for work again. It takes no lock, so a finalizer may call it."""
        self._inbox.put(())

    def call(self, work: Callable[[Engine], _Result]) -> _Result:
        """Waits for the engine's thread to do `work` between two steps. An error in it stops the engine."""
        if threading.current_thread() is self._thread:
            raise StokerError("This waits for the engine, so a function that the engine calls cannot do it.")
        self._put(call := _Call(work, Future()))
        return call.result.result()

    def fail(self, reason: str) -> None:
        """Stops the engine, from any thread. The open requests end with the first reason that was given."""
        self._set_error(EngineError(reason))
        self._inbox.put(None)

    def close(self) -> None:
        self._inbox.put(None)
        while threading.current_thread() is not self._thread and not self._ended.is_set():
            with suppress(KeyboardInterrupt, SystemExit):  # Python aborts if it exits under a thread in native code
                self._ended.wait()
                self._watchdog.join()

    def _put(self, item: Sequence[Request] | _Call) -> None:
        with self._lock:
            if self.error:
                raise EngineError(str(self.error))
            self._inbox.put(item)

    def _run(self, started: threading.Event) -> None:
        torch.get_num_threads()  # a thread's first use resets it to the default
        torch.set_num_threads(1)
        started.set()
        try:
            self._serve(cast(Engine, self._engine))
        finally:
            self._engine = None
            self._ended.set()

    def _serve(self, engine: Engine) -> None:
        try:
            engine.device.make_current()
            while self._take_requests(engine) and not self.error:
                engine.step()
                self._iterations += 1
            if not self.error:
                engine.drain()
        except EngineError as error:
            self._set_error(EngineError(str(error)))  # without the traceback, which holds the engine
        except BaseException as error:  # such as a panic in a Rust library
            if not self.error:
                log.exception("The engine has failed")
            self._set_error(EngineError(f"The engine has failed: {error!r}"))
        self._watchdog.stop()
        if self.error and engine.other_ranks:  # they may be waiting for the rest of a step
            engine.other_ranks.fail(str(self.error))
        error_for_all = self._set_error(ClosedError("The model has been closed."))
        while not self._inbox.empty():
            self._take_requests(engine)
        for request in engine.scheduler.requests.values():
            if not request.finished:
                request.fail(error_for_all)
        engine.close()

    def _progress(self) -> object:
        """Returns a value that changes as the engine's work advances on any rank, or None while it has no work."""
        if self._is_idle or not (engine := self._engine):
            return None
        return self._iterations, engine.runner.heartbeat()

    def _abandon(self, error: HungError) -> None:
        """Runs on the watchdog's thread when a step hangs, and fails everyone who waits for the engine's thread."""
        log.error("%s", error)
        first, engine = self._set_error(error), self._engine
        if engine and engine.other_ranks:
            engine.other_ranks.fail(str(error))
        if not engine or self._ended.wait(_UNWINDING_SECONDS):
            return
        waiting: list[Sequence[Request] | _Call | None] = [list(engine.scheduler.requests.values()), self._call]
        with suppress(queue.Empty):
            while True:
                waiting.append(self._inbox.get_nowait())
        self._inbox.put(None)  # in case the step ends after all
        for item in filter(None, waiting):
            if isinstance(item, _Call):
                with suppress(InvalidStateError):
                    item.result.set_exception(EngineError(str(first)))
                continue
            for request in item:
                if not request.finished:
                    request.fail(first)
        self._ended.set()

    def _set_error(self, error: EngineError) -> EngineError:
        """Records the error, so that new requests are refused. Returns the first error that was recorded."""
        with self._lock:
            self.error = self.error or error
            return self.error

    def _take_requests(self, engine: Engine) -> bool:
        """Empties the inbox, and waits while there is nothing to do. Returns False once it is told to close."""
        while not (self._inbox.empty() and (engine.busy or self.error)):
            item = self._next_item(engine)
            if item is None:
                return False
            if isinstance(item, _Call):
                self._run_call(item, engine)
                continue
            refusal = engine.wake() if item and not self.error else None
            for request in item:
                if refusal:
                    request.fail(EngineError(refusal))
                else:
                    engine.scheduler.add(request)
        return True

    def _next_item(self, engine: Engine) -> Sequence[Request] | _Call | None:
        """Waits for the inbox. If that takes too long, it puts the engine to sleep meanwhile."""
        if self._sleep_idle_seconds is not None and not (engine.is_asleep or engine.scheduler.requests):
            with suppress(queue.Empty):
                return self._wait_for_inbox(self._sleep_idle_seconds)
            self._iterations += 1
            if (refusal := engine.sleep()) and refusal != self._sleep_refusal:
                self._sleep_refusal = refusal
                log.warning("%s", refusal)
        return self._wait_for_inbox(None)

    def _wait_for_inbox(self, seconds: int | None) -> Sequence[Request] | _Call | None:
        self._is_idle = True
        try:
            return self._inbox.get(timeout=seconds)
        finally:
            self._is_idle = False

    def _run_call(self, call: _Call, engine: Engine) -> None:
        self._call, self._iterations = call, self._iterations + 1
        try:
            if not self.error:
                call.result.set_result(call.work(engine))
        finally:
            self._call = None
            if not call.result.done():
                call.result.set_exception(EngineError(str(self.error or "The engine has failed.")))
