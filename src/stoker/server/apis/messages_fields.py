"""Anthropic Messages: a request's fields, and their translation to a `ChatRequest`."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from stoker.chat.conversation import Call, Conversation, Json, Message, Tool
from stoker.chat.grammar.spec import AnswerConstraints
from stoker.chat.size import MAX_CHARACTERS, MAX_MESSAGES, MAX_TOOLS, check_limit
from stoker.server.body import Fields, Items, at_most, or_text
from stoker.server.chat_request import (
    ChatRequest,
    decode_reasoning,
    message_of,
    with_instructions,
    without_reasoning_before,
)
from stoker.server.errors import RequestError
from stoker.server.fields import unsupported
from stoker.server.fields.content import ContentPart, are_parts, text_of, tool_loaded_note
from stoker.server.fields.format import FormatFields, ResponseFormat
from stoker.server.fields.sampling import SamplingFields
from stoker.server.fields.thinking import Effort, Thinking, ThinkingBudgetFields

_ASSISTANT_BLOCKS = ("tool_use", "thinking", "redacted_thinking")
_STATUS_NOTES = {"failed": "The call failed.", "running": "The call is still running."}


class AnthropicTool(Fields):
    type: str = "custom"  # other types are Anthropic's own tools, which have no schema to show
    name: str = ""
    description: str = ""
    input_schema: Json = Field(default_factory=dict)
    input_examples: Items[Json] = Field(default_factory=list)
    strict: bool = False
    defer_loading: bool = False

    def tool(self) -> Tool:
        examples = (f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples)
        description = "\n".join(filter(None, [self.description, *examples]))
        return Tool(self.name, description, self.input_schema, self.strict, self.defer_loading)


class ChangedTool(Fields):
    """The tool that a system message adds or removes: one of the request's by name, or a new one."""

    name: str = ""
    definition: AnthropicTool | None = None


class ToolReferences:
    """Expands `tool_reference` blocks. Each shows a whole tool, so their total size is limited."""

    def __init__(self, tools: list[Tool]) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self._characters = 0

    def rendered(self, name: str) -> str:
        text = tool_loaded_note(self._tools.get(name, Tool(name)))
        self._characters += len(text)
        check_limit("The number of characters that tool_reference blocks stand for", self._characters, MAX_CHARACTERS)
        return text


class ContentBlock(ContentPart):
    """A content block of any type. Each type uses only a few of the fields."""

    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Any = None
    is_error: bool = False
    status: str = ""
    tool_name: str = ""
    tool: ChangedTool = ChangedTool()

    def rendered(self, tools: ToolReferences) -> str:
        name = self.tool_name or (self.tool.definition or self.tool).name
        if self.type in ("tool_reference", "tool_addition"):
            return tools.rendered(name)
        return f"This tool can no longer be called: {name}" if self.type == "tool_removal" else self.value()

    def tool_message(self, tools: ToolReferences) -> Message:
        """Returns the message for a `tool_result` block."""
        texts = [text_of(self.content)]
        if are_parts(self.content) and any(part["type"] == "tool_reference" for part in self.content):
            texts = [ContentBlock.checked(part).rendered(tools) for part in self.content]
        note = _STATUS_NOTES.get("failed" if self.is_error else self.status, "")
        return Message("tool", "\n".join(filter(None, [note, *texts])), call_id=self.tool_use_id)


Blocks = Annotated[Items[ContentBlock], or_text(ContentBlock)]


class OutputConfig(Fields):
    effort: Effort | None = None
    format: ResponseFormat = ResponseFormat()


class AnthropicMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: Blocks = Field(default_factory=list)
    # Only a system message has these:
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: OutputConfig = OutputConfig()

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if not self.model_fields_set & {"content", "output_config"}:
            raise ValueError("A message needs content")
        return self

    def messages(self, tools: ToolReferences) -> Iterator[Message]:
        yield from (block.tool_message(tools) for block in self.content if block.type == "tool_result")
        handled_separately = ("tool_result", *(_ASSISTANT_BLOCKS if self.role == "assistant" else ()))
        message = message_of(
            self.role, (block.rendered(tools) for block in self.content if block.type not in handled_separately)
        )
        if self.role == "assistant":
            thoughts = [
                block.thinking or decode_reasoning(block.signature)
                for block in self.content
                if block.type == "thinking"
            ]
            uses = [block for block in self.content if block.type == "tool_use"]
            calls = [Call(block.name, json.dumps(block.input), block.id) for block in uses]
            yield replace(message, reasoning="\n".join(filter(None, thoughts)), calls=calls)
        elif message.text or (self.role == "user" and all(block.type != "tool_result" for block in self.content)):
            yield message


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _has_name(self) -> Self:
        if self.type == "tool" and self.name is None:
            raise ValueError("It needs a name")
        return self


