"""Kimi K2 and K2.5: in a section, `<|tool_call_begin|>functions.F:N<|tool_call_argument_begin|>JSON<|tool_call_end|>`.

`functions.F:N` is the call's id, and the only part of a call that names the tool. N counts the conversation's calls.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

import regex

from stoker.chat.conversation import Json, Message, Tool
from stoker.chat.dialects.section import SectionDialect
from stoker.chat.grammar.lark import LarkWriter
from stoker.chat.parsing.cursor import any_of
from stoker.chat.parsing.syntax import ASCII_NAME, BLANKS, CallSyntax, patterns

_CALLS, _END_CALLS = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_CALL, _ARGUMENTS, _END_CALL = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
_SYNTAX = CallSyntax(  # the models also write the section's markers with "call" for "calls"
    openers=any_of(_CALLS, "<|tool_call_section_begin|>", _CALL),
    closers=any_of(_END_CALL, _END_CALLS, "<|tool_call_section_end|>"),
    last_closer=_END_CALLS,
    heads=patterns(rf"(?:functions\.)?(?P<name>{ASCII_NAME}):\d{{1,9}}(?={BLANKS}{regex.escape(_ARGUMENTS)})"),
    separator=any_of(_ARGUMENTS),
)


class Kimi(SectionDialect):
    signature, syntax, stop_markers = _CALLS, _SYNTAX, ("<|im_end|>",)
    call_markers = _CALLS, _CALL, _ARGUMENTS, _END_CALL, _END_CALLS
    _tail = _END_CALL

    def for_template(self, messages: list[Message], tools: Sequence[Tool]) -> tuple[list[Json], list[Json]]:
        """The checkpoint's own tokenizer sorts the keys of tools before the template sees them."""
        turns, declared = super().for_template(list(_with_kimi_ids(messages)), tools)
        return turns, json.loads(json.dumps(declared, sort_keys=True))

    def _head_grammar(self, lark: LarkWriter, name: str) -> str:
        return f"{lark.marker(f'{_CALL}functions.{name}:')} /[0-9]{{1,6}}/ {lark.marker(_ARGUMENTS)}"


def _with_kimi_ids(messages: list[Message]) -> Iterator[Message]:
    """Replaces the client's call ids. The model imitates the ids that it sees, and with others would name no tool."""
    numbers = count()
    ids: dict[str, str] = {}
    for message in messages:
        calls = [replace(call, id=f"functions.{call.name}:{next(numbers)}") for call in message.calls]
        ids |= {theirs.id: ours.id for theirs, ours in zip(message.calls, calls, strict=True)}
        yield replace(message, calls=calls, call_id=ids.get(message.call_id, ""))
