"""Qwen3.5 and later: `<tool_call><function=F><parameter=K>V</parameter></function></tool_call>`, a tag to a line.

A string is written as it is and anything else as JSON, so only the tool's schema tells "1" from 1.
"""

from collections.abc import Sequence

from stoker.chat.conversation import Json, Message, Tool
from stoker.chat.dialects.parameters import any_value, in_order
from stoker.chat.dialects.qwen_json import QwenJson
from stoker.chat.grammar.lark import Lark, literal, one_of

_END = "\n</parameter>\n"


class QwenXml(QwenJson):
    signature = "<function="

    def for_template(self, messages: list[Message], tools: Sequence[Tool]) -> tuple[list[Json], list[Json]]:
        if not any(message.role == "user" for message in messages):  # which its templates insist on
            at = int(bool(messages) and messages[0].role == "system")
            messages = [*messages[:at], Message("user"), *messages[at:]]
        return super().for_template(messages, tools)

    def _body(self, lark: Lark, tools: Sequence[Tool]) -> str:
        def one(tool: Tool) -> str:
            def parameter(key: str) -> str:
                return f"{literal(f'<parameter={key}>' + chr(10))} {any_value(lark, tool, key, _END)}"

            inside = in_order(tool, parameter, f'"<parameter=" /[^>\\n]+/ ">\\n" {lark.through(_END)}')
            return f'{literal(f"<function={tool.name}>")} "\\n" {inside} "</function>"'

        return one_of(map(one, tools))
