"""What OpenAI's APIs share: a few fields, and the envelope around the choices of Chat Completions and Completions."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from stoker.chat.conversation import Json
from stoker.errors import EngineError
from stoker.output import Output, join
from stoker.server.activity.timings import PromptProgress
from stoker.server.body import Fields
from stoker.server.errors import describe
from stoker.server.fields.format import FormatFields
from stoker.server.fields.sampling import SamplingFields
from stoker.server.generation import Generation
from stoker.server.large_json import encode_in_parts
from stoker.server.reply import Reply, data_event

MAX_N = 128
MIN_LOGPROB = -9999.0  # the specification's stand-in for minus infinity, which JSON lacks


def or_mode_string(choice: type[Fields]) -> BeforeValidator:
    """Lets `tool_choice` be given as a string, such as "auto", instead of an object."""
    return BeforeValidator(
        lambda given: {"type": given} if isinstance(given, str) else given,
        json_schema_input_type=Literal["none", "auto", "required"] | choice,
    )


class StreamOptions(Fields):
    include_usage: bool = False


class CommonFields(SamplingFields, FormatFields):
    """The fields that Chat Completions and Completions share."""

    n: int = Field(1, ge=1, le=MAX_N, validation_alias=AliasChoices("n", "n_cmpl"))  # the second is llama-server's
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # llama-server's, for streams
    return_progress: bool = False
    timings_per_token: bool = False


class ChoicesReply(Reply):
    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, generation: Generation, model_name: str, fields: CommonFields) -> None:
        super().__init__(generation, fields.return_progress)
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model_name}
        self._include_usage = fields.stream_options.include_usage
        self._timings_per_token = fields.timings_per_token

    @abstractmethod
    def full_choice(self, index: int, output: Output) -> Json:
        """Returns a finished choice's fields, without `index`."""

    @abstractmethod
    def chunk_choices(self, index: int, piece: Output) -> Iterator[Json]:
        """Yields the choice's fields, without `index`, for each chunk that a streamed piece gives."""

    @abstractmethod
    def empty_chunk_choice(self) -> Json:
        """Returns the fields of a choice that adds nothing, for a chunk that only reports progress."""

    def first_chunk_choice(self) -> Json | None:
        """Returns the choice's fields in a chunk that precedes its first piece, if the API has such a chunk."""
        return None

    def full_body(self, answers: list[list[Output]]) -> Json:
        choices = ({"index": index, **self.full_choice(index, join(pieces))} for index, pieces in enumerate(answers))
        body = {**self._head, "object": self.response_object, "choices": choices, "usage": self._usage()}
        return body | self._timings()

    def start_events(self) -> Iterator[bytes]:
        if choice := self.first_chunk_choice():
            yield from (self._chunk([{"index": index, **choice}]) for index in range(self._generation.count))

    def piece_events(self, index: int, piece: Output) -> Iterator[bytes]:
        is_last_chunk = self._generation.has_ended and not self._include_usage
        extras = self._timings() if is_last_chunk or self._timings_per_token else {}
        for choice in self.chunk_choices(index, piece):
            yield self._chunk([{"index": index, **choice}], **extras)

    def progress_events(self, progress: PromptProgress) -> Iterator[bytes]:
        yield self._chunk([{"index": 0, **self.empty_chunk_choice()}], **progress.field())

    def keep_alive_events(self) -> Iterator[bytes]:
        yield b": working\n\n"

    def end_events(self) -> Iterator[bytes]:
        if self._include_usage:
            yield self._chunk([], self._usage(), **self._timings())
        yield b"data: [DONE]\n\n"

    def error_events(self, error: EngineError) -> Iterator[bytes]:
        yield data_event(describe(error)[1])

    def _chunk(self, choices: list[Json], usage: Json | None = None, **extras: Json) -> bytes:
        chunk = {**self._head, "object": self.chunk_object, "choices": choices, **extras}
        chunk |= {"usage": usage} if self._include_usage else {}
        if choices and choices[0]["logprobs"]:
            return data_event(chunk | {"choices": iter(choices)}, encode_in_parts)
        return data_event(chunk)

    def _usage(self) -> Json:
        usage, timings = self._generation.usage, self._generation.timings
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.answer_tokens,
            "total_tokens": usage.prompt_tokens + usage.answer_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": sum(answer.reasoning_tokens for answer in self._generation.answers),
                "accepted_prediction_tokens": timings.accepted_tokens,
                "rejected_prediction_tokens": timings.drafted_tokens - timings.accepted_tokens,
            },
        }


def finite(logprob: float) -> float:
    return logprob if logprob > MIN_LOGPROB else MIN_LOGPROB  # NaN fails the comparison too
