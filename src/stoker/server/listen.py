"""Opens the listening socket, and runs uvicorn on it until a signal comes or the engine fails."""

import asyncio
import errno
import ipaddress
import logging
import math
import os
import signal
import socket
import threading
import time
from types import FrameType
from typing import Any

import uvicorn

from stoker.chat.defaults import ChatDefaults
from stoker.engine.loop import ClosedError
from stoker.engine.watchdog import HungError
from stoker.errors import EngineError, StokerError
from stoker.llm import LLM
from stoker.server.access import Access
from stoker.server.app import create_app
from stoker.server.limits.descriptors import LimitedServer
from stoker.server.limits.unread import UnreadClosingServer

log = logging.getLogger("stoker")

DRAIN_SECONDS = 60.0  # for the open requests, after SIGTERM
CLOSING_SECONDS = 80.0  # for saving context after that, which has a limit of its own
INTERRUPT_SECONDS = 5.0  # for both together, after Ctrl-C
FAILED_SECONDS = 2.0  # for /health to report an engine's failure before the server stops


def listen(host: str, port: int) -> socket.socket:
    """Binds the port. Clients that connect before a `Server` runs on it wait in the backlog."""
    try:
        listener = socket.create_server((host, port), family=_family(host))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StokerError(
                f"Port {port} on {host} is in use. Stop what holds it, or pick another --port."
            ) from error
        raise StokerError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Check --host and --port."
        ) from error
    # Connections inherit this. asyncio would not set it on a socket made this way, and tokens would wait for ACKs.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_loopback(host: str) -> bool:
    """Tells whether only this machine could reach a server on `host`, which is an address or a name."""
    try:
        found = socket.getaddrinfo(host, None, _family(host))
    except (OSError, UnicodeError) as error:
        raise StokerError(f"Cannot listen on {host}: {error}. Check --host.") from None
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(LimitedServer, UnreadClosingServer):
    """The server of one engine. `run([listener])` serves until a signal, `should_exit` or the engine's failure.

    `run` then closes `llm`. It raises `EngineError` after a failure, and passes a signal on to the previous handler.
    """

    def __init__(
        self,
        llm: LLM,
        model_name: str,
        access: Access | None = None,
        dialect: str = "auto",
        defaults: ChatDefaults | None = None,
    ) -> None:
        app = create_app(llm, model_name, access or Access(), dialect, defaults)
        plain: dict[str, Any] = {"loop": "asyncio", "http": "h11"}  # not uvloop or httptools, which Ray installs
        super().__init__(uvicorn.Config(app, lifespan="off", log_level="warning", timeout_graceful_shutdown=2, **plain))
        self._llm, self._state = llm, app.state
        self._stops_at = math.inf  # by `time.monotonic`
        self._timers: list[threading.Timer] = []

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            super().run(sockets)
        finally:
            for timer in self._timers:
                timer.cancel()

    def drain(self) -> None:
        """Refuses new requests, and stops once the open ones and their saves of context have ended."""
        log.info("Stopping. Open requests have %.0f s to end; Ctrl-C or another SIGTERM ends them now.", DRAIN_SECONDS)
        self._state.is_stopping = True
        self._stop_within(DRAIN_SECONDS)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._captured_signals[:] = [sig]  # only one, since a second would interrupt the handling of the first
        if sig == signal.SIGTERM and not self._state.is_stopping:
            self.drain()
            self._exit_within(DRAIN_SECONDS + CLOSING_SECONDS, 128 + sig)
        else:
            self._state.is_stopping = self.should_exit = True
            self._exit_within(INTERRUPT_SECONDS, 128 + sig)

    async def on_tick(self, counter: int) -> bool:
        if self._has_failed:
            if self._stop_within(FAILED_SECONDS):
                self._exit_within(CLOSING_SECONDS, 1)
        elif self._state.is_stopping and not (self.server_state.tasks or self._llm.status()["kv_tokens_used"]):
            return True
        return await super().on_tick(counter) or time.monotonic() > self._stops_at

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # The engine closes first, which ends each open request with a readable error. uvicorn would wait for them.
        await asyncio.to_thread(self._llm.close)
        await super().shutdown(sockets)
        if isinstance(self._llm.error, HungError) and threading.current_thread() is threading.main_thread():
            self._exit_now(1)  # an orderly exit would wait for the device
        if self._has_failed:
            raise EngineError(str(self._llm.error))

    @property
    def _has_failed(self) -> bool:
        return self._llm.error is not None and not isinstance(self._llm.error, ClosedError)

    def _stop_within(self, seconds: float) -> bool:
        """Sets a deadline for stopping, and returns whether it is earlier than the previous one."""
        planned, self._stops_at = self._stops_at, min(self._stops_at, time.monotonic() + seconds)
        return self._stops_at < planned

    def _exit_within(self, seconds: float, status: int) -> None:
        """Ends the process after `seconds`, even if a device or a store hangs. Only the main thread's server does."""
        if threading.current_thread() is threading.main_thread():
            self._timers.append(timer := threading.Timer(seconds, self._exit_now, [status]))
            timer.daemon = True
            timer.start()

    def _exit_now(self, status: int) -> None:
        log.warning("%sExiting without waiting for a step or a save.", f"{self._llm.error} " * self._has_failed)
        for handler in log.handlers:
            handler.flush()
        os._exit(status)  # Python would abort if it exited under a thread in native code
