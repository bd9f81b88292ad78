"""The fields of OpenAI's two chat APIs that set how much a model thinks and says, under every server's names."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from stoker.chat.conversation import Conversation, Json, Message, Tool
from stoker.chat.defaults import MAX_BUDGET_MESSAGE_CHARACTERS
from stoker.server.body import Fields
from stoker.server.chat_request import without_reasoning_before

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]

# No open model has a setting for verbosity, so the system prompt asks for it.
VERBOSITY_INSTRUCTIONS = {"low": "Keep your answers short.", "medium": "", "high": "Give full, detailed answers."}


Budget = Annotated[int, Field(ge=-1)]  # in tokens. As in llama-server, -1 leaves it to the server


class ReasoningOptions(Fields):
    unsupported: ClassVar = {"mode": ["standard"], "experimental": [{}], "exclude": [False]}

    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"  # the turns whose reasoning is kept
    enabled: bool | None = Field(default=None, exclude=True)  # OpenRouter's
    max_tokens: Budget | None = Field(default=None, exclude=True)  # OpenRouter's too


class Thinking(Fields):
    """Anthropic's `thinking`, which DeepSeek's and GLM's APIs have too."""

    type: Literal["enabled", "adaptive", "disabled", "between_tools"] = "disabled"
    display: str = "summarized"
    budget_tokens: Budget | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_switch(cls, data: Any) -> Any:
        return {"type": "enabled" if data else "disabled"} if isinstance(data, bool) else data

    @property
    def is_on(self) -> bool:
        """Tells whether the model should think. With `between_tools`, Anthropic's own models do not either."""
        return self.type in ("enabled", "adaptive")


class ThinkingBudgetFields(Fields):
    """Other servers' names for a reasoning budget, which every chat API takes."""

    reasoning_budget_tokens: Budget | None = None  # this and the next two are llama-server's
    thinking_budget_tokens: Budget | None = None
    reasoning_budget_message: str = Field("", max_length=MAX_BUDGET_MESSAGE_CHARACTERS)
    thinking_token_budget: Budget | None = None  # vLLM's
    thinking_budget: Budget | None = None  # as in Qwen's API

    def with_budget(self, conversation: Conversation, *own: int | None) -> Conversation:
        """Adds the smallest budget that the request gives, in these fields or in its API's `own`."""
        given = self.reasoning_budget_tokens, self.thinking_budget_tokens, self.thinking_token_budget
        budgets = [tokens for tokens in (*given, self.thinking_budget, *own) if tokens is not None and tokens >= 0]
        message = self.reasoning_budget_message
        return replace(conversation, reasoning_budget=min(budgets, default=None), budget_message=message)


class ThinkingFields(ThinkingBudgetFields):
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    think: bool | Effort | None = None  # Ollama's
    thinking: Thinking | None = None
    enable_thinking: bool | None = None  # as in Qwen's API
    chat_template_kwargs: Json = Field(default_factory=dict)

    def conversation_of(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Conversation:
        switches = self.think, self.enable_thinking, self.reasoning.enabled, self.thinking and self.thinking.is_on
        thinking = next((switch for switch in switches if isinstance(switch, bool)), None)
        effort = self.reasoning.effort or self.reasoning_effort or (self.think if isinstance(self.think, str) else None)
        if self.reasoning.context == "current_turn":
            question = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
            messages = without_reasoning_before(question, messages)
        conversation = Conversation(messages, tools, thinking, effort, self.chat_template_kwargs)
        return self.with_budget(
            conversation, self.reasoning.max_tokens, self.thinking.budget_tokens if self.thinking else None
        )
