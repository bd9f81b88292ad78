"""Lets a thread that prepares a prompt stop once nobody waits for it."""

import threading
from contextvars import ContextVar

# The server sets the event when the client leaves. `asyncio.to_thread` carries the variable into its thread.
cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


class PreparationCancelledError(Exception):
    """The client has left."""


def stop_if_cancelled() -> None:
    """Raises if the client has left. Long work calls this between its parts."""
    if (event := cancelled.get()) and event.is_set():
        raise PreparationCancelledError
