"""gpt-oss: a run of messages, each a header with a channel and perhaps a recipient, `<|message|>`, and a body.

Channel `analysis` is reasoning. A message to `functions.F` is a call, and ends the answer.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pydantic_core import from_json

from stoker.chat.conversation import Call, Json, Message, Tool
from stoker.chat.dialects.base import Calls, Dialect, Setting
from stoker.chat.lark import ANY_TEXT, Lark, literal, one_of
from stoker.chat.reader import Reader, Reading, Reasoning, Text

_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")
_HEADER = re.compile(r"\s*(<\||to=|\Z)")


class Harmony(Dialect):
    signature, has_calls = _CHANNEL, True
    stop_markers = "<|call|>", "<|return|>"

    def markers(self, setting: Setting) -> tuple[str, ...]:
        return _START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END

    def for_template(self, messages: list[Message], tools: Sequence[Tool]) -> tuple[list[Json], list[Json]]:
        return super().for_template(list(_a_call_at_a_time(messages)), list(map(_with_defaults_as_text, tools)))

    def setting(self, template: str, prompt: str) -> Setting:
        return Setting(may_reason=True)

    def answer_opening(self, setting: Setting) -> str:
        return f"{_CHANNEL}final{_MESSAGE}"

    def read(self, setting: Setting, reader: Reader) -> Reading[None]:
        if setting.is_begun:
            yield from reader.pass_on(Text, _END)
        while True:
            header, found = yield from reader.collect(_MESSAGE)
            if not found:
                return reader.emit(Text("" if _HEADER.match(header) else header))
            if recipient := _RECIPIENT.search(header):
                body, _ = yield from reader.collect(_END, *self.stop_markers)
                reader.emit(_call(recipient[1], body) if setting.tools else Text(body))
            else:
                kind = Reasoning if f"{_CHANNEL}analysis" in header else Text
                yield from reader.pass_on(kind, _END, *self.stop_markers)

    def calls(self, lark: Lark, tools: Sequence[Tool], many: bool) -> Calls:
        body = f'{lark.marker(_CONSTRAIN)} "json" {lark.marker(_MESSAGE)}'

        def one(tool: Tool) -> str:
            header = literal(f"commentary to=functions.{tool.name} ")
            return f"{header} {body} {lark.json({'type': 'object'} | tool.parameters)}"

        return Calls(_CHANNEL, one_of(map(one, tools)))

    def grammar(self, lark: Lark, setting: Setting, answer: str | None, calls: Calls | None, may_chat: bool) -> str:
        channel, message = lark.marker(_CHANNEL), lark.marker(_MESSAGE)
        text = answer or (ANY_TEXT if may_chat else None)
        if setting.is_begun and text:
            return text
        choices = ([f'"final" {message} {text}'] if text else []) + ([calls.rest] if calls else [])
        aside = '("analysis" | "commentary")' if may_chat else '"analysis"'
        earlier = f'{channel} {aside} {message} {lark.through(_END)} {lark.marker(_START)} "assistant"'
        return f"({earlier})* {channel} {one_of(choices)}"

    def _message(self, message: Message) -> Json:
        """Its template refuses channel markers in a message, and a call that has both text and reasoning."""
        text, reasoning = (each.replace(_CHANNEL, "<channel>") for each in (message.text, message.reasoning))
        if message.calls:
            text, reasoning = "", "\n\n".join(filter(None, (reasoning, text)))
        fields = super()._message(replace(message, text=text, reasoning=""))
        return fields | ({"thinking": reasoning} if reasoning else {})


def _call(name: str, body: str) -> Call | Text:
    try:
        return Call.of(name, from_json(body))
    except ValueError:
        return Text(body)


def _a_call_at_a_time(messages: list[Message]) -> Iterator[Message]:
    """Its template shows a message's first call only, and takes each result for the latest call's."""
    shown: set[int] = set()
    for index, message in enumerate(messages):
        if not message.calls and index not in shown:
            yield message
        end = next((at for at in range(index + 1, len(messages)) if messages[at].role == "assistant"), len(messages))
        for number, call in enumerate(message.calls):
            yield replace(Message("assistant") if number else message, calls=[call])
            results = [at for at in range(index + 1, end) if messages[at].call_id == call.id and at not in shown]
            results = [at for at in results if messages[at].role == "tool"]
            shown.update(results)
            yield from (messages[at] for at in results)


def _with_defaults_as_text(tool: Tool) -> Tool:
    """Its template adds the default of an enum or a union to a string."""

    def mended(schema: object) -> object:
        if isinstance(schema, dict) and ("enum" in schema or "oneOf" in schema):
            default = schema.get("default", "")
            return schema if isinstance(default, str) else schema | {"default": json.dumps(default)}
        return schema

    if not isinstance(properties := tool.parameters.get("properties"), dict):
        return tool
    return replace(tool, parameters=tool.parameters | {"properties": {k: mended(v) for k, v in properties.items()}})
