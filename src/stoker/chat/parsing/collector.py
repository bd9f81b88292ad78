"""Collects an answer's events, and tracks the state of its prose: reasoning or text, and inside code or not."""

from dataclasses import dataclass, field

from stoker.chat.parsing.events import ArgumentsDelta, Event, Reasoning, Text
from stoker.chat.parsing.writer import CallWriter

Prose = type[Text | Reasoning]

# Trailing white space is held back, since it is dropped if a marker follows. A longer run may hold a stop string.
_MAX_PENDING_SPACE = 8
FENCE_LENGTH = 3  # the fewest backticks or tildes that open a Markdown code block


@dataclass
class _HeldCalls:
    """Calls that may be quotations. They count as real calls if the answer ends before any more prose."""

    kind: Prose  # of the prose in which they stand
    markup: str  # their text, which is sent as that prose if they turn out to be quotations
    calls: list[CallWriter] = field(default_factory=list)


class EventCollector:
    def __init__(self, kind: Prose, trims: bool) -> None:
        self.kind = kind  # of the prose that is being written
        self.has_text = False
        self.line_has_text = False  # more than white space has come since the line's start or the last marker
        self._trims = trims  # white space is dropped until the next prose
        self._pending_space: dict[Prose, str] = {Text: "", Reasoning: ""}  # sent only if more prose follows
        self._fence = self._span = ""  # the marks that opened the Markdown code block, or the inline code
        self._held: _HeldCalls | None = None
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
        """Adds prose of the current kind. Any calls that were held then turn out to be quotations."""
        prose = prose.lstrip() if self._trims else prose
        if words := prose.rstrip():
            self._quote_held()
            self.line_has_text, self._trims = True, False
            self.has_text |= self.kind is Text
        waiting = self._pending_space[self.kind] + prose
        kept = min(len(prose) - len(words) if words else len(waiting), _MAX_PENDING_SPACE)
        if certain := waiting[: len(waiting) - kept]:
            self.emit(self.kind(certain))
        self._pending_space[self.kind] = waiting[len(certain) :]
        if "\n" in prose[len(words) :]:
            self.line_has_text, self._span = False, ""

    def write_code_marks(self, marks: str, rest: str | None) -> None:
        """Writes a whole run of backticks or tildes. `rest` is the rest of its line, if that could name a language."""
        opens_block = rest is not None and not (self.line_has_text and " " in rest.rstrip())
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
        """Starts prose of this kind after a marker. Its first white space is dropped, unless that would join texts."""
        self.kind, self.line_has_text, self._fence, self._span = kind, False, "", ""
        self._pending_space[Reasoning] = ""
        self._trims = trims and (kind is Reasoning or bool(self._pending_space[Text]) or not self.has_text)

    def hold(self, call: CallWriter, markup: str) -> None:
        """Keeps a call back until it is known whether the model meant it or only quoted it."""
        if self._held and (self._held.kind is not self.kind or self._held.calls[-1].is_enclosed != call.is_enclosed):
            self._quote_held()
        if not self._held:
            self._held = _HeldCalls(self.kind, self._pending_space[self.kind])
            self._pending_space[self.kind] = ""
        self._held.markup += markup
        self._held.calls.append(call)
        self.line_has_text = False

    def resolve_held(self) -> None:
        """Runs before a real call. The held calls were then real too, unless they stood in reasoning or code."""
        if self._held and self._held.calls[-1].is_enclosed:
            self._quote_held()
        self._deliver_held()

    def deliver(self, call: CallWriter) -> None:
        self.resolve_held()
        call.deliver()
        self._after_call()

    def finish(self, is_cut: bool) -> None:
        if is_cut:
            self._quote_held()
        self._deliver_held()
        if self._pending_space[self.kind] and not self._trims:
            self.emit(self.kind(self._pending_space[self.kind]))

    def _after_call(self) -> None:
        self._pending_space[Text] = "\n" if self.has_text else ""
        self.switch(Text)

    def _deliver_held(self) -> None:
        held, self._held = self._held, None
        for call in held.calls if held else ():
            call.deliver()
            self._after_call()

    def _quote_held(self) -> None:
        held, self._held = self._held, None
        if held:
            self.emit(held.kind(held.markup if held.kind is self.kind else held.markup.rstrip()))
            self.has_text |= held.kind is Text
