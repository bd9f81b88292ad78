"""gpt-oss: a run of messages, each a header with a channel and perhaps a recipient, `<|message|>`, and a body.

Channel `analysis` is reasoning. A message to `functions.F` is a call, and ends the answer.
"""

from collections.abc import Sequence
from dataclasses import replace

from stoker.chat.control import as_control_tokens
from stoker.chat.conversation import Json, Message, Tool
from stoker.chat.dialects import harmony_prompt
from stoker.chat.dialects.base import Calls, Dialect, PromptState
from stoker.chat.grammar.lark import ANY_TEXT, Lark, literal, one_of
from stoker.chat.parsing.harmony import CALL, CHANNEL, CONSTRAIN, END, MESSAGE, RETURN, START, HarmonyParser
from stoker.chat.parsing.parser import Expectation, Parser


class Harmony(Dialect):
    signature, has_calls = CHANNEL, True
    stop_markers = CALL, RETURN

    @property
    def markers(self) -> tuple[str, ...]:
        return START, CHANNEL, CONSTRAIN, MESSAGE, END

    def for_template(self, messages: list[Message], tools: Sequence[Tool]) -> tuple[list[Json], list[Json]]:
        declared = list(map(harmony_prompt.declared, tools))
        return super().for_template(list(harmony_prompt.a_call_at_a_time(messages)), declared)

    def mended(self, prompt: str) -> str:
        return harmony_prompt.with_preambles_in_place(prompt)

    def prompt_state(self, template: str, prompt: str) -> PromptState:
        return PromptState(may_reason=True)

    def thought(self, prompt_state: PromptState, reasoning: str) -> tuple[str, PromptState]:
        return as_control_tokens(f"{CHANNEL}analysis{MESSAGE}") + reasoning + as_control_tokens(
            f"{END}{START}assistant"
        ), prompt_state

    def answer_opening(self, prompt_state: PromptState) -> str:
        return as_control_tokens(f"{CHANNEL}final{MESSAGE}")

    def parser(self, expected: Expectation) -> Parser:
        return HarmonyParser(expected)

    def calls(self, lark: Lark, tools: Sequence[Tool], many: bool) -> Calls:
        body = f'{lark.marker(CONSTRAIN)} "json" {lark.marker(MESSAGE)}'

        def one(tool: Tool) -> str:
            header = literal(f"commentary to=functions.{tool.name} ")
            return f"{header} {body} {lark.json({'type': 'object'} | tool.parameters)}"

        return Calls(CHANNEL, one_of(map(one, tools)))

    def grammar(
        self, lark: Lark, prompt_state: PromptState, answer: str | None, calls: Calls | None, may_chat: bool
    ) -> str:
        channel, message = lark.marker(CHANNEL), lark.marker(MESSAGE)
        text = answer or (ANY_TEXT if may_chat else None)
        if prompt_state.is_begun and text:
            return text
        choices = ([f'"final" {message} {text}'] if text else []) + ([calls.rest] if calls else [])
        aside = '("analysis" | "commentary")' if may_chat else '"analysis"'
        earlier = f'{channel} {aside} {message} {lark.through(END)} {lark.marker(START)} "assistant"'
        return f"({earlier})* {channel} {one_of(choices)}"

    def _message(self, message: Message) -> Json:
        fields = super()._message(replace(message, reasoning=""))
        return fields | ({"thinking": message.reasoning} if message.reasoning else {})