class KeptTurns(Fields):
    type: Literal["all", "thinking_turns"]
    value: int = Field(1, ge=1)


class ContextEdit(Fields):
    """An edit in `context_management`. Stoker supports only the one that clears earlier thinking."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | KeptTurns = KeptTurns(type="thinking_turns", value=1)

    def apply(self, messages: list[Message]) -> list[Message]:
        """Keeps the thinking of the last few turns. A turn runs from one user message to the next."""
        if self.keep == "all" or self.keep.type == "all":
            return messages
        question, thinking_turns = 0, set()  # each turn as the index of its user message
        for index, message in enumerate(messages):
            question = index if message.role == "user" else question
            if message.reasoning:
                thinking_turns.add(question)
        return without_reasoning_before(min(sorted(thinking_turns)[-self.keep.value :], default=0), messages)


class ContextManagement(Fields):
    edits: Items[ContextEdit] = Field(default_factory=list, max_length=16)


class CountFields(Fields):
    """The fields that decide the prompt, which `count_tokens` takes too."""

    unsupported: ClassVar = unsupported.MESSAGES_PROMPT

    messages: Annotated[Items[AnthropicMessage], at_most(MAX_MESSAGES)] = Field(min_length=1)
    system: Blocks = Field(default_factory=list)
    tools: Annotated[Items[AnthropicTool], at_most(MAX_TOOLS)] = Field(default_factory=list)
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat = ResponseFormat()  # the earlier name of `output_config.format`
    context_management: ContextManagement = ContextManagement()
    chat_template_kwargs: Json = Field(default_factory=dict)

    @field_validator("thinking")
    @classmethod
    def _off_is_disabled(cls, thinking: Thinking) -> Thinking:
        return thinking if thinking.is_on else Thinking()

    def conversation(self) -> Conversation:
        tools = self._tools()
        messages = list(self._messages(ToolReferences(tools)))
        continues = len(messages) > 1 and messages[-1].role == "assistant" and not messages[-1].calls
        for edit in self.context_management.edits:
            messages = edit.apply(messages)
        instruction = self.output_config.format.instruction() or self.output_format.instruction()
        if not (messages := with_instructions(messages, instruction)):
            raise RequestError("The request needs messages with content.", param="messages")
        configs = [*(entry.output_config for entry in reversed(self.messages)), self.output_config]
        effort = next((config.effort for config in configs if config.effort), None)
        is_implied = "thinking" not in self.model_fields_set or self.thinking.type == "adaptive"
        variables = self.chat_template_kwargs
        return Conversation(messages, tools, self.thinking.is_on, effort, variables, continues, is_implied)

    def _tools(self) -> list[Tool]:
        tools = [tool.tool() for tool in self.tools if tool.type == "custom"]
        if self.tools and not tools:
            raise RequestError(f"Stoker does not support tools of type {self.tools[0].type[:40]!r}.", param="tools")
        added = (block.tool.definition for entry in self.messages for block in entry.content)
        return tools + [replace(tool.tool(), deferred=True) for tool in added if tool and tool.type == "custom"]

    def _messages(self, tools: ToolReferences) -> Iterator[Message]:
        if (system := message_of("system", (block.rendered(tools) for block in self.system), "\n\n")).text:
            yield system
        last_question = max((index for index, entry in enumerate(self.messages) if entry.role == "user"), default=0)
        for index, entry in enumerate(self.messages):
            if entry.clear_at == "never" or index >= last_question:
                yield from entry.messages(tools)


class MessagesFields(CountFields, SamplingFields, FormatFields, ThinkingBudgetFields):
    unsupported: ClassVar = unsupported.MESSAGES

    max_tokens: int = Field(ge=0)  # 0 only fills the cache
    stream: bool = False
    stop_sequences: Items[str] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()

    def format_fields(self) -> dict[str, ResponseFormat]:
        own = {"output_config.format": self.output_config.format, "output_format": self.output_format}
        return own | super().format_fields()

    def settings(self) -> Json:
        return super().settings() | ({"stop": self.stop_sequences + (self.stop or [])} if self.stop_sequences else {})

    def chat_request(self, defaults: Mapping[str, Any]) -> ChatRequest:
        choice = self.tool_choice
        constraints = AnswerConstraints(
            tool_choice=choice.type if choice.type == "auto" or choice.type == "none" else "required",
            only_tool=choice.name if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
            **self.answer_format(),
        )
        conversation = self.with_budget(self.conversation(), self.thinking.budget_tokens)
        return ChatRequest(conversation, self.sampling(defaults), constraints)
