"""What OpenAI's two completion APIs share: the sampling fields, and the envelope around their choices."""

import asyncio
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any, ClassVar

from fastapi import Request, Response
from pydantic import Field, field_validator
from pydantic_core import to_json

from stoker.engine.output import Output
from stoker.engine.sampling import Sampling
from stoker.errors import EngineError
from stoker.server.body import Fields, Items
from stoker.server.bridge import Generation, Usage
from stoker.server.connection import EventStream, wait_for_outputs
from stoker.server.errors import describe

MAX_N = 128
LEAST_LOGPROB = -9999.0  # the specification's stand-in for minus infinity, which JSON lacks

Json = dict[str, Any]


class SamplingFields(Fields):
    """The fields that `Sampling` has under the same name. It supplies their defaults and checks their ranges."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _stop_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def sampling(self, **more: Any) -> Sampling:
        return Sampling(**self.model_dump(include=set(SamplingFields.model_fields), exclude_none=True), **more)


class StreamOptions(Fields):
    include_usage: bool = False


class CommonFields(SamplingFields):
    n: int = Field(1, ge=1, le=MAX_N)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class Reply(ABC):
    """One response. Each API says what its choices look like."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, generation: Generation, model_name: str) -> None:
        self._generation = generation
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model_name}

    @abstractmethod
    def whole_choice(self, index: int, output: Output) -> Json:
        """A finished answer's own fields: all but `index` and `finish_reason`."""

    @abstractmethod
    def chunk_choice(self, index: int, piece: Output) -> Json:
        """Likewise for one piece of a stream."""

    def opening_choice(self) -> Json | None:
        """Likewise for a chunk that goes out before an answer's first piece, if the API has one."""
        return None

    async def respond(self, request: Request, fields: CommonFields) -> Response:
        if fields.stream:
            return EventStream(self._generation, self._events(fields.stream_options.include_usage))
        outputs = await wait_for_outputs(request, self._generation)
        # A batch of scored prompts runs to megabytes.
        return Response(await asyncio.to_thread(self._whole, outputs), media_type="application/json")

    def _whole(self, outputs: list[Output]) -> bytes:
        choices = [
            {"index": index, **self.whole_choice(index, output), "finish_reason": output.finish_reason}
            for index, output in enumerate(outputs)
        ]
        usage = _usage(self._generation.usage)
        return to_json({**self._head, "object": self.whole_object, "choices": choices, "usage": usage})

    async def _events(self, include_usage: bool) -> AsyncIterator[bytes]:
        head = {**self._head, "object": self.chunk_object} | ({"usage": None} if include_usage else {})
        if opening := self.opening_choice():
            for index in range(self._generation.count):
                yield _event({**head, "choices": [{"index": index, **opening, "finish_reason": None}]})
        try:
            async for index, piece in self._generation.pieces():
                choice = {"index": index, **self.chunk_choice(index, piece), "finish_reason": piece.finish_reason}
                yield _event({**head, "choices": [choice]})
        except EngineError as error:
            yield _event(describe(error)[1])
            return
        if include_usage:
            yield _event({**head, "choices": [], "usage": _usage(self._generation.usage)})
        yield b"data: [DONE]\n\n"


def finite(logprob: float) -> float:
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB  # NaN fails the comparison too


def _event(data: Json) -> bytes:
    # ASCII only: some clients split lines at U+2028 and U+0085 too.
    return b"data: " + json.dumps(data, separators=(",", ":")).encode() + b"\n\n"


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.answer_tokens,
        "total_tokens": usage.prompt_tokens + usage.answer_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
