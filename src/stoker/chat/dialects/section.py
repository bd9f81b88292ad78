"""The grammar that DeepSeek-V3 and Kimi share: one section holds all calls, each a head, JSON arguments and a tail."""

from collections.abc import Sequence
from typing import ClassVar

from stoker.chat.conversation import Tool
from stoker.chat.dialects.base import CallsGrammar, Dialect
from stoker.chat.grammar.lark import LarkWriter, one_of
from stoker.chat.parsing.syntax import CallSyntax


class SectionDialect(Dialect):
    orders_results, thinking_switch = True, "thinking"
    syntax: ClassVar[CallSyntax]
    _tail: ClassVar[str]  # the text after a call's arguments
    _gap: ClassVar[str] = ""  # the text between calls

    def calls(self, lark: LarkWriter, tools: Sequence[Tool], many: bool) -> CallsGrammar:
        def one(tool: Tool) -> str:
            return f"{self._head_grammar(lark, tool.name)} {lark.json({'type': 'object'} | tool.parameters)}"

        call = lark.rule(f"{one_of(map(one, tools))} {lark.marker(self._tail)}")
        more = f"({lark.marker(self._gap)} {call})*" if many else ""
        return CallsGrammar(self.call_markers[0], f"{call} {more} {lark.marker(self.syntax.last_closer)}")

    def _head_grammar(self, lark: LarkWriter, name: str) -> str:
        """Writes the grammar for the text before the arguments in a call of the tool `name`."""
        raise NotImplementedError
