"""What OpenAI's APIs share: sampling fields and functions, and the envelope around the choices of two of them."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from stoker.chat.conversation import Json, Tool
from stoker.engine.output import Output, join
from stoker.engine.sampling import Sampling
from stoker.errors import EngineError
from stoker.server.body import Fields, Items
from stoker.server.bridge import Generation
from stoker.server.errors import RequestError, describe
from stoker.server.reply import Reply, data_event

MAX_N = 128
LEAST_LOGPROB = -9999.0  # the specification's stand-in for minus infinity, which JSON lacks

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
FormatType = Literal["text", "json_object", "json_schema"]


def between(least: float, most: float | None = None) -> Any:
    """A range that the schema states, and `Sampling` checks."""
    ends: Json = {"minimum": least} if most is None else {"minimum": least, "maximum": most}
    return Field(json_schema_extra=ends)


class SamplingFields(Fields):
    """The fields that `Sampling` has under the same name. It checks their ranges."""

    temperature: Annotated[float | None, between(0)] = None
    top_k: Annotated[int | None, between(-1)] = None
    top_p: Annotated[float | None, between(0, 1)] = None
    min_p: Annotated[float | None, between(0, 1)] = None
    repetition_penalty: Annotated[float | None, between(0.01, 100)] = None
    presence_penalty: Annotated[float | None, between(-2, 2)] = None
    frequency_penalty: Annotated[float | None, between(-2, 2)] = None
    logit_bias: dict[Annotated[int, Field(strict=False)], float] | None = None
    seed: int | None = None
    stop: Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool | None = None

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str] | None)
    @classmethod
    def _stop_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def sampling(self, defaults: Mapping[str, float], **more: Any) -> Sampling:
        given = self.model_dump(include=set(SamplingFields.model_fields), exclude_none=True)
        return Sampling(**{**defaults, **given, **more})


class Function(Fields):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: Json = Field(default_factory=dict)
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


def or_word(choice: type[Fields]) -> BeforeValidator:
    """For `tool_choice`, which is a word or an object."""
    return BeforeValidator(
        lambda given: {"type": given} if isinstance(given, str) else given,
        json_schema_input_type=Literal["none", "auto", "required"] | choice,
    )


def schema_for(kind: FormatType, given: Json | None) -> Json | None:
    return {"text": None, "json_object": {"type": "object"}, "json_schema": given}[kind]


class Schema(Fields):
    schema_: Json = Field(default_factory=dict, alias="schema")


class ResponseFormat(Fields):
    type: FormatType = "text"
    json_schema: Schema | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError("It needs json_schema")
        return self

    def wanted(self) -> Json | None:
        return schema_for(self.type, self.json_schema.schema_ if self.json_schema else None)


class StructuredOutputs(Fields):
    """vLLM's."""

    unsupported: ClassVar = {"choice": [], "grammar": [], "structural_tag": [], "json_object": [False]}

    regex: str | None = None
    json_: Json | None = Field(default=None, alias="json")


class StreamOptions(Fields):
    include_usage: bool = False


class CommonFields(SamplingFields):
    n: int = Field(1, ge=1, le=MAX_N)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()

    def form(self) -> Json:
        """The fields of that name in `Demands` and `Sampling`."""
        schemas = [each for each in (self.response_format.wanted(), self.structured_outputs.json_) if each is not None]
        if len(schemas) + (self.structured_outputs.regex is not None) > 1:
            raise RequestError(
                "Give only one of response_format, structured_outputs.json and structured_outputs.regex."
            )
        return {"json_schema": next(iter(schemas), None), "regex": self.structured_outputs.regex}


class ChoicesReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, generation: Generation, model_name: str, fields: CommonFields) -> None:
        super().__init__(generation)
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model_name}
        self._include_usage = fields.stream_options.include_usage

    @abstractmethod
    def whole_choice(self, index: int, output: Output) -> Json:
        """A finished answer's own fields: all but `index`."""

    @abstractmethod
    def chunk_choices(self, index: int, piece: Output) -> Iterator[Json]:
        """Likewise for one piece of a stream."""

    def opening_choice(self) -> Json | None:
        """Likewise for a chunk that goes out before an answer's first piece, if the API has one."""
        return None

    def whole(self, answers: list[list[Output]]) -> Json:
        choices = [{"index": index, **self.whole_choice(index, join(pieces))} for index, pieces in enumerate(answers)]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def opening(self) -> Iterator[bytes]:
        if choice := self.opening_choice():
            yield from (self._chunk([{"index": index, **choice}]) for index in range(self._generation.count))

    def add(self, index: int, piece: Output) -> Iterator[bytes]:
        return (self._chunk([{"index": index, **choice}]) for choice in self.chunk_choices(index, piece))

    def keep_alive(self) -> Iterator[bytes]:
        yield b": working\n\n"

    def closing(self) -> Iterator[bytes]:
        if self._include_usage:
            yield self._chunk([], self._usage())
        yield b"data: [DONE]\n\n"

    def failure(self, error: EngineError) -> Iterator[bytes]:
        yield data_event(describe(error)[1])

    def _chunk(self, choices: list[Json], usage: Json | None = None) -> bytes:
        chunk = {**self._head, "object": self.chunk_object, "choices": choices}
        return data_event(chunk | ({"usage": usage} if self._include_usage else {}))

    def _usage(self) -> Json:
        usage = self._generation.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.answer_tokens,
            "total_tokens": usage.prompt_tokens + usage.answer_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }


def finite(logprob: float) -> float:
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB  # NaN fails the comparison too
