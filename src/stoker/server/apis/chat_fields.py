"""OpenAI Chat Completions: a request's fields, and their translation to a `ChatRequest`."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from stoker.chat.attachments import image_text
from stoker.chat.conversation import Call, Conversation, Json, Message, Tool
from stoker.chat.grammar.spec import AnswerConstraints
from stoker.chat.size import MAX_MESSAGES, MAX_TOOLS
from stoker.sampling import MAX_LOGPROBS
from stoker.server.apis.openai import CommonFields, or_mode_string
from stoker.server.body import Fields, Items, at_most, or_text
from stoker.server.chat_request import ChatRequest, message_of, with_instructions
from stoker.server.errors import RequestError
from stoker.server.fields import unsupported
from stoker.server.fields.content import ContentPart, text_of
from stoker.server.fields.thinking import VERBOSITY_INSTRUCTIONS, ThinkingFields, Verbosity


class ChatPart(ContentPart):
    thinking: Any = None  # the content of a `thinking` part, in vLLM's and Mistral's APIs


class CalledFunction(Fields):
    name: str
    arguments: str | Json = ""


class ToolCall(Fields):
    id: str = ""
    function: CalledFunction

    def call(self) -> Call:
        arguments = self.function.arguments
        return Call(self.function.name, arguments if isinstance(arguments, str) else json.dumps(arguments), self.id)


class ChatMessage(Fields):
    unsupported: ClassVar = {"function_call": [], "audio": []}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[ChatPart], or_text(ChatPart)] = Field(default_factory=list)
    name: str = ""
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""  # as vLLM and OpenRouter call it
    tool_calls: Items[ToolCall] = Field(default_factory=list)
    tool_call_id: str = ""
    # Ollama's
    thinking: str = ""
    tool_name: str = ""
    images: Items[Any] = Field(default_factory=list)

    @field_validator("content", mode="before", json_schema_input_type=str | list[ChatPart])
    @classmethod
    def _result_as_text(cls, content: Any, info: ValidationInfo) -> Any:
        return text_of(content) if info.data.get("role") == "tool" else content

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"A {self.role} message needs content")
        return self

    def message(self) -> Message:
        thoughts, texts = [self.reasoning_content, self.reasoning, self.thinking], []
        for part in self.content:
            if self.role == "assistant" and part.type == "thinking":
                thoughts.append(text_of(part.thinking))
            else:
                texts.append(part.value())
        texts += [*filter(None, [self.refusal]), *(image_text(str(data)) for data in self.images)]
        message = message_of("system" if self.role == "developer" else self.role, texts)
        if self.role != "assistant":
            return replace(message, call_id=self.tool_call_id)
        reasoning = "\n".join(dict.fromkeys(filter(None, thoughts)))  # some clients send it under two names
        return replace(message, reasoning=reasoning, calls=[tool_call.call() for tool_call in self.tool_calls])


class Function(Fields):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: Json = Field(default_factory=dict)
    strict: bool = False


class ChatTool(Fields):
    type: Literal["function"] = "function"
    function: Function

    def tool(self) -> Tool:
        return Tool(self.function.name, self.function.description, self.function.parameters, self.function.strict)


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Items[ChatTool], at_most(MAX_TOOLS)]


class ToolChoice(Fields):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _has_details(self) -> Self:
        if self.type in ("function", "allowed_tools") and not getattr(self, self.type):
            raise ValueError(f"It needs the field {self.type}")
        return self

    def constraints(self, parallel_calls: bool) -> AnswerConstraints:
        if self.type == "function":
            return AnswerConstraints("required", self.function.name if self.function else None, False)
        if self.type == "allowed_tools":
            assert self.allowed_tools
            names = frozenset(tool.function.name for tool in self.allowed_tools.tools)
            return AnswerConstraints(self.allowed_tools.mode, None, parallel_calls, allowed_tools=names)
        return AnswerConstraints(self.type, None, parallel_calls)


class ConversationFields(ThinkingFields):
    """The fields that decide the prompt, which `/tokenize` takes too."""

    unsupported: ClassVar = {"chat_template": []}

    messages: Annotated[Items[ChatMessage], at_most(MAX_MESSAGES)] = Field(min_length=1)
    tools: Annotated[Items[ChatTool], at_most(MAX_TOOLS)] = Field(default_factory=list)
    documents: Items[Json] = Field(default_factory=list)
    continue_final_message: bool = False

    def conversation(self) -> Conversation:
        if self.continue_final_message and self.messages[-1].role != "assistant":
            raise RequestError("continue_final_message needs the last message to be the assistant's.")
        conversation = self.conversation_of(list(self._with_names()), [tool.tool() for tool in self.tools])
        variables = {"documents": self.documents} if self.documents else {}
        return replace(
            conversation, variables=variables | self.chat_template_kwargs, continues=self.continue_final_message
        )

    def _with_names(self) -> Iterator[Message]:
        """Yields the messages with each speaker's name before the text, since templates have no field for a name.

        A name that adds nothing is left out: that of a tool which its call already names, and that of the only
        assistant, which the model would copy into its answers.
        """
        assistants = {sent.name for sent in self.messages if sent.role == "assistant" and sent.name}
        calls = {call.id for sent in self.messages for call in sent.tool_calls}
        for sent in self.messages:
            message, name = sent.message(), sent.name or sent.tool_name
            is_known = {"assistant": len(assistants) < 2, "tool": sent.tool_call_id in calls}.get(sent.role, False)
            yield message if is_known or name in ("", sent.role) else replace(message, text=f"{name}: {message.text}")


class ChatFields(CommonFields, ConversationFields):
    unsupported: ClassVar = unsupported.CHAT_COMPLETIONS
    needs_answer_opening: ClassVar[bool] = True

    tool_choice: Annotated[ToolChoice, or_mode_string(ToolChoice)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    verbosity: Verbosity = "medium"
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        if self.needs_answer_opening and not self.add_generation_prompt and not self.continue_final_message:
            message = "add_generation_prompt can be false only with continue_final_message."
            raise RequestError(message, param="add_generation_prompt")
        for name in ("max_tokens", "max_completion_tokens"):
            if getattr(self, name) == 0:  # OpenAI and vLLM refuse it too, and an empty answer would hide the mistake
                raise RequestError(f"{name} must be 1 or more, or -1 for no limit.", param=name)
        return self

    def chat_request(self, defaults: Mapping[str, Any]) -> ChatRequest:
        conversation = self.conversation()
        instructions = VERBOSITY_INSTRUCTIONS[self.verbosity], self.response_format.instruction()
        return ChatRequest(
            replace(conversation, messages=with_instructions(conversation.messages, *instructions)),
            self.sampling(defaults, logprobs=self.top_logprobs if self.logprobs else None),
            replace(self.tool_choice.constraints(self.parallel_tool_calls), **self.answer_format()),
            self.n,
        )
