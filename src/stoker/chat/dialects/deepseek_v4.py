# ruff: noqa: RUF001
"""DeepSeek-V4's markup, DSML: a `tool_calls` element holds `invoke` elements, which hold `parameter` elements.

Each is on a line of its own. A parameter's tag says whether its value is a string, written as raw text, or JSON.
"""

from collections.abc import Sequence

import regex

from stoker.chat.conversation import Tool
from stoker.chat.dialects.base import CallsGrammar, Dialect
from stoker.chat.dialects.parameters import all_parameters, json_value, text_value
from stoker.chat.grammar.lark import LarkWriter, literal, one_of
from stoker.chat.parsing.syntax import CallSyntax, ParameterTags, patterns
from stoker.chat.tool_schema import types

_DSML = "｜DSML｜"
_CALLS, _END_CALLS = f"<{_DSML}tool_calls>", f"</{_DSML}tool_calls>"
_CALL, _END_CALL = f'<{_DSML}invoke name="', f"</{_DSML}invoke>"
_KEY, _END_VALUE = f'<{_DSML}parameter name="', f"</{_DSML}parameter>"
_AS_TEXT, _AS_JSON = '" string="true">', '" string="false">'
# The parser also accepts ASCII bars, other names for the section, and other quotes.
_ANY_DSML = "[｜|]DSML[｜|]"
_ANY_SECTION = f"{_ANY_DSML}(?:tool|function)_?calls>"
_SYNTAX = CallSyntax(
    openers=regex.compile(f"<{_ANY_SECTION}"),
    closers=regex.compile(f"</{_ANY_DSML}invoke>|</{_ANY_SECTION}"),
    last_closer=_END_CALLS,
    heads=patterns(rf"""<{_ANY_DSML}invoke name=["']?(?P<name>[^<>"'\n]{{1,256}}?)["']? ?/?>"""),
    parameters=ParameterTags(
        key=regex.compile(
            rf"""<{_ANY_DSML}parameter name=["']?(?P<key>[^<>"'=\n]{{1,256}})["']?"""
            r"""(?: string=["']?(?P<string>[tT]rue|[fF]alse)["']?)? ?>"""
        ),
        end=regex.compile(f"</{_ANY_DSML}parameter>"),
        start=regex.compile(f"<{_ANY_DSML}parameter"),
    ),
)


class DeepSeekV4(Dialect):
    signature, syntax, call_markers = _DSML, _SYNTAX, (_CALLS, _DSML, _END_CALLS)
    orders_results, is_padded = True, True
    thinking_switch, efforts = "thinking", {**Dialect.efforts, "xhigh": "max", "max": "max"}

    def calls(self, lark: LarkWriter, tools: Sequence[Tool], many: bool) -> CallsGrammar:
        end = _END_VALUE + "\n"
        anything = f'{literal(_KEY)} /[^"\\n]+/ {one_of(map(literal, (_AS_TEXT, _AS_JSON)))} {lark.through(end)}'

        def one(tool: Tool) -> str:
            def parameter(key: str) -> str:
                allowed, ways = types(tool, key), []
                if "string" in allowed:
                    ways.append(f"{literal(_AS_TEXT)} {text_value(lark, tool, key, end, only_strings=True)}")
                if not allowed or any(kind != "string" for kind in allowed):
                    ways.append(f"{literal(_AS_JSON)} {json_value(lark, tool, key, end)}")
                return f"{literal(_KEY + key)} {one_of(ways)}"

            return f'{literal(_CALL + tool.name)} "\\">\\n" {all_parameters(tool, parameter, anything)}'

        # A call with no parameters has an empty line in their place.
        call = lark.rule(f'{one_of(map(one, tools))} "\\n"? {literal(_END_CALL)} "\\n"')
        return CallsGrammar(_CALLS, f'"\\n" {call}{"+" if many else ""} {literal(_END_CALLS)}')
