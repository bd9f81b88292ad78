"""GLM: `<tool_call>F<arg_key>K</arg_key><arg_value>V</arg_value></tool_call>`.

Before GLM-4.7, each key and each value is on a line of its own. A string is written as raw text and anything else as
JSON, so only the tool's schema tells "1" from 1.
"""

from collections.abc import Sequence
from typing import ClassVar

import regex

from stoker.chat.conversation import Tool
from stoker.chat.dialects.base import CallsGrammar, Dialect
from stoker.chat.dialects.parameters import all_parameters, any_value
from stoker.chat.grammar.lark import LarkWriter, one_of
from stoker.chat.parsing.cursor import any_of
from stoker.chat.parsing.syntax import ASCII_NAME, BLANKS, NAME, CallSyntax, ParameterTags, patterns

_CALL, _END_CALL = "<tool_call>", "</tool_call>"
_KEY, _END_KEY, _VALUE, _END_VALUE = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


def _syntax(starts_line: bool) -> CallSyntax:
    key, end_key = f"{_KEY}(?:{BLANKS}{_KEY})?", f"{_END_KEY}(?:{BLANKS}{_END_KEY})?"  # either tag may be doubled
    return CallSyntax(
        openers=any_of(_CALL),
        closers=any_of(_END_CALL),
        last_closer=_END_CALL,
        heads=patterns(rf"(?<! )(?P<name>{ASCII_NAME})(?={BLANKS}(?:{_KEY}|{_END_CALL}))"),
        parameters=ParameterTags(
            key=regex.compile(rf"{key}(?P<key>[^<>\n]{{1,256}}){end_key}{BLANKS}{_VALUE}"),
            end=any_of(_END_VALUE),
            start=any_of(_VALUE),
            misspelt_keys=patterns(  # each lacks one of the three tags
                rf"(?P<key>{NAME}){_END_KEY}{BLANKS}{_VALUE}",
                rf"{_KEY}(?P<key>{NAME}){BLANKS}{_VALUE}",
                rf"{_KEY}(?P<key>{NAME}){_END_KEY}" + "\n" * starts_line + rf"(?=[^<>\n]|{_END_VALUE}[<\n])",
            ),
            starts_line=starts_line,
        ),
    )


class Glm47(Dialect):
    signature, syntax, orders_results = _KEY, _syntax(starts_line=False), True
    call_markers = _CALL, _KEY, _END_KEY, _VALUE, _END_VALUE, _END_CALL
    stop_markers = "<|user|>", "<|observation|>"
    _gap: ClassVar[str] = ""  # the text between tags

    def calls(self, lark: LarkWriter, tools: Sequence[Tool], many: bool) -> CallsGrammar:
        before, after = self._gap + _KEY, _END_KEY + self._gap + _VALUE
        anything = f"{lark.marker(before)} /[^<\\n]+/ {lark.marker(after)} {lark.through(_END_VALUE)}"

        def one(tool: Tool) -> str:
            def parameter(key: str) -> str:
                return f"{lark.marker(before + key + after)} {any_value(lark, tool, key, _END_VALUE)}"

            return f"{lark.marker(tool.name)} {all_parameters(tool, parameter, anything)}"

        rest = lark.rule(f"{one_of(map(one, tools))} {lark.marker(self._gap + _END_CALL)}")
        return CallsGrammar(_CALL, f"{rest} ({lark.marker(self._gap + _CALL)} {rest})*" if many else rest)


class Glm45(Glm47):
    signature, is_padded, _gap = f"{_END_KEY}\n{_VALUE}", True, "\n"
    syntax = _syntax(starts_line=True)
