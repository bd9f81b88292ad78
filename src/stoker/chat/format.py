"""A model's way of chatting: from a conversation to its prompt, and to the parser and the grammar for its answer."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from stoker.chat.cancellation import stop_if_cancelled
from stoker.chat.conversation import Call, Conversation, Json, Message, Tool
from stoker.chat.dialects import dialect_for
from stoker.chat.dialects.base import Dialect, PromptState
from stoker.chat.dialects.schemas import with_only_properties
from stoker.chat.grammar.spec import AnswerConstraints, GrammarSpec, grammar_spec_for
from stoker.chat.history import Layout
from stoker.chat.inline_reasoning import inline_reasoning
from stoker.chat.parsing.parser import Expectation, Parser
from stoker.chat.size import check_size
from stoker.chat.tokenizer import Tokenizer
from stoker.errors import StokerError

_PROBE, _QUESTION = "stoker_probe", "stoker_question"


@dataclass(frozen=True)
class PreparedTurn:
    """An answer that is about to be made."""

    prompt: list[int]
    dialect: Dialect = field(default_factory=Dialect)
    expected: Expectation = field(default_factory=Expectation)
    grammar_spec: GrammarSpec | None = None  # of its grammar
    stop_ids: Sequence[int] = ()  # that end an answer in this dialect, whatever the checkpoint lists

    def parser(self, streams: bool) -> Parser:
        return self.dialect.parser(replace(self.expected, streams=streams))


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, dialect: str = "auto") -> None:
        self.tokenizer = tokenizer
        self.dialect = dialect_for(dialect, tokenizer.chat_template)
        user = Message("user", _QUESTION)
        self._shows_tools = self.dialect.has_calls and _PROBE in self._probe([user], [Tool(_PROBE)])
        referring = {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"enum": [_PROBE]}}}
        self._shows_definitions = _PROBE in self._probe([user], [Tool("f", parameters=referring)])
        self._layout = self._probed_layout()
        self._efforts = dict(self.dialect.efforts)
        if not self._probe([user], [], reasoning_effort="high"):  # Qwen3.8's takes low, medium and xhigh
            self._efforts |= dict.fromkeys(["high", "xhigh", "max"], "xhigh")

    def prepare(self, conversation: Conversation, constraints: AnswerConstraints, context: int) -> PreparedTurn:
        text, prompt_state = self._render(conversation)
        dialect, tokenizer = self.dialect, self.tokenizer
        prompt_state = replace(prompt_state, tools={tool.name: tool for tool in conversation.tools})
        expected = Expectation(
            tools=prompt_state.tools,
            allows=constraints.allows,
            parallel_calls=constraints.parallel_calls,
            has_thoughts=dialect.end_think in tokenizer.chat_template,
            may_reason=prompt_state.may_reason,
            is_reasoning=prompt_state.is_reasoning,
            is_begun=prompt_state.is_begun or (conversation.continues and prompt_state.is_reasoning),
            is_padded=dialect.is_padded,
            has_format=constraints.has_format,
            is_valid=tokenizer.grammars.is_valid,
        )
        grammar_spec, stop_ids = (
            grammar_spec_for(constraints, dialect, prompt_state),
            tokenizer.ids_of(dialect.stop_markers),
        )
        return PreparedTurn(tokenizer.encode_rendered(text, context), dialect, expected, grammar_spec, stop_ids)

    def render(self, conversation: Conversation, *, opens_answer: bool = True) -> str:
        """The prompt for `Tokenizer.encode_rendered`, with a stamp before each control token."""
        return self._render(conversation, opens_answer)[0]

    def _render(self, conversation: Conversation, opens_answer: bool = True) -> tuple[str, PromptState]:
        check_size(conversation)
        if conversation.tools and not self._shows_tools:
            raise StokerError(
                "This model cannot use tools: its chat template has none, or writes calls in a way that we do not "
                "know. Leave tools out of the request, or start the server with --dialect."
            )
        if conversation.variables.get("documents") and "documents" not in self.tokenizer.chat_template:
            raise StokerError("This model's chat template does not show documents. Put their text in a message.")
        if conversation.continues:
            return self._continued(conversation, opens_answer)
        messages = self._layout.arranged(map(self._with_reasoning_apart, conversation.messages))
        tools = [tool for tool in conversation.tools if not tool.deferred]
        if not self._shows_definitions:
            tools = list(map(with_only_properties, tools))
        arguments = self.dialect.for_template(messages, tools)
        variables = _variables(conversation, self._efforts, self.dialect.thinking_switch)
        stop_if_cancelled()
        text = self.dialect.mended(self.tokenizer.render(*arguments, opens_answer, **variables))
        return text, self.dialect.prompt_state(self.tokenizer.chat_template, text)

    def _continued(self, conversation: Conversation, opens_answer: bool) -> tuple[str, PromptState]:
        """The last message is the start of the answer. If that is only reasoning, the model goes on reasoning."""
        *earlier, last = conversation.messages
        if last.calls:
            raise StokerError("A message with tool calls cannot be continued. Send the calls' results after it.")
        reasoning, answer, is_thinking = last.reasoning, last.text, bool(last.reasoning) and not last.text
        if not reasoning and (inline := inline_reasoning(last.text, self.tokenizer.chat_template)):
            reasoning, answer, is_thinking = inline.reasoning.lstrip(), inline.answer.lstrip("\n"), not inline.closing
        thinks = is_thinking or bool(reasoning)
        variables = dict(conversation.variables)
        if thinks:
            variables |= dict.fromkeys(["enable_thinking", self.dialect.thinking_switch], True)
        before = replace(conversation, messages=earlier, thinking=thinks, variables=variables, continues=False)
        text, prompt_state = self._render(before, opens_answer)
        if thinks and prompt_state.may_reason:
            thought, prompt_state = self.dialect.thought(prompt_state, reasoning if is_thinking else reasoning.rstrip())
            text += thought
            if is_thinking:
                return text, prompt_state
        return text + self.dialect.answer_opening(prompt_state) + answer, PromptState(is_begun=True)

    def _with_reasoning_apart(self, message: Message) -> Message:
        """Some clients send reasoning back at the start of the answer's text, in its tags."""
        if message.role != "assistant" or message.reasoning:
            return message
        template = self.tokenizer.chat_template
        if not (inline := inline_reasoning(message.text, template)) or not inline.closing:
            return message
        if "reasoning_content" not in template:  # it looks only for the tags
            return replace(message, text=inline.with_real_tags)
        return replace(message, reasoning=inline.reasoning.strip("\n"), text=inline.answer.lstrip("\n"))

    def _probed_layout(self) -> Layout:
        user, answer, system = Message("user", _QUESTION), Message("assistant", "b"), Message("system", _PROBE)
        call = Call(_PROBE, "{}", "123456789")
        calling = [user, Message("assistant", _PROBE, calls=[call]), Message("tool", _PROBE, call_id=call.id)]
        return Layout(
            shows_system=_PROBE in self._probe([system, user], []),
            shows_late_system=_PROBE in self._probe([user, answer, system, user], []).partition(_QUESTION)[2],
            shows_calls=self._shows_tools or self._probe(calling, []).count(_PROBE) >= 3,  # text, name and result
            needs_alternation=not self._probe([user, user], []),
            needs_results_in_order=self.dialect.orders_results,
        )

    def _probe(self, messages: list[Message], tools: list[Tool], **variables: str) -> str:
        with suppress(StokerError):
            return self.tokenizer.render(*self.dialect.for_template(messages, tools), True, **variables)
        return ""


def _variables(conversation: Conversation, efforts: Mapping[str, str], switch: str) -> Json:
    variables: Json = {}
    thinking, effort = conversation.thinking, conversation.effort
    if thinking is None and effort is not None:
        thinking = effort != "none"
    if thinking is not None:
        variables["enable_thinking"] = thinking
    if effort is not None or thinking is False:
        variables["reasoning_effort"] = efforts.get(effort or "none", effort)
    variables |= conversation.variables
    if "enable_thinking" in variables:
        variables.setdefault(switch, variables["enable_thinking"])
    return variables
