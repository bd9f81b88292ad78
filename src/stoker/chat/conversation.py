"""The form of a conversation that all APIs share. No chat template has been applied to it yet."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import from_json

Json = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json = field(default_factory=dict)  # a JSON schema
    strict: bool = False  # a grammar makes the tool's calls match that schema
    # A deferred tool is described in a message and not in the list of tools, so that the prompt's prefix is kept.
    deferred: bool = False

    def for_template(self) -> Json:
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # JSON, unless a client has sent back something else
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex[:24]}", compare=False)

    @property
    def values(self) -> Json:
        """The parsed arguments. Text that is not a JSON object becomes one argument named `input`."""
        try:
            values = from_json(self.arguments or "{}", allow_inf_nan=False)
        except ValueError:
            values = None
        return values if isinstance(values, dict) else {"input": self.arguments}


@dataclass(frozen=True)
class Message:
    role: Role
    text: str = ""
    reasoning: str = ""
    calls: Sequence[Call] = ()
    call_id: str = ""  # in a tool's result, the id of the call that it answers


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    thinking: bool | None = None  # None leaves it to the template
    effort: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # the client's chat_template_kwargs
    continues: bool = False  # the model continues the last message, and starts no new one
    is_thinking_implied: bool = False  # `thinking` is only the API's own default, which the server's overrides
    reasoning_budget: int | None = None  # in tokens. None or -1 leaves it to the server
    budget_message: str = ""  # ends reasoning that the budget cuts short
