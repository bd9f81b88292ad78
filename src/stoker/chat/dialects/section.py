"""What DeepSeek-V3 and Kimi share: one section holds all the calls, each a head with the name, JSON, and a tail."""

import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

from pydantic_core import from_json

from stoker.chat.conversation import Call, Tool
from stoker.chat.dialects.base import Calls, Dialect, matches
from stoker.chat.lark import Lark, one_of


def call_pattern(begin: str, inside: str, end: str) -> re.Pattern[str]:
    """`inside` captures the name and the arguments, which may quote the end."""
    begin, end = re.escape(begin), re.escape(end)
    return re.compile(rf"\s*{begin}\s*{inside}{end}(?=\s*(?:{begin}|\Z))", re.DOTALL)


class Section(Dialect):
    has_calls, orders_results, thinking_switch = True, True, "thinking"
    _call: ClassVar[re.Pattern[str]]
    _tail: ClassVar[str]
    _gap: ClassVar[str] = ""  # between calls

    def parse_calls(self, body: str, tools: Mapping[str, Tool]) -> list[Call]:
        return [Call.of(call[1], from_json(call[2].strip() or "{}")) for call in matches(self._call, body)]

    def calls(self, lark: Lark, tools: Sequence[Tool], many: bool) -> Calls:
        def one(tool: Tool) -> str:
            return f"{self._head_grammar(lark, tool.name)} {lark.json({'type': 'object'} | tool.parameters)}"

        call = lark.rule(f"{one_of(map(one, tools))} {lark.marker(self._tail)}")
        more = f"({lark.marker(self._gap)} {call})*" if many else ""
        return Calls(self.call_markers[0], f"{call} {more} {lark.marker(self.call_end or '')}")

    def _head_grammar(self, lark: Lark, name: str) -> str:
        raise NotImplementedError
