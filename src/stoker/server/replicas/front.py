"""The front: takes every request at one address and forwards it to a replica, which checks and answers it."""

import asyncio
import uuid
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fastapi import Request, Response
from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from pydantic_core import from_json, to_json
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from stoker.chat.cancellation import PreparationCancelledError
from stoker.errors import EngineError
from stoker.server.access import Access
from stoker.server.activity.record import current_record
from stoker.server.activity.request_log import BROADCAST, RequestLog, newest_first
from stoker.server.body import is_too_large, reserve_chunk
from stoker.server.errors import RequestError, error_response
from stoker.server.limits.admission import Admission, current_reservation
from stoker.server.paths import route_of
from stoker.server.replicas.affinity import Affinity
from stoker.server.replicas.protocol import CONFIRM_EVERY_BYTES, BufferedResponse, ForwardedRequest

_SCOPE = ("type", "http_version", "method", "scheme", "path", "root_path", "query_string", "headers")
_SLEEP_ROUTES = "/sleep", "/wake_up"
_FOR_EVERY_REPLICA = "/gpu-memory", *_SLEEP_ROUTES
_BROADCAST_SECONDS = 10
_TRIES = 2  # a request that is itself the cause must not bring down every replica
_STOPPED = "The replica that had this request has stopped. Send it again."
_NONE_READY = "No replica is ready. The server's log says why."


class _ClientConnection:
    def __init__(self, forwarded: ForwardedRequest, send: Send) -> None:
        self._forwarded, self._send = forwarded, send
        self.has_started = self.has_ended = False
        self.sent_bytes = 0

    async def send(self, message: Message) -> None:
        self.has_started, self.has_ended = True, "body" in message and not message.get("more_body")
        await self._send(message)
        self.sent_bytes += len(message.get("body", b""))

    async def fail_if_open(self) -> None:
        if self.has_ended:
            return
        failure = error_response(_route(self._forwarded), EngineError(_STOPPED))
        if not self.has_started:
            await self.send({"type": "http.response.start", "status": 503, "headers": failure.raw_headers})
            await self.send({"type": "http.response.body", "body": failure.body})
        else:  # the clients of all three APIs raise this event
            await self.send({"type": "http.response.body", "body": b"event: error\ndata: %b\n\n" % bytes(failure.body)})


