"""What DeepSeek-V3 and Kimi share: one section holds all the calls, each a head with the name, JSON, and a tail."""

from collections.abc import Sequence
from typing import ClassVar

from stoker.chat.conversation import Tool
from stoker.chat.dialects.base import Calls, Dialect
from stoker.chat.grammar.lark import Lark, one_of


class Section(Dialect):
    has_calls, orders_results, thinking_switch = True, True, "thinking"
    _tail: ClassVar[str]
    _gap: ClassVar[str] = ""  # between calls

    def calls(self, lark: Lark, tools: Sequence[Tool], many: bool) -> Calls:
        def one(tool: Tool) -> str:
            return f"{self._head_grammar(lark, tool.name)} {lark.json({'type': 'object'} | tool.parameters)}"

        call = lark.rule(f"{one_of(map(one, tools))} {lark.marker(self._tail)}")
        more = f"({lark.marker(self._gap)} {call})*" if many else ""
        return Calls(self.call_markers[0], f"{call} {more} {lark.marker(self.call_end or '')}")

    def _head_grammar(self, lark: Lark, name: str) -> str:
        raise NotImplementedError
