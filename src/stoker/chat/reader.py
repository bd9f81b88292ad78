"""Reads an answer that arrives in pieces. However it is cut, the events add up to the same.

A dialect is a generator over a `Reader`, written as if it had all the text. It is suspended where it needs more.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TypeVar

from stoker.chat.conversation import Call
from stoker.chat.text_stream import partial_match


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


Event = Text | Reasoning | Call  # a call comes whole, since until its end it may turn out to be text
T = TypeVar("T")
Reading = Generator[None, None, T]


class Reader:
    def __init__(self, read: Callable[["Reader"], Reading[None]]) -> None:
        self.gap = ""  # the white space that `pass_on` dropped before its marker
        self._unread = ""
        self._has_ended = False
        self._events: list[Event] = []
        self._reading = read(self)

    def feed(self, text: str, *, is_last: bool = False) -> list[Event]:
        self._unread += text
        self._has_ended = is_last
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def emit(self, event: Event) -> None:
        if isinstance(event, Call) or event.text:
            self._events.append(event)

    def sees(self, marker: str) -> Reading[bool]:
        """Whether it comes next, after any white space."""
        at = yield from self._past(None)
        while len(ahead := self._unread[at:]) < len(marker) and marker.startswith(ahead) and not self._has_ended:
            yield
        return ahead.startswith(marker)

    def sees_word(self) -> Reading[bool]:
        """Whether one comes next, after any newlines."""
        at = yield from self._past("\n")
        return (first := self._unread[at : at + 1]).isalnum() or first == "_"

    def collect(self, *markers: str) -> Reading[tuple[str, str]]:
        """The text up to the first of them, and which that was. At the answer's end it is ""."""
        parts = []
        while True:
            text, found = self._take(markers)
            parts.append(text)
            if found is not None:
                return "".join(parts), found
            yield

    def pass_on(self, kind: type[Text | Reasoning], *markers: str, trim: bool = False) -> Reading[str]:
        """Emits that text as it comes, less the white space before a marker and, with `trim`, at its start."""
        self.gap = ""
        while True:
            text, found = self._take(markers)
            text = text.lstrip() if trim else text
            if not markers or found == "":
                certain, self.gap = self.gap + text, ""
            elif certain := text.rstrip():
                certain, self.gap = self.gap + certain, text[len(certain) :]
            else:
                self.gap += text
            trim = trim and not certain
            self.emit(kind(certain))
            if found is not None:
                return found
            yield

    def _past(self, blanks: str | None) -> Reading[int]:
        """Where the first other character is. However long their run, each of them is looked at once."""
        at = 0
        while not (ahead := self._unread[at:].lstrip(blanks)) and not self._has_ended:
            at = len(self._unread)
            yield
        return len(self._unread) - len(ahead)

    def _take(self, markers: tuple[str, ...]) -> tuple[str, str | None]:
        """All that cannot be part of a marker, and the marker after it. That is None if more may come."""
        text = self._unread
        if places := [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]:
            at, marker = min(places)
            self._unread = text[at + len(marker) :]
            return text[:at], marker
        at = min((partial_match(text, marker) for marker in markers if not self._has_ended), default=len(text))
        self._unread = text[at:]
        return text[:at], "" if self._has_ended else None
