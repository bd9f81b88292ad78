"""The socket, and the uvicorn server on it."""

import asyncio
import errno
import socket

import uvicorn

from stoker.engine.llm import LLM
from stoker.errors import StokerError
from stoker.server.access import Access
from stoker.server.app import create_app


def listen(host: str, port: int) -> socket.socket:
    """Takes the port. Clients that connect before a `Server` runs on it wait in the backlog."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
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


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """`run([listener])` serves until a signal comes or `should_exit` is set, and closes `llm`."""

    def __init__(self, llm: LLM, model_name: str, access: Access | None = None, dialect: str = "auto") -> None:
        app = create_app(llm, model_name, access or Access(), dialect)
        super().__init__(uvicorn.Config(app, lifespan="off", log_level="warning", timeout_graceful_shutdown=2))
        self._llm = llm

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # First, because uvicorn waits for the open requests, and this ends each with an error that its client can read.
        await asyncio.to_thread(self._llm.close)
        await super().shutdown(sockets)
