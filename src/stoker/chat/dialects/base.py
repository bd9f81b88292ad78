"""The plain dialect, which all others extend: reasoning in think tags if the template has them, and then text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

from stoker.chat.control import as_control_tokens
from stoker.chat.conversation import Json, Message, Tool
from stoker.chat.grammar.lark import ANY_TEXT, SPACE, LarkWriter, one_of
from stoker.chat.parsing.parser import Parser, ParserConfig
from stoker.chat.parsing.syntax import CallSyntax
from stoker.chat.parsing.thoughts import THINK_TAGS, ThoughtSyntax


@dataclass(frozen=True)
class PromptState:
    """The state in which the prompt leaves the model, and from which the answer starts."""

    may_reason: bool = False  # the model has thought markers, and the prompt has not turned thinking off
    is_reasoning: bool = False  # the prompt has opened a thought
    is_continued: bool = False  # the prompt ends with the first words of the answer's text
    tools: Mapping[str, Tool] = field(default_factory=dict)  # the declared tools, by name


class CallsGrammar(NamedTuple):
    """A grammar for one or more calls. The first marker is kept apart, since free text may come before it."""

    opening: str  # the marker's text
    rest: str  # an expression in Lark


class Dialect:
    """A family's chat markup: how to prepare its prompts, parse its answers and write grammars for them."""

    signature: ClassVar[str] = ""  # text that occurs in this family's chat templates
    thoughts: ClassVar[ThoughtSyntax] = THINK_TAGS
    syntax: ClassVar[CallSyntax | None] = None  # how the parser reads calls, or None if the family has none
    call_markers: ClassVar[tuple[str, ...]] = ()  # the tokens of a call's markup, starting with the one that opens it
    stop_markers: ClassVar[tuple[str, ...]] = ()  # tokens that end an answer, even if the checkpoint does not list them
    is_padded: ClassVar[bool] = False  # an answer may start with white space, which is dropped
    orders_results: ClassVar[bool] = False  # the template needs results right after their calls, in the same order
    thinking_switch: ClassVar[str] = "enable_thinking"  # the template's variable that turns reasoning on
    # Translates the efforts that the template does not know. Most templates know low, medium and high.
    efforts: ClassVar[Mapping[str, str]] = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}

    @property
    def has_calls(self) -> bool:
        return self.syntax is not None

    @property
    def markers(self) -> tuple[str, ...]:
        """The tokens that the parser must see in the answer's text, even if they are special."""
        return self.thoughts.opening, self.thoughts.closing, *self.call_markers

    def for_template(self, messages: list[Message], tools: Sequence[Tool]) -> tuple[list[Json], list[Json]]:
        """Returns the messages and the tools in the form that the chat template takes."""
        return [self._message(message) for message in messages], [tool.for_template() for tool in tools]

    def repair_prompt(self, prompt: str) -> str:
        """Corrects what this family's templates are known to get wrong. The prompt's control tokens carry nonces."""
        return prompt

    def prompt_state(self, template: str, prompt: str) -> PromptState:
        end, opening, closing = prompt[-32:].rstrip(), self.thoughts.opening, self.thoughts.closing
        return PromptState(closing in template and not end.endswith(closing), end.endswith(opening))

    def thought(self, prompt_state: PromptState, reasoning: str) -> tuple[str, PromptState]:
        """Returns the text that starts the answer with this reasoning, and the state after that text."""
        opening = "" if prompt_state.is_reasoning else as_control_tokens(f"{self.thoughts.opening}\n")
        return opening + reasoning, replace(prompt_state, is_reasoning=True)

    def answer_opening(self, prompt_state: PromptState) -> str:
        """Returns the markup that must follow the prompt before the answer's text can start."""
        return as_control_tokens(f"\n{self.thoughts.closing}\n\n") if prompt_state.is_reasoning else ""

    @property
    def thought_opener(self) -> str:
        """A regex for the start of the reasoning that a budget counts. Later in an answer, a marker may be quoted."""
        return rf"\A\s*(?:{self.thoughts.opener.pattern})"

    @property
    def thought_closers(self) -> tuple[str, ...]:
        """The texts that end that reasoning. Some models start a call without closing it, and a call is never cut."""
        return self.thoughts.closing, *self.call_markers[:1]

    def forced_closing(self, may_call: bool) -> tuple[str, tuple[str, ...]]:
        """Returns the markup that ends reasoning early, and the words, if any, of which one must then begin."""
        return self.answer_opening(PromptState(may_reason=True, is_reasoning=True)), ()

    def parser(self, config: ParserConfig) -> Parser:
        return Parser(config, self.thoughts if config.has_thoughts else None, self.syntax)

    def calls(self, lark: LarkWriter, tools: Sequence[Tool], many: bool) -> CallsGrammar:
        """Writes the grammar for one call of any of these tools, or for several calls if `many` is set."""
        raise NotImplementedError

    def grammar(
        self,
        lark: LarkWriter,
        prompt_state: PromptState,
        answer: str | None,
        calls: CallsGrammar | None,
        may_chat: bool,
    ) -> str:
        """Writes the grammar for a whole answer: free reasoning, and then either `answer` or `calls`.

        With `may_chat`, the reasoning is followed by any text, and then perhaps by `calls`.
        """
        choices = [answer] if answer else [ANY_TEXT] if may_chat else []
        if calls:
            choices.append(f"{(lark.through if may_chat else lark.marker)(calls.opening)} {calls.rest}")
        start = SPACE if self.is_padded and not prompt_state.is_continued else ""
        if prompt_state.may_reason:
            reasoning = f"{lark.through(self.thoughts.closing)} {'' if may_chat else SPACE}"
            opening = lark.marker(self.thoughts.opening)
            start = reasoning if prompt_state.is_reasoning else f"{start} ({opening} {reasoning})?"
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
