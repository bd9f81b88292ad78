"""Qwen3 and Qwen3-Next: `<tool_call>{"name": F, "arguments": {...}}</tool_call>`."""

from collections.abc import Sequence

import regex

from stoker.chat.conversation import Tool
from stoker.chat.dialects.base import CallsGrammar, Dialect
from stoker.chat.grammar.lark import LarkWriter, literal, one_of
from stoker.chat.parsing.cursor import any_of
from stoker.chat.parsing.syntax import NAME, CallSyntax, ParameterTags, patterns

CALL, END_CALL = "<tool_call>", "</tool_call>"
FUNCTION, END_FUNCTION, PARAMETER, END_PARAMETER = "<function", "</function>", "<parameter", "</parameter>"
# Qwen's models are trained on either JSON or tags inside <tool_call>, and each kind sometimes writes the other. So this
# dialect and `QwenXml` share one syntax.
_SYNTAX = CallSyntax(
    openers=any_of(CALL),
    closers=any_of(END_FUNCTION, END_CALL),
    last_closer=END_CALL,
    heads=patterns(FUNCTION + r"""(?:=| name=) ?["']?(?P<name>[^<>"'\n]{1,256}?)["']?(?: ?/?>|(?=\n))"""),
    parameters=ParameterTags(
        key=regex.compile(PARAMETER + r"""= ?["']?(?P<key>[^<>"'\n]{1,256})["']?>"""),
        end=any_of(END_PARAMETER),
        start=regex.compile(rf"{PARAMETER}[=\s>]"),
        misspelt_keys=patterns(
            rf"""{PARAMETER}(?: name=| )["']?(?P<key>{NAME})["']?>""", rf"{PARAMETER}=(?P<key>{NAME})(?=\n)"
        ),
        pads_values=True,
    ),
)


class QwenJson(Dialect):
    signature, syntax, call_markers = CALL, _SYNTAX, (CALL, END_CALL)

    def calls(self, lark: LarkWriter, tools: Sequence[Tool], many: bool) -> CallsGrammar:
        rest = lark.rule(f'"\\n" {self._body(lark, tools)} "\\n" {lark.marker(END_CALL)}')
        return CallsGrammar(CALL, f'{rest} ("\\n" {lark.marker(CALL)} {rest})*' if many else rest)

    def _body(self, lark: LarkWriter, tools: Sequence[Tool]) -> str:
        return call_object(lark, tools)


def call_object(lark: LarkWriter, tools: Sequence[Tool]) -> str:
    """Writes the grammar for `{"name": F, "arguments": {...}}`, where F is any of these tools."""

    def one(tool: Tool) -> str:
        start = f'{{"name": {literal(tool.name)}, "arguments": '
        return f'{literal(start)} {lark.json({"type": "object"} | tool.parameters)} "}}"'

    return lark.rule(one_of(map(one, tools)))
