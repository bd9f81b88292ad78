"""The events that a parser reports about an answer.

A call is reported as `CallStart`, some `ArgumentsDelta`s, and then one of `Call`, `CallCut` and `CallBroken`. No text
or reasoning comes between them. The deltas of a call that does not end in `Call` never add up to valid JSON.
"""

from dataclasses import dataclass

from stoker.chat.conversation import Call


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class CallStart:
    name: str
    id: str


@dataclass(frozen=True)
class ArgumentsDelta:
    """The next part of the JSON of the call's arguments. It never ends inside an escape sequence."""

    text: str


@dataclass(frozen=True)
class CallCut:
    """The answer reached its token limit inside the call."""


@dataclass(frozen=True)
class CallBroken:
    """The call turned out to be malformed or ambiguous after a part of it was reported. No event follows."""

    name: str


Event = Text | Reasoning | CallStart | ArgumentsDelta | Call | CallCut | CallBroken
