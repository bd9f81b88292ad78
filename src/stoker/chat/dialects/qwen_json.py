"""Qwen3 and Qwen3-Next: `<tool_call>{"name": F, "arguments": {...}}</tool_call>`."""

from collections.abc import Mapping, Sequence

from pydantic_core import from_json

from stoker.chat.conversation import Call, Tool
from stoker.chat.dialects.base import Calls, Dialect
from stoker.chat.lark import Lark, literal, one_of


class QwenJson(Dialect):
    signature, has_calls = "<tool_call>", True
    call_markers, body_start, call_end = ("<tool_call>",), "{", "</tool_call>"

    def parse_calls(self, body: str, tools: Mapping[str, Tool]) -> list[Call]:
        return [call_in(from_json(body))]

    def calls(self, lark: Lark, tools: Sequence[Tool], many: bool) -> Calls:
        [opening] = self.call_markers
        rest = lark.rule(f'"\\n" {self._body(lark, tools)} "\\n" {lark.marker("</tool_call>")}')
        return Calls(opening, f'{rest} ("\\n" {lark.marker(opening)} {rest})*' if many else rest)

    def _body(self, lark: Lark, tools: Sequence[Tool]) -> str:
        return call_object(lark, tools)


def call_in(value: object) -> Call:
    if not isinstance(value, dict):
        raise ValueError("not an object")
    arguments = value.get("arguments", {})
    return Call.of(value.get("name"), from_json(arguments) if isinstance(arguments, str) else arguments)


def call_object(lark: Lark, tools: Sequence[Tool]) -> str:
    def one(tool: Tool) -> str:
        start = f'{{"name": {literal(tool.name)}, "arguments": '
        return f'{literal(start)} {lark.json({"type": "object"} | tool.parameters)} "}}"'

    return lark.rule(one_of(map(one, tools)))
