"""Turns a conversation into a model's prompt, and into the parser and the grammar for the answer to it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from stoker.chat.cancellation import stop_if_cancelled
from stoker.chat.conversation import Call, Conversation, Json, Message, Tool
from stoker.chat.defaults import ChatDefaults
from stoker.chat.dialects import dialect_for
from stoker.chat.dialects.base import Dialect, PromptState
from stoker.chat.dialects.schemas import with_only_properties
from stoker.chat.grammar.spec import AnswerConstraints, GrammarSpec, grammar_spec_for
from stoker.chat.history import TemplateLimits
from stoker.chat.images import ImageMarks
from stoker.chat.inline_reasoning import inline_reasoning
from stoker.chat.parsing.parser import Parser, ParserConfig
from stoker.chat.size import check_size
from stoker.chat.tokenizer import Tokenizer
from stoker.errors import StokerError
from stoker.sampling import ReasoningBudget
from stoker.vision.encoder import ImageEncoder

# Words that are planted in sample conversations, to learn what a template shows and where.
_PROBE, _QUESTION = "stoker_probe", "stoker_question"
_MAX_CLOSING_TOKENS = 1 << 16  # more than the longest budget message has


@dataclass(frozen=True)
class PreparedTurn:
    """All that is needed to generate and parse the assistant's next turn."""

    prompt: list[int]
    dialect: Dialect = field(default_factory=Dialect)
    parser_config: ParserConfig = field(default_factory=ParserConfig)
    grammar_spec: GrammarSpec | None = None  # None if the answer is unconstrained
    stop_ids: Sequence[int] = ()  # tokens that end an answer in this dialect, even if the checkpoint does not list them
    budget: ReasoningBudget | None = None

    def parser(self, streams: bool) -> Parser:
        return self.dialect.parser(replace(self.parser_config, streams=streams))