class Front:
    """The front's ASGI application. It keeps no state between requests, so several may run."""

    def __init__(self, replicas: DeploymentHandle, access: Access) -> None:
        self._replicas, self._access = replicas, access
        self._app = RequestLog(Admission(self._handle_until_client_leaves))
        self._confirming: set[asyncio.Task[None]] = set()
        self.stopping = asyncio.Event()  # ends the open requests with an error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._app(scope, receive, send)

    async def _handle_until_client_leaves(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect, PreparationCancelledError):
            await self._handle(scope, receive, send)

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        forwarded = ForwardedRequest({key: scope[key] for key in _SCOPE if key in scope})
        try:
            if request.method == "POST":
                forwarded = replace(forwarded, body=await self._body(request))
        except RequestError as error:
            await error_response(_route(forwarded), error)(scope, receive, send)
            return
        if request.method != "POST" or _route(forwarded) in _FOR_EVERY_REPLICA:
            await (await self._broadcast_response(forwarded))(scope, receive, send)
            return
        await current_reservation().start_preparing(len(forwarded.body))
        affinity = await asyncio.to_thread(Affinity.of, forwarded.body, request.headers.get("x-session-id", ""))
        current_reservation().finish_preparing()
        client = _ClientConnection(forwarded, send)
        relay = asyncio.ensure_future(self._relay(forwarded, affinity, client))
        ends = asyncio.ensure_future(receive()), asyncio.ensure_future(self.stopping.wait())  # a disconnect, or a stop
        try:
            await asyncio.wait([relay, *ends], return_when=asyncio.FIRST_COMPLETED)
            current_record.get().is_logged = not (client.has_ended or ends[0].done())  # or else the replica logs it
        finally:
            for task in (relay, *ends):
                task.cancel()
        with suppress(asyncio.CancelledError):
            await relay
        await client.fail_if_open()

    async def _body(self, request: Request) -> bytes:
        """Reads the body within the memory budget. Of one that a replica will refuse, it keeps only enough for that."""
        body, text, has_key = bytearray(), 0, True
        try:
            await self._access.check_key(request)
        except RequestError:
            has_key = False
        async for chunk in request.stream():
            if has_key and not is_too_large(len(body), text):
                text += reserve_chunk(chunk, len(body))
                body += chunk
        return bytes(body)

    async def _relay(self, forwarded: ForwardedRequest, affinity: Affinity, client: _ClientConnection) -> None:
        session = await self._replica_with_response(forwarded, affinity.previous_response) or affinity.key
        forwarded, confirmed = replace(forwarded, id=uuid.uuid4().hex), 0
        stream = self._replicas.options(method_name="stream", stream=True, session_id=session)
        for _ in range(_TRIES):
            response: Any = stream.remote(forwarded)
            try:
                with suppress(RayError, RayServeException):
                    async for messages in response:
                        for message in messages:
                            await client.send(message)
                        if client.sent_bytes >= confirmed + CONFIRM_EVERY_BYTES and not client.has_ended:
                            confirmed = client.sent_bytes
                            self._confirming.add(task := asyncio.create_task(self._confirm(forwarded, confirmed)))
                            task.add_done_callback(self._confirming.discard)
            finally:
                if not client.has_ended:
                    response.cancel()
            if client.has_started:
                return

    async def _confirm(self, forwarded: ForwardedRequest, total_bytes: int) -> None:
        """Tells the replicas how much the client has taken. It runs as a task, so that the stream does not wait."""
        with suppress(TimeoutError, RayServeException):
            replies = self._replicas.broadcast("confirm", forwarded.id, total_bytes)
            await replies.results_async(timeout_s=_BROADCAST_SECONDS, return_exceptions=True)

    async def _replica_with_response(self, forwarded: ForwardedRequest, response_id: str) -> str:
        """Returns the id of the replica that has stored this response, or an empty string."""
        if not response_id:
            return ""
        path = f"{forwarded.scope.get('root_path', '')}/v1/responses/{response_id}"
        responses = await self._broadcast(ForwardedRequest(forwarded.scope | {"method": "GET", "path": path}))
        return next((reply.replica_id for reply in responses if reply.status == 200), "")

    async def _broadcast_response(self, forwarded: ForwardedRequest) -> Response:
        """Asks every replica and returns the lowest status, since any may be the healthy one or hold a response.

        Sleeping and waking have failed if any replica has refused.
        """
        if not (responses := await self._broadcast(forwarded)):
            return error_response(_route(forwarded), EngineError(_NONE_READY))
        sign = -1 if _route(forwarded) in _SLEEP_ROUTES else 1
        best = min(responses, key=lambda reply: (sign * reply.status, reply.replica_index))
        response = Response(best.body, best.status)
        response.raw_headers = best.headers
        if best.status == 200 and forwarded.scope["method"] == "GET" and (merge := _MERGES.get(_route(forwarded))):
            response.body = merge([reply for reply in responses if reply.status == 200])
            response.headers["content-length"] = str(len(response.body))
        return response

    async def _broadcast(self, forwarded: ForwardedRequest) -> list[BufferedResponse]:
        forwarded = replace(forwarded, scope=forwarded.scope | {BROADCAST: True})
        with suppress(TimeoutError, RayServeException):
            replies = self._replicas.broadcast("buffered", forwarded)
            results = await replies.results_async(timeout_s=_BROADCAST_SECONDS, return_exceptions=True)
            return [result for result in results if isinstance(result, BufferedResponse)]
        return []


def _route(forwarded: ForwardedRequest) -> str:
    return route_of(forwarded.scope)


class _MetricFamilies(dict[str, Metric], Collector):
    def collect(self) -> list[Metric]:
        return list(self.values())


def _merged_metrics(responses: list[BufferedResponse]) -> bytes:
    families = _MetricFamilies()
    for reply in responses:
        for family in text_string_to_metric_families(reply.body.decode()):
            merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            for sample in family.samples:
                merged.add_sample(sample.name, sample.labels | {"engine": str(reply.replica_index)}, sample.value)
    return generate_latest(families)


def _merged_figures(responses: list[BufferedResponse]) -> bytes:
    """Returns the page's figures of the replica with the lowest number, with the requests of all."""
    figures = [from_json(reply.body) for reply in sorted(responses, key=lambda reply: reply.replica_index)]
    return to_json(figures[0] | {"requests": newest_first(row for each in figures for row in each["requests"])})


_MERGES = {"/metrics": _merged_metrics, "/page/figures": _merged_figures}
