"""The plain dialect, which the others extend: reasoning between think tags if the template has them, and then text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

from stoker.chat.control import as_control_tokens
from stoker.chat.conversation import Json, Message, Tool
from stoker.chat.grammar.lark import ANY_TEXT, SPACE, Lark, one_of
from stoker.chat.parsing import families
from stoker.chat.parsing.parser import Expectation, Parser
from stoker.chat.parsing.syntax import CallSyntax, ThoughtSyntax


@dataclass(frozen=True)
class PromptState:
    """Where the prompt leaves off."""

    may_reason: bool = False
    is_reasoning: bool = False  # the prompt has opened it
    is_begun: bool = False  # the prompt has the start of the answer's text
    tools: Mapping[str, Tool] = field(default_factory=dict)  # all that are declared, by name


class Calls(NamedTuple):
    """A grammar for one call or more, cut after the marker that opens the first."""

    opening: str
    rest: str


class Dialect:
    signature: ClassVar[str] = ""  # in the templates of its models
    thoughts: ClassVar[ThoughtSyntax] = families.THINK
    syntax: ClassVar[CallSyntax | None] = None  # of its calls
    has_calls: ClassVar[bool] = False
    call_markers: ClassVar[tuple[str, ...]] = ()  # the tokens that open a call. Grammars use the first
    inner_markers: ClassVar[tuple[str, ...]] = ()  # the tokens inside a call
    call_end: ClassVar[str | None] = None  # None is the answer's end
    stop_markers: ClassVar[tuple[str, ...]] = ()  # tokens that end an answer, whatever the checkpoint lists
    think: ClassVar[str] = "<think>"
    end_think: ClassVar[str] = "</think>"
    is_padded: ClassVar[bool] = False  # an answer may start with white space that is no part of it
    orders_results: ClassVar[bool] = False  # the results of calls must follow them directly, in their order
    thinking_switch: ClassVar[str] = "enable_thinking"  # the template's variable
    # Most templates know low, medium and high.
    efforts: ClassVar[Mapping[str, str]] = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}

    @property
    def markers(self) -> tuple[str, ...]:
        """The tokens that the parser must see in the answer's text, even if they are special."""
        return self.think, self.end_think, *self.call_markers, *self.inner_markers, *filter(None, [self.call_end])

    def for_template(self, messages: list[Message], tools: Sequence[Tool]) -> tuple[list[Json], list[Json]]:
        return [self._message(message) for message in messages], [tool.for_template() for tool in tools]

    def mended(self, prompt: str) -> str:
        """Puts right what its templates are known to get wrong. The prompt's control tokens are stamped."""
        return prompt

    def prompt_state(self, template: str, prompt: str) -> PromptState:
        end = prompt[-32:].rstrip()
        return PromptState(self.end_think in template and not end.endswith(self.end_think), end.endswith(self.think))

    def thought(self, prompt_state: PromptState, reasoning: str) -> tuple[str, PromptState]:
        """What starts the answer with this reasoning, and where that leaves off."""
        opening = "" if prompt_state.is_reasoning else as_control_tokens(f"{self.think}\n")
        return opening + reasoning, replace(prompt_state, is_reasoning=True)

    def answer_opening(self, prompt_state: PromptState) -> str:
        """What takes the prompt to where the answer's text starts."""
        return as_control_tokens(f"\n{self.end_think}\n\n") if prompt_state.is_reasoning else ""

    def parser(self, expected: Expectation) -> Parser:
        return Parser(expected, self.thoughts if expected.has_thoughts else None, self.syntax)

    def calls(self, lark: Lark, tools: Sequence[Tool], many: bool) -> Calls:
        raise NotImplementedError

    def grammar(
        self, lark: Lark, prompt_state: PromptState, answer: str | None, calls: Calls | None, may_chat: bool
    ) -> str:
        """Free reasoning, and then the `answer`, or the calls, or with `may_chat` any text and perhaps the calls."""
        choices = [answer] if answer else [ANY_TEXT] if may_chat else []
        if calls:
            choices.append(f"{(lark.through if may_chat else lark.marker)(calls.opening)} {calls.rest}")
        start = SPACE if self.is_padded and not prompt_state.is_begun else ""
        if prompt_state.may_reason:
            reasoning = f"{lark.through(self.end_think)} {'' if may_chat else SPACE}"
            start = reasoning if prompt_state.is_reasoning else f"{start} ({lark.marker(self.think)} {reasoning})?"
        return f"{start} {one_of(choices)}"

    def _message(self, message: Message) -> Json:
        fields: Json = {"role": message.role, "content": message.text}
        if message.reasoning:
            fields["reasoning_content"] = message.reasoning
        if message.calls:
            fields["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.values}}
                for call in message.calls
            ]
        return fields | ({"tool_call_id": message.call_id} if message.role == "tool" else {})
