"""Runs a model's chat template, with a nonce before each control token that the template itself writes."""

import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import date
from functools import cache, cached_property, partial
from itertools import chain
from typing import Any

import transformers
from jinja2 import Environment, TemplateError, TemplateSyntaxError

from stoker.chat.control import NONCE, ControlTokens, as_control_tokens, without_nonces
from stoker.chat.conversation import Json, Tool
from stoker.chat.inline_reasoning import inline_reasoning
from stoker.errors import StokerError

Messages = Sequence[Mapping[str, Any]]

_MAX_INDENTS = 20_000_000  # half a million values, each 40 levels deep
_TEMPLATE_ERRORS = TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError
_THINKING_SWITCH = re.compile(r"\A\s*<\|think\|>")  # Gemma 4's model card has users start the system message with it
_REPAIRS = {  # patterns for the faults of published templates, and their replacements
    # gpt-oss's template writes a tool's result as a JSON string. openai-harmony, which defines the format, does not.
    r'(?<=commentary<\|message\|>" \+ )message\.content ?\| ?tojson': (
        "(message.content if message.content is string else message.content|tojson)"
    ),
    # Gemma 4's first templates leave out a tool's parameters that are named "type", "description" and the like.
    r"(?<=\{%- if )key not in standard_keys(?= -%\})": "true",
    # Gemma 4's templates keep scanning all messages after they have found a message's neighbour, in quadratic time.
    r"\{%- if not ((?:prev|next)_nt\.found) -%\}": r"{%- if \1 -%}{%- break -%}{%- else -%}",
    r"\{%- if ns_tool_scan\.stopped -%\}": r"\g<0>{%- break -%}",
    # gpt-oss's template reads all later messages at each call, to learn whether a final answer follows.
    r"(?s)(\{%- for message in loop_messages -%\}.*?)\{%- for future_message in loop_messages.*?\{%- endfor %\}": (
        "{%- set last_final = namespace(at=-1) -%}{%- for each in loop_messages -%}"
        "{%- if each.role == 'assistant' and 'tool_calls' not in each -%}{%- set last_final.at = loop.index0 -%}"
        r"{%- endif -%}{%- endfor -%}\1{%- set future_final_message.found = last_final.at > loop.index0 %}"
    ),
}


class ChatTemplate:
    def __init__(self, loaded: "transformers.PreTrainedTokenizerFast", control: ControlTokens) -> None:
        self._loaded, self._control = loaded, control
        self._prepared_source = cache(partial(_prepared_source, control=control))  # a model may have several templates
        self._named_tokens = _with_strings(loaded.special_tokens_map, control.add_nonces)  # such as bos_token

    def render(self, messages: Messages, tools: list[Json], opens_answer: bool, variables: Json) -> str:
        if taken := variables.keys() & self._reserved_names:
            raise StokerError(f"chat_template_kwargs cannot set {min(taken)}, which is not the template's.")
        _check_indents([*messages, *tools, *variables.values()])
        if messages and messages[0]["role"] in ("system", "developer"):
            switched = _with_start(
                messages[0], partial(_THINKING_SWITCH.sub, lambda switch: as_control_tokens(switch[0]))
            )
            messages = [switched, *messages[1:]]
        try:
            if not (assembled := self._assembled_tokens):
                return self._apply(messages, tools, opens_answer, variables)
            # These tokens can get their nonce only in the output, where a client's copy of one would get it too. So in
            # the input, a nonce goes inside each copy to break it up.
            broken = partial(assembled.sub, lambda token: token[0][0] + NONCE + token[0][1:])
            messages, tools, variables = _with_strings([messages, tools, variables], broken)
            return assembled.sub(lambda token: NONCE + token[0], self._apply(messages, tools, opens_answer, variables))
        except TemplateSyntaxError as error:
            raise StokerError(
                f"Line {error.lineno} of the chat template is wrong: {without_nonces(str(error.message))}"
            ) from None
        except _TEMPLATE_ERRORS as error:
            raise StokerError(
                f"The model's chat template refuses these messages: {without_nonces(str(error))}"
            ) from None

    def with_inline_reasoning(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """Makes control tokens of the tags around reasoning at a message's start, so that the template finds them."""

        def with_real_tags(text: str) -> str:
            found = inline_reasoning(text, str(self._loaded.chat_template), self._generation_prompt)
            return found.with_real_tags if found and found.closing else text

        is_bare_answer = message["role"] == "assistant" and not message.get("reasoning_content")
        return _with_start(message, with_real_tags) if is_bare_answer else message

    def _apply(self, messages: Messages, tools: list[Json], opens_answer: bool, variables: Json) -> str:
        """Has transformers run the template, which it does in Jinja's sandbox."""
        source = self._prepared_source(self._loaded.get_chat_template(None, tools or None))
        if isinstance(day := variables.get("strftime_now"), date):
            source = _clock_macro(day) + source
        return self._loaded.apply_chat_template(
            list(messages),
            tools or None,
            chat_template=source,
            tokenize=False,
            add_generation_prompt=opens_answer,
            **self._named_tokens | variables,
        )

    def _probe(self, messages: Messages, tools: list[Json], **variables: bool) -> str:
        with suppress(*_TEMPLATE_ERRORS):
            return self._apply(messages, tools, True, variables)
        return ""

    @cached_property
    def _generation_prompt(self) -> str:
        return self._probe([{"role": "user", "content": "a"}], [])

    @cached_property
    def _assembled_tokens(self) -> re.Pattern[str] | None:
        """A pattern for the control tokens that the template builds from parts, as in `"<|" + role + "|>"`."""
        system, user, answer = ({"role": role, "content": "a"} for role in ("system", "user", "assistant"))
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"a": "b"}}}
        calling = answer | {"reasoning_content": "a", "tool_calls": [call]}
        result = {"role": "tool", "content": "a", "tool_call_id": call["id"]}
        prompts = [
            self._probe([user, answer, user], []),
            self._probe([system, user], [], enable_thinking=False, thinking=False),
            self._probe([user, calling, result], [Tool("f").for_template()], enable_thinking=True, thinking=True),
        ]
        tokens = sorted(self._control.tokens_without_nonce("\n".join(prompts)), key=len, reverse=True)
        return re.compile(f"(?<!{NONCE})(?:{'|'.join(map(re.escape, tokens))})") if tokens else None

    @cached_property
    def _reserved_names(self) -> set[str]:
        """The names that a client's variables cannot have, since transformers would take them as its own options."""
        names = {*inspect.signature(transformers.PreTrainedTokenizerBase.apply_chat_template).parameters}
        return names - {"documents"} | {"messages", "conversations"}


