# ruff: noqa: RUF001
"""DeepSeek-V4's DSML: a `tool_calls` element of `invoke` elements of `parameter` elements, a tag to a line.

A parameter says whether it is a string, written as it is, or JSON.
"""

from collections.abc import Sequence

from stoker.chat.conversation import Tool
from stoker.chat.dialects.base import Calls, Dialect
from stoker.chat.dialects.parameters import in_order, json_value, text_value
from stoker.chat.grammar.lark import Lark, literal, one_of
from stoker.chat.parsing import families
from stoker.chat.tool_schema import types

_DSML = "｜DSML｜"
_CALLS, _END_CALLS = f"<{_DSML}tool_calls>", f"</{_DSML}tool_calls>"
_CALL, _END_CALL = f'<{_DSML}invoke name="', f"</{_DSML}invoke>"
_KEY, _END_VALUE = f'<{_DSML}parameter name="', f"</{_DSML}parameter>"
_AS_TEXT, _AS_JSON = '" string="true">', '" string="false">'


class DeepSeekV4(Dialect):
    signature, has_calls, orders_results, is_padded = _DSML, True, True, True
    syntax, call_markers, call_end, inner_markers = families.DEEPSEEK_V4, (_CALLS,), _END_CALLS, (_DSML,)
    thinking_switch, efforts = "thinking", {**Dialect.efforts, "xhigh": "max", "max": "max"}

    def calls(self, lark: Lark, tools: Sequence[Tool], many: bool) -> Calls:
        end = _END_VALUE + "\n"
        anything = f'{literal(_KEY)} /[^"\\n]+/ {one_of(map(literal, (_AS_TEXT, _AS_JSON)))} {lark.through(end)}'

        def one(tool: Tool) -> str:
            def parameter(key: str) -> str:
                allowed, ways = types(tool, key), []
                if "string" in allowed:
                    ways.append(f"{literal(_AS_TEXT)} {text_value(lark, tool, key, end, only_strings=True)}")
                if not allowed or any(each != "string" for each in allowed):
                    ways.append(f"{literal(_AS_JSON)} {json_value(lark, tool, key, end)}")
                return f"{literal(_KEY + key)} {one_of(ways)}"

            return f'{literal(_CALL + tool.name)} "\\">\\n" {in_order(tool, parameter, anything)}'

        call = lark.rule(f'{one_of(map(one, tools))} "\\n"? {literal(_END_CALL)} "\\n"')  # no parameters: an empty line
        return Calls(_CALLS, f'"\\n" {call}{"+" if many else ""} {literal(_END_CALLS)}')
