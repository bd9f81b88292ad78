"""A replica: one engine and the single server's application, in a Ray actor."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass

import ray
from ray import serve
from ray.serve._private import replica as serve_replica
from starlette.types import Message

from stoker.chat.defaults import ChatDefaults, SamplingDefaults
from stoker.errors import EngineError
from stoker.llm import LLM
from stoker.options import Options
from stoker.server.access import Access
from stoker.server.activity.request_log import REPLICA
from stoker.server.app import create_app
from stoker.server.replicas.protocol import MAX_UNCONFIRMED_BYTES, REPLICA_HEADER, BufferedResponse, ForwardedRequest

log = logging.getLogger("stoker")


@dataclass(frozen=True)
class ReplicaSettings:
    model: str
    options: Options
    name: str
    access: Access
    dialect: str
    sampling: SamplingDefaults
    chat: ChatDefaults
    log_level: str = "info"


class _FlowControl:
    """Holds a stream back while its client is far behind, as a full socket does on a single server."""

    def __init__(self) -> None:
        self._sent = self._confirmed = 0
        self._has_advanced = asyncio.Event()

    def confirm(self, total_bytes: int) -> None:
        self._confirmed = max(self._confirmed, total_bytes)
        self._has_advanced.set()

    async def wait_to_send(self, nbytes: int) -> None:
        while self._sent - self._confirmed > MAX_UNCONFIRMED_BYTES:
            self._has_advanced.clear()
            await self._has_advanced.wait()
        self._sent += nbytes


class Replica:
    def __init__(self, settings: ReplicaSettings) -> None:
        start_log(settings.log_level)
        _keep_grpc_on_loopback()
        try:
            self._llm = LLM(settings.model, **asdict(settings.options))
        except Exception as error:
            log.error("Replica %d cannot start: %s", _replica_index(), str(error).partition("\n")[0])
            raise
        self._llm.sampling_defaults |= settings.sampling.given()
        self._app = create_app(self._llm, settings.name, settings.access, settings.dialect, settings.chat)
        self._running: set[asyncio.Task[None]] = set()
        self._flow_controls: dict[str, _FlowControl] = {}  # by request id
        log.info("Replica %d is ready, as process %d", _replica_index(), os.getpid())

    async def stream(self, forwarded: ForwardedRequest) -> AsyncIterator[list[Message]]:
        """Yields the response's ASGI messages, batching those that are waiting."""
        outbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": forwarded.body})
        task = asyncio.create_task(self._run(forwarded, inbox, outbox))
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

    async def confirm(self, request_id: str, total_bytes: int) -> None:
        """Notes how much of a response the front has passed on. The front tells every replica."""
        if flow_control := self._flow_controls.get(request_id):
            flow_control.confirm(total_bytes)

    async def buffered(self, forwarded: ForwardedRequest) -> BufferedResponse:
        start, *parts = [message async for messages in self.stream(forwarded) for message in messages]
        body, id_ = b"".join(part["body"] for part in parts), serve.get_replica_context().replica_id.unique_id
        return BufferedResponse(start["status"], _replica_index(), id_, start["headers"], body)

    async def check_health(self) -> None:
        if self._llm.error:
            log.error("Replica %d has failed: %s", _replica_index(), self._llm.error)
            raise EngineError(str(self._llm.error))

    def __del__(self) -> None:
        """Closes the engine, which completes its saves of context. Ray calls this once the requests have ended."""
        if hasattr(self, "_llm"):
            self._llm.close()

    async def _run(
        self, forwarded: ForwardedRequest, inbox: asyncio.Queue[Message], outbox: asyncio.Queue[Message]
    ) -> None:
        flow_control = _FlowControl()
        if forwarded.id:
            self._flow_controls[forwarded.id] = flow_control

        async def send(message: Message) -> None:
            if forwarded.id and message.get("more_body"):
                await flow_control.wait_to_send(len(message["body"]))
            if "headers" in message:
                message["headers"] = [*message["headers"], (REPLICA_HEADER.encode(), b"%d" % _replica_index())]
            outbox.put_nowait(message)

        try:
            await self._app(forwarded.scope | {REPLICA: _replica_index()}, inbox.get, send)
        except Exception:
            log.exception("A request failed.")
        finally:
            self._flow_controls.pop(forwarded.id, None)
            outbox.put_nowait({})


def start_log(level: str) -> None:
    """Sends an actor's log to its standard error, which Ray passes on."""
    log.setLevel(level.upper())
    log.handlers, log.propagate = [logging.StreamHandler()], False


def _replica_index() -> int:
    return serve.get_replica_context().rank.rank


def _keep_grpc_on_loopback() -> None:
    """Keeps a replica's gRPC port on loopback in a local Ray. Serve would open it on every interface."""
    if ray.util.get_node_ip_address() == "127.0.0.1":
        add_port = serve_replica.add_port_to_grpc_server
        serve_replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")
