# ruff: noqa: RUF001
"""DeepSeek-V3, R1 and V3.1: a section of calls, each a name and JSON. Before V3.1 the JSON is in a Markdown fence.

Their templates show no tools, and several garble calls after the first, so both reach them as text.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from stoker.chat.control import NONCE, as_control_tokens
from stoker.chat.conversation import Json, Message, Tool
from stoker.chat.dialects.section import Section
from stoker.chat.grammar.lark import Lark
from stoker.chat.parsing import families

_CALLS, _END_CALLS = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL, _SEPARATOR, _END_CALL = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_RESULTS = "<｜tool▁outputs▁begin｜>"
_UNOPENED_RESULTS = re.compile(f"(?<={NONCE}<｜end▁of▁sentence｜>)\n?(?={NONCE}<｜tool▁output▁begin｜>)")
# The words of V3.1's model card. The earlier models have none of their own.
_TOOLS = """

## Tools
You have access to the following tools:

{tools}IMPORTANT: ALWAYS adhere to this exact format for tool use:
{example}

Where:
- `tool_call_name` must be an exact match to one of the available tools
- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema
- For multiple tool calls, {joining}"""


class DeepSeekV31(Section):
    signature, syntax, call_markers, call_end = _SEPARATOR, families.DEEPSEEK_V3, (_CALLS,), _END_CALLS
    inner_markers = _CALL, _SEPARATOR, _END_CALL
    _head, _tail = _CALL + "{}" + _SEPARATOR, _END_CALL

    def for_template(self, messages: list[Message], tools: Sequence[Tool]) -> tuple[list[Json], list[Json]]:
        if tools:
            system, *rest = messages if messages and messages[0].role == "system" else [Message("system"), *messages]
            messages = [replace(system, text=system.text + self._declared(tools)), *rest]
        return super().for_template(list(map(self._with_calls_as_text, messages)), [])

    def _head_grammar(self, lark: Lark, name: str) -> str:
        return lark.marker(self._head.format(name))

    def _declared(self, tools: Sequence[Tool]) -> str:
        call = self._head.format("tool_call_name") + "tool_call_arguments" + self._tail
        return _TOOLS.format(
            tools="".join(
                f"### {each['name']}\nDescription: {each['description']}\n\nParameters: {_json(each['parameters'])}\n\n"
                for each in (tool.for_template()["function"] for tool in tools)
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

    def mended(self, prompt: str) -> str:
        """Its templates open only the first run of results."""
        return _UNOPENED_RESULTS.sub(as_control_tokens(_RESULTS), prompt)


def _json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
