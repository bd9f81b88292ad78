"""One engine and the usual application, in a process of Ray's."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass

import ray
from ray import serve
from ray.serve._private import replica as serve_replica
from starlette.types import Message

from stoker.errors import EngineError
from stoker.llm import LLM
from stoker.options import Options
from stoker.server.access import Access
from stoker.server.app import create_app
from stoker.server.replicas.call import MAX_UNCONFIRMED_BYTES, REPLICA_HEADER, Call, Whole

log = logging.getLogger("stoker")


@dataclass(frozen=True)
class Settings:
    model: str
    options: Options
    name: str
    access: Access
    dialect: str


class _Window:
    """Holds a stream back while its client is far behind, as a full socket does on a single server."""

    def __init__(self) -> None:
        self._sent = self._confirmed = 0
        self._has_moved = asyncio.Event()

    def confirm(self, total_bytes: int) -> None:
        self._confirmed = max(self._confirmed, total_bytes)
        self._has_moved.set()

    async def take(self, nbytes: int) -> None:
        while self._sent - self._confirmed > MAX_UNCONFIRMED_BYTES:
            self._has_moved.clear()
            await self._has_moved.wait()
        self._sent += nbytes


class Replica:
    def __init__(self, settings: Settings) -> None:
        log.setLevel(logging.INFO)
        log.addHandler(logging.StreamHandler())
        log.propagate = False
        _listen_as_the_node_does()
        try:
            self._llm = LLM(settings.model, **asdict(settings.options))
        except Exception as error:
            log.error("Replica %d cannot start: %s", _number(), str(error).partition("\n")[0])
            raise
        self._app = create_app(self._llm, settings.name, settings.access, settings.dialect)
        self._running: set[asyncio.Task[None]] = set()
        self._windows: dict[str, _Window] = {}  # by the ids of their calls
        log.info("Replica %d is ready, as process %d", _number(), os.getpid())

    async def stream(self, call: Call) -> AsyncIterator[list[Message]]:
        """The response's ASGI messages, with those that are waiting sent together."""
        outbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": call.body})
        task = asyncio.create_task(self._run(call, inbox, outbox))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        try:
            while True:
                messages = [await outbox.get(), *(outbox.get_nowait() for _ in range(outbox.qsize()))]
                yield list(filter(None, messages))
                if not messages[-1]:
                    return
        finally:
            inbox.put_nowait({"type": "http.disconnect"})  # Ray cancels us when the client leaves

    async def confirm(self, call_id: str, total_bytes: int) -> None:
        """The front has passed on so much of this call's response. Every replica is told."""
        if window := self._windows.get(call_id):
            window.confirm(total_bytes)

    async def whole(self, call: Call) -> Whole:
        start, *parts = [message async for messages in self.stream(call) for message in messages]
        body, id_ = b"".join(part["body"] for part in parts), serve.get_replica_context().replica_id.unique_id
        return Whole(start["status"], _number(), id_, start["headers"], body)

    async def check_health(self) -> None:
        if self._llm.error:
            log.error("Replica %d has failed: %s", _number(), self._llm.error)
            raise EngineError(str(self._llm.error))

    def __del__(self) -> None:
        """Ray calls this once the requests have ended. It completes the saves."""
        if hasattr(self, "_llm"):
            self._llm.close()

    async def _run(self, call: Call, inbox: asyncio.Queue[Message], outbox: asyncio.Queue[Message]) -> None:
        window = _Window()
        if call.id:
            self._windows[call.id] = window

        async def send(message: Message) -> None:
            if call.id and message.get("more_body"):
                await window.take(len(message["body"]))
            if "headers" in message:
                message["headers"] = [*message["headers"], (REPLICA_HEADER.encode(), b"%d" % _number())]
            outbox.put_nowait(message)

        try:
            await self._app(call.scope, inbox.get, send)
        except Exception:
            log.exception("A request failed.")
        finally:
            self._windows.pop(call.id, None)
            outbox.put_nowait({})


def _number() -> int:
    return serve.get_replica_context().rank.rank


def _listen_as_the_node_does() -> None:
    """Once we are built, Serve opens a gRPC port on every interface, even in a Ray that is on loopback."""
    if ray.util.get_node_ip_address() == "127.0.0.1":
        add_port = serve_replica.add_port_to_grpc_server
        serve_replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")
