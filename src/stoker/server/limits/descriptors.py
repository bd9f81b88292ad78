"""Keeps clients from taking the file descriptors that the engine needs, such as for reading experts from disk."""

import asyncio
import logging
import resource
import socket

import psutil
import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.server.activity.request_log import RequestLog
from stoker.server.errors import RequestError, error_response

log = logging.getLogger("stoker")

_RESERVED = 128  # descriptors for reads of the checkpoint, stores, traces, imports and child processes
_RESERVED_FOR_GET = 16  # connections that POSTs cannot use, so that /health and /metrics are answered
_RETRY_SECONDS = 0.02
_ACCEPTED_AT_ONCE = 16  # so that a burst of new clients does not hold up the connected ones


def connection_limit() -> int:
    """Raises the soft limit on descriptors to the hard one, and returns how many connections then fit."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    free = hard - psutil.Process().num_fds()
    return max(1, free - min(_RESERVED, free // 2))


class LimitedServer(uvicorn.Server):
    """Accepts up to `connection_limit` connections. Further clients wait in the listener's backlog."""

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._limit = connection_limit()
        self._connecting: set[asyncio.Task[object]] = set()
        self.config.loaded_app = _RefuseExcess(
            self.config.loaded_app, max(self._limit - _RESERVED_FOR_GET, self._limit // 2)
        )
        await super().startup([])  # asyncio's own server would accept until no descriptor is left
        self._accepting = [asyncio.create_task(self._accept(listener)) for listener in sockets or ()]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._accepting:
            task.cancel()
        await asyncio.gather(*self._accepting, *self._connecting, return_exceptions=True)
        await super().shutdown(sockets)

    async def _accept(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        listener.listen(self.config.backlog)
        loop, is_failing = asyncio.get_running_loop(), False
        while True:
            while len(self.server_state.connections) + len(self._connecting) >= self._limit:
                await asyncio.sleep(_RETRY_SECONDS)
            if len(self._connecting) >= _ACCEPTED_AT_ONCE:
                await asyncio.wait(self._connecting)
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError as error:  # such as when the whole machine is out of descriptors
                if not is_failing:
                    log.warning("New clients have to wait: %s.", error.strerror)
                is_failing = True
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            is_failing = False
            self._connecting.add(task := asyncio.create_task(loop.connect_accepted_socket(self._protocol, connection)))
            task.add_done_callback(self._connecting.discard)

    def _protocol(self) -> asyncio.Protocol:
        state = {"config": self.config, "server_state": self.server_state, "app_state": self.lifespan.state}
        return self.config.http_protocol_class(**state)


class _RefuseExcess:
    """Answers a POST with 429 while `limit` others are open, and hangs up so that its descriptor is free at once."""

    def __init__(self, app: ASGIApp, limit: int) -> None:
        self._app, self._limit, self._open = app, limit, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_post = scope.get("method") == "POST"
        if is_post and self._open >= self._limit:
            await RequestLog(self._refuse)(scope, receive, send)
            return
        self._open += is_post
        try:
            await self._app(scope, receive, send)
        finally:
            self._open -= is_post

    async def _refuse(self, scope: Scope, receive: Receive, send: Send) -> None:
        while (await receive()).get("more_body"):  # closing on unread bytes would reset the connection
            continue
        error = RequestError(
            f"{self._limit} requests are open, which is all that the server's limit on file descriptors allows. "
            "Try again later, or raise that limit with `ulimit -n` or systemd's LimitNOFILE.",
            status=429,
        )
        response = error_response(scope["path"], error)
        response.headers["Connection"] = "close"
        await response(scope, receive, send)
