"""Collects an answer's events, and knows where in its prose the parser is."""

from dataclasses import dataclass, field

from stoker.chat.parsing.events import ArgumentsDelta, Event, Reasoning, Text
from stoker.chat.parsing.writer import CallWriter

Prose = type[Text | Reasoning]

_MAX_GAP = 8  # characters of white space that wait to see if a marker follows. A stop string may be in a longer run
FENCE_LENGTH = 3


@dataclass
class _Held:
    """Calls that may be quotations. They are made if the answer ends before any more prose."""

    kind: Prose
    markup: str
    calls: list[CallWriter] = field(default_factory=list)


class Output:
    def __init__(self, kind: Prose, trims: bool) -> None:
        self.kind = kind  # of the prose that is being written
        self.has_text = False
        self.has_line = False  # the current line has more than white space since its start or the last marker
        self._trims = trims  # white space is dropped until the next prose
        self._gaps: dict[Prose, str] = {Text: "", Reasoning: ""}  # white space that is sent only if prose follows
        self._fence = self._span = ""  # the marks that opened the Markdown code block, or the inline code
        self._held: _Held | None = None
        self._events: list[Event] = []

    @property
    def is_in_code(self) -> bool:
        return bool(self._fence or self._span)

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def emit(self, event: Event) -> None:
        last = self._events[-1] if self._events else None
        if isinstance(event, Text | Reasoning | ArgumentsDelta) and isinstance(last, type(event)):
            self._events[-1] = type(event)(last.text + event.text)
        else:
            self._events.append(event)

    def write(self, prose: str) -> None:
        prose = prose.lstrip() if self._trims else prose
        if words := prose.rstrip():
            self._quote_held()
            self.has_line, self._trims = True, False
            self.has_text |= self.kind is Text
        waiting = self._gaps[self.kind] + prose
        kept = min(len(prose) - len(words) if words else len(waiting), _MAX_GAP)
        if certain := waiting[: len(waiting) - kept]:
            self.emit(self.kind(certain))
        self._gaps[self.kind] = waiting[len(certain) :]
        if "\n" in prose[len(words) :]:
            self.has_line, self._span = False, ""

    def write_code_marks(self, marks: str, rest: str | None) -> None:
        """A whole run of backticks or tildes. `rest` is what follows it on its line, if that could be a language."""
        opens_block = rest is not None and not (self.has_line and " " in rest.rstrip())
        if self._fence:
            self._fence = "" if marks.startswith(self._fence) and rest is not None and not rest.strip() else self._fence
        elif self._span:
            self._span = "" if marks == self._span else self._span
        elif len(marks) >= FENCE_LENGTH and opens_block:
            self._fence = marks
        elif marks.startswith("`"):
            self._span = marks
        self.write(marks)

    def switch(self, kind: Prose, *, trims: bool = True) -> None:
        """At a marker. White space after it is dropped, unless it is all that separates two parts of the text."""
        self.kind, self.has_line, self._fence, self._span = kind, False, "", ""
        self._gaps[Reasoning] = ""
        self._trims = trims and (kind is Reasoning or bool(self._gaps[Text]) or not self.has_text)

    def hold(self, call: CallWriter, markup: str) -> None:
        if self._held and (self._held.kind is not self.kind or self._held.calls[-1].is_enclosed != call.is_enclosed):
            self._quote_held()
        if not self._held:
            self._held = _Held(self.kind, self._gaps[self.kind])
            self._gaps[self.kind] = ""
        self._held.markup += markup
        self._held.calls.append(call)
        self.has_line = False

    def settle(self) -> None:
        """Before a call that is certain. It shows that those held in the same prose were calls too."""
        if self._held and self._held.calls[-1].is_enclosed:
            self._quote_held()
        self._make_held()

    def make(self, call: CallWriter) -> None:
        self.settle()
        call.deliver()
        self._after_call()

    def finish(self, is_cut: bool) -> None:
        if is_cut:
            self._quote_held()
        self._make_held()
        if self._gaps[self.kind] and not self._trims:
            self.emit(self.kind(self._gaps[self.kind]))

    def _after_call(self) -> None:
        self._gaps[Text] = "\n" if self.has_text else ""
        self.switch(Text)

    def _make_held(self) -> None:
        held, self._held = self._held, None
        for call in held.calls if held else ():
            call.deliver()
            self._after_call()

    def _quote_held(self) -> None:
        held, self._held = self._held, None
        if held:
            self.emit(held.kind(held.markup if held.kind is self.kind else held.markup.rstrip()))
            self.has_text |= held.kind is Text
