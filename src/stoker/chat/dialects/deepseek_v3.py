# ruff: noqa: RUF001
"""DeepSeek-V3, R1 and V3.1: a section of calls, each a name and JSON. Before V3.1 the JSON is in a Markdown fence.

The templates show no tools, and several garble every call but the first, so tools and calls are given to them as text.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from stoker.chat.control import NONCE, as_control_tokens
from stoker.chat.conversation import Json, Message, Tool
from stoker.chat.dialects.section import SectionDialect
from stoker.chat.grammar.lark import LarkWriter
from stoker.chat.parsing.cursor import any_of
from stoker.chat.parsing.syntax import ASCII_NAME, BLANKS, NAME, CallSyntax, patterns

_CALLS, _END_CALLS = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL, _SEPARATOR, _END_CALL = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_SYNTAX = CallSyntax(
    openers=any_of(_CALLS, _CALL),
    closers=any_of(_END_CALL, _END_CALLS),
    last_closer=_END_CALLS,
    heads=patterns(  # V3's form, and then V3.1's
        rf"function(?:{_SEPARATOR}){{1,2}}(?P<name>{NAME})(?={BLANKS}[`{{<])",
        rf"(?P<name>{ASCII_NAME})(?={BLANKS}{_SEPARATOR})",
    ),
    separator=any_of(_SEPARATOR),
)
_RESULTS = "<｜tool▁outputs▁begin｜>"
_UNOPENED_RESULTS = re.compile(f"(?<={NONCE}<｜end▁of▁sentence｜>)\n?(?={NONCE}<｜tool▁output▁begin｜>)")
# The instructions from V3.1's model card. The earlier models have none of their own.
_TOOLS = """

## Tools
You have access to the following tools:

{tools}IMPORTANT: ALWAYS adhere to this exact format for tool use:
{example}

Where:
- `tool_call_name` must be an exact match to one of the available tools
- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema
- For multiple tool calls, {joining}"""


class DeepSeekV31(SectionDialect):
    signature, syntax = _SEPARATOR, _SYNTAX
    call_markers = _CALLS, _CALL, _SEPARATOR, _END_CALL, _END_CALLS
    _head, _tail = _CALL + "{}" + _SEPARATOR, _END_CALL

    def for_template(self, messages: list[Message], tools: Sequence[Tool]) -> tuple[list[Json], list[Json]]:
        if tools:
            system, *rest = messages if messages and messages[0].role == "system" else [Message("system"), *messages]
            messages = [replace(system, text=system.text + self._declared(tools)), *rest]
        return super().for_template(list(map(self._with_calls_as_text, messages)), [])

    def _head_grammar(self, lark: LarkWriter, name: str) -> str:
        return lark.marker(self._head.format(name))

    def _declared(self, tools: Sequence[Tool]) -> str:
        call = self._head.format("tool_call_name") + "tool_call_arguments" + self._tail
        return _TOOLS.format(
            tools="".join(
                f"### {f['name']}\nDescription: {f['description']}\n\nParameters: {_json(f['parameters'])}\n\n"
                for f in (tool.for_template()["function"] for tool in tools)
            ),
            example=as_control_tokens(_CALLS + call + "{additional_tool_calls}" + _END_CALLS),
            joining="put each on a new line" if self._gap else "chain them directly without separators or spaces",
        )

    def _with_calls_as_text(self, message: Message) -> Message:
        if not message.calls:
            return message
        head, tail = as_control_tokens(self._head), as_control_tokens(self._tail)
        calls = self._gap.join(head.format(call.name) + _json(call.values) + tail for call in message.calls)
        return replace(
            message, text=message.text + as_control_tokens(_CALLS) + calls + as_control_tokens(_END_CALLS), calls=()
        )


class DeepSeekV3(DeepSeekV31):
    signature = _RESULTS
    _head, _tail, _gap = _CALL + "function" + _SEPARATOR + "{}\n```json\n", "\n```" + _END_CALL, "\n"

    def repair_prompt(self, prompt: str) -> str:
        """Adds the marker before each run of tool results, which the templates write only before the first."""
        return _UNOPENED_RESULTS.sub(as_control_tokens(_RESULTS), prompt)


def _json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
