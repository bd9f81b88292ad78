"""OpenAI Responses: a request's fields, and their translation to a `ChatRequest`."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, groupby
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from stoker.chat.conversation import Call, Json, Message
from stoker.chat.size import MAX_MESSAGES, MAX_TOOLS, limited
from stoker.server.apis.openai import or_mode_string
from stoker.server.apis.responses_tools import ResponsesTool, ToolChoice, callable_tools, full_name, template_tools
from stoker.server.body import Fields, Items, at_most, or_text
from stoker.server.chat_request import ChatRequest, decode_reasoning, message_of, with_instructions
from stoker.server.errors import RequestError
from stoker.server.fields import unsupported
from stoker.server.fields.content import ContentPart, as_json, text_of, tool_loaded_note
from stoker.server.fields.format import FormatFields, ResponseFormat
from stoker.server.fields.sampling import SamplingFields
from stoker.server.fields.thinking import VERBOSITY_INSTRUCTIONS, ThinkingFields, Verbosity

MAX_METADATA_CHARACTERS = 65_536  # a stream repeats the metadata in each keep-alive event
_TOOL_LISTS = ("additional_tools", "tool_search_output")  # items that declare more tools

Parts = Annotated[Items[ContentPart], or_text(ContentPart)]
Tools = Annotated[Items[ResponsesTool], at_most(MAX_TOOLS)]


class ToolList(Fields):
    tools: Tools = Field(default_factory=list)


class InputItem(Fields):
    """An item of `input`, of any type. Each type uses only a few of the fields."""

    model_config = ConfigDict(extra="allow")

    type: str = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = Field(default_factory=list)
    summary: Parts = Field(default_factory=list)
    encrypted_content: str = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str | Json = ""
    input: str = ""
    output: Any = None
    tools: Any = None

    @property
    def is_reference(self) -> bool:
        """Tells whether this is an `item_reference`, whose type the SDK lets a client leave out."""
        return self.type == "item_reference" or self.model_fields_set == {"id"}

    @cached_property
    def declared_tools(self) -> list[ResponsesTool]:
        return ToolList.checked({"tools": self.tools}).tools if self.type in _TOOL_LISTS else []

    def message(self) -> Message:
        name = full_name(self.namespace, self.name)
        match self.type:
            case "message" if self.role:
                return message_of(
                    "system" if self.role == "developer" else self.role, map(ContentPart.value, self.content)
                )
            case "message":
                raise RequestError("Each message in input needs a role and its content.", param="input")
            case "reasoning":
                text = "\n".join(map(ContentPart.value, self.content or self.summary))
                return Message("assistant", reasoning=decode_reasoning(self.encrypted_content) or text)
            case "function_call":
                arguments = self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments)
                return Message("assistant", calls=[Call(name, arguments, self.call_id)])
            case "custom_tool_call":
                arguments = json.dumps({"input": self.input}, ensure_ascii=False)
                return Message("assistant", calls=[Call(name, arguments, self.call_id)])
            case "function_call_output" | "custom_tool_call_output":
                return Message("tool", text_of(self.output), call_id=self.call_id)
            case "configuration_update" | "compaction_trigger":
                raise RequestError(f"Stoker does not support input items of type {self.type}.", param="input")
        if self.type in _TOOL_LISTS:
            return Message("system", "\n".join(map(tool_loaded_note, template_tools(self.declared_tools))))
        # Other types are mostly what another server's hosted tools did and found. They get the role of a tool, so that
        # they do not gain a system message's authority.
        return Message("tool", as_json(self.model_dump(exclude_unset=True, exclude={"id"})))


def merge_assistant_items(messages: Iterable[Message]) -> list[Message]:
    """Merges consecutive assistant messages: an answer comes back as several items, and a template wants one."""
    result: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role == "assistant" and len(run) > 1:
            text = "\n".join(item.text for item in run if item.text)
            reasoning = "\n".join(item.reasoning for item in run if item.reasoning)
            run = [Message(role, text, reasoning, [call for item in run for call in item.calls])]
        result += run
    return result


class TextOptions(Fields):
    format: ResponseFormat = ResponseFormat()
    verbosity: Verbosity = "medium"


class CacheOptions(Fields):
    unsupported: ClassVar = {"prewarm": [False]}


class ResponsesFields(SamplingFields, FormatFields, ThinkingFields):
    unsupported: ClassVar = unsupported.RESPONSES

    input: Annotated[Items[InputItem], at_most(MAX_MESSAGES)] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    return_progress: bool = False  # llama-server's
    include: Items[str] = Field(default_factory=list)
    max_output_tokens: int | None = Field(None, ge=-1)
    tools: Tools = Field(default_factory=list)
    tool_choice: Annotated[ToolChoice, or_mode_string(ToolChoice)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    prompt_cache_options: CacheOptions = CacheOptions()
    metadata: Json = Field(default_factory=dict)

    @field_validator("input", mode="before", json_schema_input_type=str | list[InputItem])
    @classmethod
    def _text_as_item(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @field_validator("metadata")
    @classmethod
    def _check_metadata_size(cls, metadata: Json) -> Json:
        if len(json.dumps(metadata, ensure_ascii=False)) > MAX_METADATA_CHARACTERS:
            raise ValueError(f"It is over the limit of {MAX_METADATA_CHARACTERS:,} characters")
        return metadata

    @model_validator(mode="after")
    def _wants_no_logprobs(self) -> Self:
        if "message.output_text.logprobs" in self.include:
            raise RequestError("Stoker gives logprobs only in Chat Completions and Completions.", param="include")
        return self

    def format_fields(self) -> dict[str, ResponseFormat]:
        return {"text.format": self.text.format} | super().format_fields()

    def functions(self) -> Iterator[tuple[str, ResponsesTool]]:
        """Yields the function and custom tools that the model may call, each with its namespace's name."""
        return callable_tools([*self.tools, *self._tools_in_input()])

    def history(self, earlier: Sequence[Message], stored_item: Callable[[str], Json]) -> list[Message]:
        items = (InputItem.checked(stored_item(item.id)) if item.is_reference else item for item in self.input)
        messages = limited(chain(earlier, map(InputItem.message, items)), "input, with what it refers to,")
        if not (history := merge_assistant_items(messages)):
            raise RequestError("The request needs input.", param="input")
        return history

    def chat_request(self, history: list[Message], defaults: Mapping[str, Any]) -> ChatRequest:
        tools = [
            *template_tools(self.tools),
            *(replace(tool, deferred=True) for tool in template_tools(self._tools_in_input())),
        ]
        system = message_of("system", [self.instructions or ""])
        instructions = VERBOSITY_INSTRUCTIONS[self.text.verbosity], self.text.format.instruction()
        messages = with_instructions([system, *history] if system.text else history, *instructions)
        constraints = self.tool_choice.constraints(list(self.functions()), self.parallel_tool_calls)
        return ChatRequest(
            self.conversation_of(messages, tools), self.sampling(defaults), replace(constraints, **self.answer_format())
        )

    def _tools_in_input(self) -> list[ResponsesTool]:
        return [tool for item in self.input for tool in item.declared_tools]
