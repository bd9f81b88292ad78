"""Ties a generation to its client's connection, so that work stops when the client leaves."""

import asyncio
from collections.abc import AsyncIterator

from fastapi import Request
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from stoker.output import Output
from stoker.server.generation import Generation


class EventStream(StreamingResponse):
    """A response of server-sent events that cancels its generation when it ends for any reason."""

    def __init__(self, generation: Generation, events: AsyncIterator[bytes]) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or nginx would hold events back
        super().__init__(events, media_type="text/event-stream", headers=headers)
        self._generation = generation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A `finally` inside `events` would not do: Starlette abandons that generator, perhaps before it starts.
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._generation.cancel()


async def wait_for_outputs(request: Request, generation: Generation) -> list[list[Output]]:
    """Returns every choice's pieces, or raises `ClientDisconnect`. The request's body must have been read."""
    outputs = asyncio.ensure_future(generation.outputs())
    left = asyncio.ensure_future(request.receive())  # after the body, the only message is the disconnect
    try:
        await asyncio.wait([outputs, left], return_when=asyncio.FIRST_COMPLETED)
        if not outputs.done():
            raise ClientDisconnect
        return outputs.result()
    finally:
        outputs.cancel()
        left.cancel()
        generation.cancel()
