"""Shares the server's memory and threads between requests that arrive at once.

Each request has a `Reservation` from its first byte to the end of its response. Through it the request reserves memory
before using it, and waits until it may be *prepared*: parsed, rendered and tokenized. Both limits depend on the
request's size, so large requests compete only with each other and never hold up small ones.
"""

import asyncio
import threading
from contextvars import ContextVar

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stoker.chat.cancellation import cancelled, stop_if_cancelled
from stoker.server.errors import RequestError

_KIB, _MIB = 2**10, 2**20
# Pairs of (size, total): a request that reserves over `size` is refused if all together would pass `total`.
MEMORY_LIMITS = ((32 * _MIB, 1024 * _MIB), (_MIB, 1536 * _MIB))
# Pairs of (size, count): only `count` requests over `size` are prepared at once. Smaller ones never wait.
_PREPARED_AT_ONCE = ((2 * _MIB, 1), (64 * _KIB, 2))

_reservation: ContextVar["Reservation"] = ContextVar("reservation")


def current_reservation() -> "Reservation":
    """Returns the reservation of the request that is being handled."""
    return _reservation.get()


class Admission:
    """The ASGI middleware that gives each request a `Reservation`. Only the event loop may use either."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self.reserved_bytes = 0
        self.semaphores = [(size, asyncio.Semaphore(count)) for size, count in _PREPARED_AT_ONCE]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reservation = Reservation(self, receive)
        _reservation.set(reservation)
        cancelled.set(reservation.has_left)
        try:
            await self._app(scope, reservation.receive, send)
        finally:
            reservation.close()


class Reservation:
    """One request's share of memory and of the right to be prepared. It also notices when the client leaves."""

    def __init__(self, admission: Admission, receive: Receive) -> None:
        self.has_left = threading.Event()
        self._admission, self._receive = admission, receive
        self._reserved_bytes = 0
        self._held_semaphore: asyncio.Semaphore | None = None
        self._watcher: asyncio.Task[Message] | None = None

    def reserve(self, nbytes: int) -> None:
        """Sets more memory aside until the response has ended, or refuses the request."""
        own, total = self._reserved_bytes + nbytes, self._admission.reserved_bytes + nbytes
        for size, limit in MEMORY_LIMITS:
            if own > size and total > limit:
                message = f"The open requests are at their limit of {limit // _MIB:,} MiB of memory. Try again later."
                raise RequestError(message, status=429)
        self._reserved_bytes, self._admission.reserved_bytes = own, total

    async def start_preparing(self, size: int) -> None:
        """Waits until a request of this many bytes may be prepared. Its body must have been read."""
        self._watcher = self._watcher or asyncio.create_task(self._watch())
        semaphore = next((semaphore for threshold, semaphore in self._admission.semaphores if size > threshold), None)
        if semaphore and semaphore is not self._held_semaphore:
            self.finish_preparing()
            await semaphore.acquire()
            self._held_semaphore = semaphore
        stop_if_cancelled()

    def finish_preparing(self) -> None:
        if self._held_semaphore:
            self._held_semaphore.release()
            self._held_semaphore = None

    def close(self) -> None:
        self.finish_preparing()
        self._admission.reserved_bytes -= self._reserved_bytes
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None  # or its traceback would hold the request in a cycle until a full collection

    async def receive(self) -> Message:
        """Replaces ASGI's `receive`, so that the application hears of a disconnect that the watcher has consumed."""
        return await (asyncio.shield(self._watcher) if self._watcher else self._receive())

    async def _watch(self) -> Message:
        message = await self._receive()  # after the body, the only message is the disconnect
        self.has_left.set()
        return message