class ChatFormat:
    """A model's tokenizer, chat template and dialect together. It probes the template once, to learn its limits."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        dialect: str = "auto",
        defaults: ChatDefaults | None = None,
        images: ImageEncoder | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.images = images  # None if the model cannot see
        self.defaults = defaults or ChatDefaults()
        self.dialect = dialect_for(dialect, tokenizer.chat_template)
        user = Message("user", _QUESTION)
        self.shows_tools = self.dialect.has_calls and _PROBE in self._probe([user], [Tool(_PROBE)])
        referring = {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"enum": [_PROBE]}}}
        self._shows_definitions = _PROBE in self._probe([user], [Tool("f", parameters=referring)])
        self._limits = self._probe_limits()
        self._efforts = dict(self.dialect.efforts)
        if not self._probe([user], [], reasoning_effort="high"):  # Qwen3.8's template takes only low, medium and xhigh
            self._efforts |= dict.fromkeys(["high", "xhigh", "max"], "xhigh")
        if self.defaults != ChatDefaults() and self._probe([user], []):
            self.render(Conversation([user]))  # defaults that the template refuses would fail every request

    def prepare(self, conversation: Conversation, constraints: AnswerConstraints, context: int) -> PreparedTurn:
        marks = self.image_marks(context)
        conversation = marks.in_conversation(self.defaults.applied(conversation))
        text, prompt_state = self._render(conversation)
        dialect, tokenizer = self.dialect, self.tokenizer
        prompt_state = replace(prompt_state, tools={tool.name: tool for tool in conversation.tools})
        parser_config = ParserConfig(
            tools=prompt_state.tools,
            allows=constraints.allows,
            parallel_calls=constraints.parallel_calls,
            has_thoughts=dialect.thoughts.closing in tokenizer.chat_template,
            may_reason=prompt_state.may_reason,
            is_reasoning=prompt_state.is_reasoning,
            is_continued=prompt_state.is_continued or (conversation.continues and prompt_state.is_reasoning),
            is_padded=dialect.is_padded,
            has_format=constraints.has_format,
            is_valid=tokenizer.grammars.is_valid,
        )
        grammar_spec, stop_ids = (
            grammar_spec_for(constraints, dialect, prompt_state),
            tokenizer.ids_of(dialect.stop_markers),
        )
        budget = self._budget(conversation, prompt_state, may_call=any(map(constraints.allows, prompt_state.tools)))
        return PreparedTurn(marks.encode(text), dialect, parser_config, grammar_spec, stop_ids, budget)

    def image_marks(self, context: int) -> ImageMarks:
        return ImageMarks(self.tokenizer, self.images, context)

    def render(self, conversation: Conversation, *, opens_answer: bool = True, marks: ImageMarks | None = None) -> str:
        """Returns the prompt with a nonce before each control token. Without `marks`, its images become notes."""
        marks = marks or ImageMarks(self.tokenizer, None, 0)
        return self._render(marks.in_conversation(self.defaults.applied(conversation)), opens_answer)[0]

    def _budget(self, conversation: Conversation, prompt_state: PromptState, may_call: bool) -> ReasoningBudget | None:
        tokens, dialect = conversation.reasoning_budget, self.dialect
        if tokens is None or tokens < 0 or not prompt_state.may_reason:
            return None
        markup, words = dialect.forced_closing(may_call)
        encode = partial(self.tokenizer.encode_rendered, context=_MAX_CLOSING_TOKENS)
        closing: list[tuple[int, ...]] = [(token,) for token in encode(conversation.budget_message + markup)]
        if words:
            closing.append(tuple(encode(word)[0] for word in words))
        opener, closers = dialect.thought_opener, dialect.thought_closers
        return ReasoningBudget(tokens, prompt_state.is_reasoning, opener, closers, tuple(closing))

    def _render(self, conversation: Conversation, opens_answer: bool = True) -> tuple[str, PromptState]:
        check_size(conversation)
        if conversation.tools and not self.shows_tools:
            raise StokerError(
                "This model cannot use tools: its chat template has none, or writes calls in a way that we do not "
                "know. Leave tools out of the request, or start the server with --dialect."
            )
        if conversation.variables.get("documents") and "documents" not in self.tokenizer.chat_template:
            raise StokerError("This model's chat template does not show documents. Put their text in a message.")
        if conversation.continues:
            return self._continued(conversation, opens_answer)
        messages = self._limits.arranged(map(self._with_reasoning_apart, conversation.messages))
        tools = [tool for tool in conversation.tools if not tool.deferred]
        if not self._shows_definitions:
            tools = list(map(with_only_properties, tools))
        arguments = self.dialect.for_template(messages, tools)
        variables = _variables(conversation, self._efforts, self.dialect.thinking_switch)
        stop_if_cancelled()
        text = self.dialect.repair_prompt(self.tokenizer.render(*arguments, opens_answer, **variables))
        return text, self.dialect.prompt_state(self.tokenizer.chat_template, text)

    def _continued(self, conversation: Conversation, opens_answer: bool) -> tuple[str, PromptState]:
        """Renders a last message that the model is to continue. If it has only reasoning, the reasoning goes on."""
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
        return text + self.dialect.answer_opening(prompt_state) + answer, PromptState(is_continued=True)

    def _with_reasoning_apart(self, message: Message) -> Message:
        """Separates the reasoning that some clients send back in tags, at the start of an assistant message's text."""
        if message.role != "assistant" or message.reasoning:
            return message
        template = self.tokenizer.chat_template
        if not (inline := inline_reasoning(message.text, template)) or not inline.closing:
            return message
        if "reasoning_content" not in template:  # this template looks only for the tags
            return replace(message, text=inline.with_real_tags)
        return replace(message, reasoning=inline.reasoning.strip("\n"), text=inline.answer.lstrip("\n"))

    def _probe_limits(self) -> TemplateLimits:
        user, answer, system = Message("user", _QUESTION), Message("assistant", "b"), Message("system", _PROBE)
        call = Call(_PROBE, "{}", "123456789")
        calling = [user, Message("assistant", _PROBE, calls=[call]), Message("tool", _PROBE, call_id=call.id)]
        return TemplateLimits(
            shows_system=_PROBE in self._probe([system, user], []),
            shows_late_system=_PROBE in self._probe([user, answer, system, user], []).partition(_QUESTION)[2],
            shows_calls=self.shows_tools or self._probe(calling, []).count(_PROBE) >= 3,  # text, name and result
            needs_alternation=not self._probe([user, user], []),
            needs_results_in_order=self.dialect.orders_results,
        )

    def _probe(self, messages: list[Message], tools: list[Tool], **variables: str) -> str:
        """Renders a sample conversation, and returns "" if the template refuses it."""
        with suppress(StokerError):
            return self.tokenizer.render(*self.dialect.for_template(messages, tools), True, **variables)
        return ""


def _variables(conversation: Conversation, efforts: Mapping[str, str], switch: str) -> Json:
    """Returns the template's variables. The client's own override those that its thinking and effort imply."""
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
