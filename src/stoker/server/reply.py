"""Sends a generation's output as one JSON body or as server-sent events, and cancels it if the client leaves."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic_core import to_json

from stoker.chat.conversation import Json
from stoker.errors import EngineError
from stoker.output import Output
from stoker.server.activity.timings import PromptProgress
from stoker.server.disconnect import EventStream, wait_for_outputs
from stoker.server.errors import INTERNAL_ERROR
from stoker.server.generation import Generation
from stoker.server.large_json import encode_in_parts

log = logging.getLogger("stoker")

KEEP_ALIVE_SECONDS = 10.0  # agents hang up after 300 s of silence, and proxies often after 60


class Reply(ABC):
    """The response to one request. Each API's subclass gives the body and the events their shape."""

    def __init__(self, generation: Generation, with_progress: bool = False) -> None:
        self._generation = generation
        self._with_progress = with_progress

    @abstractmethod
    def full_body(self, answers: list[list[Output]]) -> Json:
        """Returns the body of a response that is not streamed, from each choice's pieces, for `encode_in_parts`."""

    @abstractmethod
    def start_events(self) -> Iterator[bytes]:
        """Yields the events that open a stream, before the first token."""

    @abstractmethod
    def piece_events(self, index: int, piece: Output) -> Iterator[bytes]: ...

    def progress_events(self, progress: PromptProgress) -> Iterator[bytes]:
        """Yields the events that `return_progress` asks for, in an API that has it."""
        return iter(())

    @abstractmethod
    def keep_alive_events(self) -> Iterator[bytes]:
        """Yields what this API's clients accept as a sign of life during a silence."""

    @abstractmethod
    def end_events(self) -> Iterator[bytes]: ...

    @abstractmethod
    def error_events(self, error: EngineError) -> Iterator[bytes]: ...

    async def respond(self, request: Request, stream: bool) -> Response:
        if stream:
            return EventStream(self._generation, self._events())
        answers = await wait_for_outputs(request, self._generation)
        body = await run_in_threadpool(lambda: encode_in_parts(self.full_body(answers)))  # it may run to megabytes
        return Response(body, media_type="application/json")

    async def _events(self) -> AsyncIterator[bytes]:
        """Yields the stream. Pieces can come with nothing to send, as while a call inside reasoning is held back."""
        yield await _join_on_thread(self.start_events())
        sent = time.monotonic()
        try:
            async for item in self._generation.pieces(KEEP_ALIVE_SECONDS, self._with_progress):
                if isinstance(item, PromptProgress):
                    data = b"".join(self.progress_events(item))
                else:
                    data = await self._events_for(*item) if item else b""
                if not data and (item is None or time.monotonic() >= sent + KEEP_ALIVE_SECONDS):
                    data = b"".join(self.keep_alive_events())
                if data:
                    sent = time.monotonic()
                    yield data
                    await asyncio.sleep(0)  # without this a backlog would hold the loop, and hide a disconnect
            yield await _join_on_thread(self.end_events())
        except EngineError as error:
            self._generation.record.fail(503, str(error))
            yield b"".join(self.error_events(error))
        except Exception:  # the status has gone out, so only an event can tell the client
            log.exception("A request has failed")
            self._generation.record.fail(500, INTERNAL_ERROR)
            yield b"".join(self.error_events(EngineError(INTERNAL_ERROR)))

    def _timings(self) -> Json:
        return {"timings": self._generation.timings.report()}

    async def _events_for(self, index: int, piece: Output) -> bytes:
        """Encodes a piece, on a thread if it has a prompt's logprobs or is the last, which may store a response."""
        events = self.piece_events(index, piece)
        return await _join_on_thread(events) if piece.prompt_logprobs or piece.finish_reason else b"".join(events)


async def _join_on_thread(events: Iterator[bytes]) -> bytes:
    """Runs a generator of events on a thread, and joins what it yields."""
    return await run_in_threadpool(b"".join, events)


def data_event(data: Json, encode: Callable[..., bytes] = to_json) -> bytes:
    # ASCII only: some clients split lines at U+2028 and U+0085 too.
    return b"data: %b\n\n" % encode(data, ensure_ascii=True)


def named_event(kind: str, **fields: object) -> bytes:
    return f"event: {kind}\n".encode() + data_event({"type": kind, **fields})


def discard(events: Iterable[bytes]) -> None:
    """Runs a generator of events only for its side effects, for a reply that builds its full body as it streams."""
    for _ in events:
        pass