def _prepared_source(source: str, control: ControlTokens) -> str:
    """Returns the repaired template, with a nonce before each marker in its text and in its string literals."""
    source = re.sub(r"\r\n?", "\n", source)  # as Jinja's lexer does
    for fault, repair in _REPAIRS.items():
        source = re.sub(fault, repair, source)
    parts, done = [], 0
    for _, kind, text in Environment().lex(source):
        start = source.index(text, done)  # the lexer leaves out the white space that a `{%-` strips
        parts.append(source[done:start])
        done = start + len(text)
        if kind == "data":
            text = control.add_nonces(text)
        elif kind == "string":
            value = text[1:-1].encode("ascii", "backslashreplace").decode("unicode-escape")  # as Jinja reads it
            text = json.dumps(control.add_nonces(value), ensure_ascii=False)
        parts.append(text)
    return "".join(parts) + source[done:]


@cache
def _clock_macro(day: date) -> str:
    """Returns a macro that hides transformers' `strftime_now`, and formats `day`. Templates can be given only data."""
    codes = [f"%{unpadded}{letter}" for unpadded in ("", "-") for letter in "aAbBcCdDeFgGhHIjklmMpRSTuUVwWxXyYzZ"]
    steps = "".join(f".replace({json.dumps(code)}, {json.dumps(day.strftime(code))})" for code in codes)
    body = f'format.replace("%%", "\\x00"){steps}.replace("\\x00", "%")'
    return "{% macro strftime_now(format) %}{{ " + body + " }}{% endmacro %}"


def _with_start(message: Mapping[str, Any], change: Callable[[str], str]) -> Mapping[str, Any]:
    """Changes a message's text, or the text of its first part."""
    match message.get("content"):
        case str(text):
            return {**message, "content": change(text)}
        case [{"text": str(text)} as first, *rest]:
            return {**message, "content": [{**first, "text": change(text)}, *rest]}
    return message


def _with_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Changes every string in a JSON value, keys included."""
    if isinstance(value, Mapping):
        return {_with_strings(key, change): _with_strings(inner, change) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_with_strings(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


def _check_indents(values: list[Any]) -> None:
    """Refuses values that are too deep in sum. Some templates indent JSON, which can grow it hundreds of times."""
    indents = depth = 0
    while values:
        indents += depth * len(values)
        if indents > _MAX_INDENTS:
            raise StokerError(
                f"The tools and messages nest too much: their values' depths add up to over {_MAX_INDENTS:,}."
            )
        nests = (held.values() if isinstance(held, dict) else held for held in values if isinstance(held, dict | list))
        values, depth = list(chain.from_iterable(nests)), depth + 1
