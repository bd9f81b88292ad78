"""gpt-oss: a run of messages, each a header with a channel and perhaps a recipient, `<|message|>`, and a body.

Channel `analysis` is reasoning. A message to `functions.F` is a call, and ends the answer.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from stoker.chat.control import as_control_tokens
from stoker.chat.conversation import Json, Message, Tool
from stoker.chat.dialects import harmony_prompt
from stoker.chat.dialects.base import CallsGrammar, Dialect, PromptState
from stoker.chat.grammar.lark import ANY_TEXT, LarkWriter, literal, one_of
from stoker.chat.parsing.harmony import CALL, CHANNEL, CONSTRAIN, END, MESSAGE, RETURN, START, SYNTAX, HarmonyParser
from stoker.chat.parsing.parser import Parser, ParserConfig


class Harmony(Dialect):
    signature, syntax = CHANNEL, SYNTAX
    stop_markers = CALL, RETURN

    @property
    def markers(self) -> tuple[str, ...]:
        return START, CHANNEL, CONSTRAIN, MESSAGE, END

    def for_template(self, messages: list[Message], tools: Sequence[Tool]) -> tuple[list[Json], list[Json]]:
        declared = list(map(harmony_prompt.for_template, tools))
        return super().for_template(list(harmony_prompt.one_call_per_message(messages)), declared)

    def repair_prompt(self, prompt: str) -> str:
        return harmony_prompt.with_preambles_in_place(prompt)

    def prompt_state(self, template: str, prompt: str) -> PromptState:
        return PromptState(may_reason=True)

    def thought(self, prompt_state: PromptState, reasoning: str) -> tuple[str, PromptState]:
        return as_control_tokens(f"{CHANNEL}analysis{MESSAGE}") + reasoning + as_control_tokens(
            f"{END}{START}assistant"
        ), prompt_state

    def answer_opening(self, prompt_state: PromptState) -> str:
        return as_control_tokens(f"{CHANNEL}final{MESSAGE}")

    @property
    def thought_opener(self) -> str:
        return rf"(?:\A|{re.escape(START)}assistant){re.escape(f'{CHANNEL}analysis{MESSAGE}')}"

    @property
    def thought_closers(self) -> tuple[str, ...]:
        return (END,)

    def forced_closing(self, may_call: bool) -> tuple[str, tuple[str, ...]]:
        """The next channel is forced too, or the model would start another message of analysis."""
        header = as_control_tokens(f"{END}{START}assistant{CHANNEL}")
        return (header, ("final", "commentary")) if may_call else (header + as_control_tokens(f"final{MESSAGE}"), ())

    def parser(self, config: ParserConfig) -> Parser:
        return HarmonyParser(config)

    def calls(self, lark: LarkWriter, tools: Sequence[Tool], many: bool) -> CallsGrammar:
        body = f'{lark.marker(CONSTRAIN)} "json" {lark.marker(MESSAGE)}'

        def one(tool: Tool) -> str:
            header = literal(f"commentary to=functions.{tool.name} ")
            return f"{header} {body} {lark.json({'type': 'object'} | tool.parameters)}"

        return CallsGrammar(CHANNEL, one_of(map(one, tools)))

    def grammar(
        self,
        lark: LarkWriter,
        prompt_state: PromptState,
        answer: str | None,
        calls: CallsGrammar | None,
        may_chat: bool,
    ) -> str:
        channel, message = lark.marker(CHANNEL), lark.marker(MESSAGE)
        text = answer or (ANY_TEXT if may_chat else None)
        if prompt_state.is_continued and text:
            return text
        choices = ([f'"final" {message} {text}'] if text else []) + ([calls.rest] if calls else [])
        aside = '("analysis" | "commentary")' if may_chat else '"analysis"'
        earlier = f'{channel} {aside} {message} {lark.through(END)} {lark.marker(START)} "assistant"'
        return f"({earlier})* {channel} {one_of(choices)}"

    def _message(self, message: Message) -> Json:
        fields = super()._message(replace(message, reasoning=""))
        return fields | ({"thinking": message.reasoning} if message.reasoning else {})
