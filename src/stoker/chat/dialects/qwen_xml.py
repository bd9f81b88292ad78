"""Qwen3.5 and later: `<tool_call><function=F><parameter=K>V</parameter></function></tool_call>`, a tag to a line.

A string is written as it is and anything else as JSON, so only the tool's schema tells "1" from 1.
"""

import re
from collections.abc import Mapping, Sequence

from stoker.chat.conversation import Call, Json, Message, Tool
from stoker.chat.dialects.base import matches
from stoker.chat.dialects.parameters import any_value, in_order, typed, types
from stoker.chat.dialects.qwen_json import QwenJson
from stoker.chat.lark import Lark, literal, one_of

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL)
_END = "\n</parameter>\n"


class QwenXml(QwenJson):
    signature, body_start = "<function=", "<function="

    def for_template(self, messages: list[Message], tools: Sequence[Tool]) -> tuple[list[Json], list[Json]]:
        if not any(message.role == "user" for message in messages):  # which its templates insist on
            at = int(bool(messages) and messages[0].role == "system")
            messages = [*messages[:at], Message("user"), *messages[at:]]
        return super().for_template(messages, tools)

    def parse_calls(self, body: str, tools: Mapping[str, Tool]) -> list[Call]:
        if not (function := _FUNCTION.fullmatch(body)):
            raise ValueError("not a function")
        name = function[1].strip()
        texts = {parameter[1].strip(): parameter[2] for parameter in matches(_PARAMETER, function[2])}
        return [Call.of(name, {key: typed(text, types(tools.get(name), key)) for key, text in texts.items()})]

    def _body(self, lark: Lark, tools: Sequence[Tool]) -> str:
        def one(tool: Tool) -> str:
            def parameter(key: str) -> str:
                return f"{literal(f'<parameter={key}>' + chr(10))} {any_value(lark, tool, key, _END)}"

            inside = in_order(tool, parameter, f'"<parameter=" /[^>\\n]+/ ">\\n" {lark.through(_END)}')
            return f'{literal(f"<function={tool.name}>")} "\\n" {inside} "</function>"'

        return one_of(map(one, tools))
