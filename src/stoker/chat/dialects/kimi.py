"""Kimi K2 and K2.5: in a section, `<|tool_call_begin|>functions.F:N<|tool_call_argument_begin|>JSON<|tool_call_end|>`.

`functions.F:N` is the call's id, and the only place for its name. N counts the conversation's calls.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from stoker.chat.conversation import Json, Message, Tool
from stoker.chat.dialects.section import Section
from stoker.chat.grammar.lark import Lark
from stoker.chat.parsing import families

_CALLS, _END_CALLS = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_CALL, _ARGUMENTS, _END_CALL = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"


class Kimi(Section):
    signature, syntax, call_markers, call_end = _CALLS, families.KIMI, (_CALLS,), _END_CALLS
    inner_markers, stop_markers = (_CALL, _ARGUMENTS, _END_CALL), ("<|im_end|>",)
    _tail = _END_CALL

    def for_template(self, messages: list[Message], tools: Sequence[Tool]) -> tuple[list[Json], list[Json]]:
        """The checkpoint's own tokenizer sorts the keys of tools before the template sees them."""
        turns, declared = super().for_template(list(_with_its_ids(messages)), tools)
        return turns, json.loads(json.dumps(declared, sort_keys=True))

    def _head_grammar(self, lark: Lark, name: str) -> str:
        return f"{lark.marker(f'{_CALL}functions.{name}:')} /[0-9]{{1,6}}/ {lark.marker(_ARGUMENTS)}"


def _with_its_ids(messages: list[Message]) -> Iterator[Message]:
    """The model imitates the ids that it is shown, so a client's would make its next call nameless."""
    numbers = count()
    ids: dict[str, str] = {}
    for message in messages:
        calls = [replace(call, id=f"functions.{call.name}:{next(numbers)}") for call in message.calls]
        ids |= {theirs.id: ours.id for theirs, ours in zip(message.calls, calls, strict=True)}
        yield replace(message, calls=calls, call_id=ids.get(message.call_id, ""))
