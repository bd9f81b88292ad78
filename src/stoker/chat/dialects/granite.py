"""Granite 3: `<|tool_call|>` and then a JSON list of calls, to the answer's end."""

import json
from collections.abc import Sequence
from dataclasses import replace

from stoker.chat.control import as_control_tokens
from stoker.chat.conversation import Json, Message, Tool
from stoker.chat.dialects.base import CallsGrammar, Dialect
from stoker.chat.dialects.qwen_json import CALL, END_CALL, call_object
from stoker.chat.grammar.lark import LarkWriter
from stoker.chat.parsing.cursor import any_of
from stoker.chat.parsing.syntax import CallSyntax

_MARKER = "<|tool_call|>"
_HOW_TO = (
    f"\n\nTo use tools, answer with {as_control_tokens(_MARKER)} and a JSON list of calls, each with a name and "
    "arguments."
)
# The small models often write Qwen's tags in place of their own marker.
_SYNTAX = CallSyntax(openers=any_of(_MARKER, CALL), closers=any_of(END_CALL), last_closer=END_CALL)


class Granite(Dialect):
    signature, syntax, call_markers = _MARKER, _SYNTAX, (_MARKER,)

    def for_template(self, messages: list[Message], tools: Sequence[Tool]) -> tuple[list[Json], list[Json]]:
        """Granite's template shows no earlier calls, and says how to make one only if there is no system message."""
        if tools and messages and messages[0].role == "system":
            messages = [replace(messages[0], text=messages[0].text + _HOW_TO), *messages[1:]]
        return super().for_template(list(map(_with_calls_as_text, messages)), tools)

    def calls(self, lark: LarkWriter, tools: Sequence[Tool], many: bool) -> CallsGrammar:
        call = call_object(lark, tools)
        more = f'(", " {call})*' if many else ""
        return CallsGrammar(_MARKER, f'"[" {call} {more} "]"')


def _with_calls_as_text(message: Message) -> Message:
    if not message.calls:
        return message
    calls = [{"name": call.name, "arguments": call.values} for call in message.calls]
    return replace(
        message, text=message.text + as_control_tokens(_MARKER) + json.dumps(calls, ensure_ascii=False), calls=()
    )
