"""Qwen3 and Qwen3-Next: `<tool_call>{"name": F, "arguments": {...}}</tool_call>`."""

from collections.abc import Sequence

from stoker.chat.conversation import Tool
from stoker.chat.dialects.base import Calls, Dialect
from stoker.chat.grammar.lark import Lark, literal, one_of
from stoker.chat.parsing import families


class QwenJson(Dialect):
    signature, has_calls, syntax = "<tool_call>", True, families.QWEN
    call_markers, call_end = ("<tool_call>",), "</tool_call>"

    def calls(self, lark: Lark, tools: Sequence[Tool], many: bool) -> Calls:
        [opening] = self.call_markers
        rest = lark.rule(f'"\\n" {self._body(lark, tools)} "\\n" {lark.marker("</tool_call>")}')
        return Calls(opening, f'{rest} ("\\n" {lark.marker(opening)} {rest})*' if many else rest)

    def _body(self, lark: Lark, tools: Sequence[Tool]) -> str:
        return call_object(lark, tools)


def call_object(lark: Lark, tools: Sequence[Tool]) -> str:
    def one(tool: Tool) -> str:
        start = f'{{"name": {literal(tool.name)}, "arguments": '
        return f'{literal(start)} {lark.json({"type": "object"} | tool.parameters)} "}}"'

    return lark.rule(one_of(map(one, tools)))
