"""Qwen3.5 and later: `<tool_call><function=F><parameter=K>V</parameter></function></tool_call>`.

Each tag is on a line of its own. A string is written as raw text and anything else as JSON, so only the tool's schema
tells "1" from 1.
"""

from collections.abc import Sequence

from stoker.chat.conversation import Json, Message, Tool
from stoker.chat.dialects.parameters import all_parameters, any_value
from stoker.chat.dialects.qwen_json import END_FUNCTION, END_PARAMETER, FUNCTION, PARAMETER, QwenJson
from stoker.chat.grammar.lark import LarkWriter, literal, one_of

_END = f"\n{END_PARAMETER}\n"


class QwenXml(QwenJson):
    signature = f"{FUNCTION}="

    def for_template(self, messages: list[Message], tools: Sequence[Tool]) -> tuple[list[Json], list[Json]]:
        if not any(message.role == "user" for message in messages):  # the templates insist on one
            at = int(bool(messages) and messages[0].role == "system")
            messages = [*messages[:at], Message("user"), *messages[at:]]
        return super().for_template(messages, tools)

    def _body(self, lark: LarkWriter, tools: Sequence[Tool]) -> str:
        def one(tool: Tool) -> str:
            def parameter(key: str) -> str:
                return f"{literal(f'{PARAMETER}={key}>' + chr(10))} {any_value(lark, tool, key, _END)}"

            inside = all_parameters(tool, parameter, f'"{PARAMETER}=" /[^>\\n]+/ ">\\n" {lark.through(_END)}')
            return f'{literal(f"{FUNCTION}={tool.name}>")} "\\n" {inside} "{END_FUNCTION}"'

        return one_of(map(one, tools))
