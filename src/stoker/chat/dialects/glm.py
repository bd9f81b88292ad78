"""GLM: `<tool_call>F<arg_key>K</arg_key><arg_value>V</arg_value></tool_call>`, before 4.7 with a pair to a line.

A string is written as it is and anything else as JSON, so only the tool's schema tells "1" from 1.
"""

from collections.abc import Sequence
from typing import ClassVar

from stoker.chat.conversation import Tool
from stoker.chat.dialects.base import Calls, Dialect
from stoker.chat.dialects.parameters import any_value, in_order
from stoker.chat.grammar.lark import Lark, one_of
from stoker.chat.parsing import families

_CALL, _END_CALL = "<tool_call>", "</tool_call>"
_KEY, _END_KEY, _VALUE, _END_VALUE = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


class Glm47(Dialect):
    signature, has_calls, orders_results = _KEY, True, True
    syntax, call_markers, call_end = families.GLM_47, (_CALL,), _END_CALL
    inner_markers = _KEY, _END_KEY, _VALUE, _END_VALUE
    stop_markers = "<|user|>", "<|observation|>"
    _gap: ClassVar[str] = ""

    def calls(self, lark: Lark, tools: Sequence[Tool], many: bool) -> Calls:
        before, after = self._gap + _KEY, _END_KEY + self._gap + _VALUE
        anything = f"{lark.marker(before)} /[^<\\n]+/ {lark.marker(after)} {lark.through(_END_VALUE)}"

        def one(tool: Tool) -> str:
            def parameter(key: str) -> str:
                return f"{lark.marker(before + key + after)} {any_value(lark, tool, key, _END_VALUE)}"

            return f"{lark.marker(tool.name)} {in_order(tool, parameter, anything)}"

        rest = lark.rule(f"{one_of(map(one, tools))} {lark.marker(self._gap + _END_CALL)}")
        return Calls(_CALL, f"{rest} ({lark.marker(self._gap + _CALL)} {rest})*" if many else rest)


class Glm45(Glm47):
    signature, is_padded, _gap = f"{_END_KEY}\n{_VALUE}", True, "\n"
    syntax = families.GLM_45
