"""The main loop of parsing. It passes prose on, and decides whether each call that it meets is real or quoted."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Any

import regex

from stoker.chat.conversation import Call, Json, Tool
from stoker.chat.parsing.calls import CallReader, FinishedCall
from stoker.chat.parsing.collector import FENCE_LENGTH, EventCollector
from stoker.chat.parsing.cursor import Cursor, CutShortError, MalformedError, Parsing
from stoker.chat.parsing.events import CallBroken, CallStart, Event, Reasoning, Text
from stoker.chat.parsing.syntax import SENTENCE_MARKS, CallSyntax
from stoker.chat.parsing.thoughts import ThoughtReader, ThoughtSyntax
from stoker.chat.parsing.writer import CallWriter
from stoker.chat.tool_schema import is_valid

# A call in the middle of a sentence, or with no opening tag, may be an example, unless its arguments are longer.
_EXAMPLE_CHARACTERS = 256
# Text that fails as a call is read again as prose. A model stuck in a loop could make that take quadratic time, so
# after this many rereads of this many characters, the parser looks for no more calls.
_LONG_REREAD, _MAX_LONG_REREADS = 1024, 8
_PROSE = regex.compile(r"[^<`~\n]*")
_CODE_MARKS = {mark: regex.compile(f"{mark}*") for mark in "`~"}
_REST = regex.compile(r"(?s).*")
_REST_OF_FENCE = regex.compile(r"[^`<\n]{0,40}(?=[<\n])")
_SENTENCE_END = regex.compile(r"(?<=(?<!\b\w\.\w)[.!?] )")  # but not "e.g. "


@dataclass(frozen=True)
class ParserConfig:
    """What the prompt and the request tell the parser about the answer."""

    tools: Mapping[str, Tool] = field(default_factory=dict)  # the declared tools. With none, a call is read as text
    allows: Callable[[str], bool] = lambda name: True  # a call of a tool that it rejects is left out of the answer
    parallel_calls: bool = True  # if false, every call but the first is left out
    has_thoughts: bool = False  # the model's template has thought markers. If not, such markers are read as text
    may_reason: bool = True  # the prompt has not turned thinking off
    is_reasoning: bool = False  # the prompt has opened a thought
    is_continued: bool = False  # the prompt ends with the first words of that thought, or else of the answer's text
    is_padded: bool = False  # the answer may start with white space, which is dropped
    has_format: bool = False  # a grammar constrains the text, so nothing in the text is markup
    streams: bool = True  # calls are reported before they end. If not, an ambiguous call can still become text
    is_valid: Callable[[Any, Json], bool] = is_valid  # says whether a call's arguments fit a schema


class Parser:
    """Parses one answer. However its text is split between calls of `feed`, the events add up to the same."""

    def __init__(self, config: ParserConfig, thoughts: ThoughtSyntax | None, syntax: CallSyntax | None) -> None:
        self._config = config
        self._cursor = Cursor()
        trims = (config.is_reasoning or config.is_padded) and not config.is_continued
        self._collector = EventCollector(Reasoning if config.is_reasoning else Text, trims)
        self._thoughts = thoughts and ThoughtReader(self._cursor, self._collector, thoughts, config.has_format)
        self._syntax = syntax if config.tools else None
        self._calls = self._syntax and CallReader(self._cursor, self._syntax, config.tools, self._begin)
        self._has_raw_values = bool(syntax and syntax.parameters)
        self._call: CallWriter | None = None  # the call that is being read
        self._certain_after: float = 0  # the length of arguments beyond which that call cannot be a quotation
        self._is_untagged = False  # that call starts with no tag at all
        self._is_allowed = False  # the request allows that call, so its events are reported
        self._end_of_call = -1  # where the last call with an opening tag ended, with the white space after it
        self._long_rereads = 0
        self._has_lost_call = False  # a call could not be read, so any later call may be inside one of its values
        self._has_made_call = False
        self._parsing = self._parse()

    @property
    def may_check_schema(self) -> bool:
        """Whether the call that is being read will be checked against its tool's schema when it ends."""
        return bool(self._call and self._call.needs_schema_check)

    def expect_closer(self) -> None:
        """Says that the reasoning is being cut short, so its next closer is real even inside a block of code."""
        if self._thoughts:
            self._thoughts.trusts_closer = True

    def feed(self, text: str) -> list[Event]:
        self._cursor.text += text
        next(self._parsing, None)
        return self._collector.take_events()

    def finish(self, is_cut: bool = False) -> list[Event]:
        """Returns the last events. `is_cut` says that the answer ended before the model had finished."""
        self._cursor.has_ended, self._cursor.is_cut = True, is_cut
        return self.feed("")

    def _parse(self) -> Parsing[None]:
        cursor, collector = self._cursor, self._collector
        start = 0
        try:
            while character := (yield from cursor.peek()):
                may_be_markup = character == "<" or not (collector.line_has_text or character.isspace())
                if self._config.has_format and collector.has_text and collector.kind is Text:
                    yield from self._pass_rest()
                elif not (may_be_markup and (yield from self._read_markup())):
                    yield from self._read_prose(character)
                start = cursor.at
        except CutShortError:  # perhaps in the middle of a marker
            collector.write(cursor.text[start:] if start != self._end_of_call else "")
        except _BrokenError:
            return
        collector.finish(cursor.is_cut)

    def _read_prose(self, character: str) -> Parsing[None]:
        cursor, collector = self._cursor, self._collector
        if character in _CODE_MARKS:
            marks = yield from cursor.take_run(_CODE_MARKS[character])
            rest = (yield from cursor.sees(_REST_OF_FENCE)) if len(marks) >= FENCE_LENGTH else None
            return collector.write_code_marks(marks, rest[0] if rest else None)
        cursor.at += 1
        collector.write(character)
        if collector.line_has_text:
            yield from cursor.take_run(_PROSE, collector.write)

    def _pass_rest(self) -> Parsing[None]:
        yield from self._cursor.take_run(_REST, self._collector.write)

    def _read_markup(self) -> Parsing[bool]:
        """Reads a thought marker or calls, and returns whether it found any. If not, the cursor has not moved."""
        has_markers = self._collector.kind is Reasoning or not self._config.has_format or self._config.may_reason
        if self._thoughts and has_markers and (yield from self._read_thought_marker(self._thoughts)):
            return True
        cursor, collector = self._cursor, self._collector
        if not (self._calls and self._syntax) or self._long_rereads > _MAX_LONG_REREADS:
            return False
        is_enclosed = collector.kind is Reasoning or self._is_in_code()
        if (tags := self._syntax.parameters) and not is_enclosed and not self._is_in_sentence():
            self._has_lost_call |= bool((yield from cursor.sees(tags.key)))
        if self._config.has_format and (yield from cursor.peek()) != "<":
            return False
        return (yield from self._read_calls(self._calls, is_enclosed or self._has_lost_call))

    def _read_thought_marker(self, thoughts: ThoughtReader) -> Parsing[bool]:
        cursor, start = self._cursor, self._cursor.at
        if not (marker := (yield from thoughts.take_marker(self._is_in_code()))):
            return False
        if marker.is_quoted:
            self._collector.write(cursor.text[start : cursor.at])
        elif marker.starts:
            self._collector.switch(marker.starts)
            self._long_rereads = 0
        return True

    def _read_calls(self, calls: CallReader, is_enclosed: bool) -> Parsing[bool]:
        """Reads one call or a JSON list of calls. `is_enclosed` says that they may be quoted whatever their length."""
        is_opened, is_in_list = self._cursor.at == self._end_of_call, False
        is_in_sentence = self._is_in_sentence() and not _SENTENCE_END.match(self._cursor.text, self._cursor.at)
        self._certain_after = inf if is_enclosed else _EXAMPLE_CHARACTERS if is_in_sentence and not is_opened else 0
        self._is_untagged = not is_opened and (yield from self._cursor.peek()) != "<"
        while isinstance(read := (yield from self._attempt_call(calls.read(is_opened, is_in_list))), FinishedCall):
            if not read.continues_list:
                return True
            is_opened, is_in_list = read.call.is_opened, True
        return read or is_in_list

    def _attempt_call(self, reading: Parsing[FinishedCall], header: str = "") -> Parsing[FinishedCall | bool]:
        """Delivers or holds the call that `reading` reads. If that fails, returns whether its text was consumed."""
        cursor, collector, start = self._cursor, self._collector, self._cursor.at
        try:
            read = yield from reading
        except (MalformedError, CutShortError) as error:
            return (yield from self._give_up(start, is_cut=isinstance(error, CutShortError)))
        self._call = None
        call, blanks = read.call, (yield from cursor.take_blanks())
        is_marked = call.is_opened or read.is_closed
        if self._is_untagged and collector.has_text and not read.is_closed:
            collector.write(cursor.text[start : cursor.at])  # with no tag at all, only a whole answer is a call
        elif call.is_certain or (not call.is_enclosed and is_marked and (not self._certain_after or "\n" in blanks)):
            collector.deliver(call)
        else:
            collector.hold(call, header + cursor.text[start : cursor.at])
        self._end_of_call = cursor.at if call.is_opened else -1
        return read

    def _give_up(self, start: int, is_cut: bool) -> Parsing[bool]:
        """Deals with a call that is malformed or cut short. Returns False if its text is to be read again as prose."""
        cursor, call, self._call = self._cursor, self._call, None
        may_be_cut_call = is_cut and self._certain_after < inf
        if may_be_cut_call and (call or (not self._certain_after and (yield from self._is_opener_at(start)))):
            if call and (call.is_opened or call.keys):
                self._collector.resolve_held()
                call.deliver_cut()
            elif call:
                self._collector.write(cursor.text[start:])
            self._collector.switch(Text)
            cursor.at = len(cursor.text)
            return True
        if call and call.has_begun and self._is_allowed:
            self._collector.emit(CallBroken(call.name))
            raise _BrokenError
        self._long_rereads += cursor.at - start > _LONG_REREAD
        cursor.at = start
        self._has_lost_call |= bool(call and call.is_opened and not self._certain_after and self._has_raw_values)
        if call and call.is_certain:
            # Where this call ends is unknown, so any call that follows may be a part of one of its values.
            yield from self._pass_rest()
            return True
        return False

    def _begin(self, name: str, is_opened: bool) -> CallWriter:
        """Makes the writer for a call whose name has been read."""
        example_length = 0 if is_opened else sys.maxsize if self._is_untagged else _EXAMPLE_CHARACTERS
        self._call = CallWriter(
            name,
            self._config.tools.get(name),
            self._emit_for_call,
            self._config.is_valid,
            streams=self._config.streams,
            certain_after=max(self._certain_after, example_length),
            is_opened=is_opened,
        )
        return self._call

    def _emit_for_call(self, event: Event) -> None:
        if isinstance(event, CallStart):
            self._collector.resolve_held()
            may_follow = self._config.parallel_calls or not self._has_made_call
            self._is_allowed = may_follow and self._config.allows(event.name)
        if self._is_allowed:
            self._has_made_call |= isinstance(event, Call)
            self._collector.emit(event)

    def _is_opener_at(self, start: int) -> Parsing[bool]:
        self._cursor.at = start
        return bool(self._syntax and (yield from self._cursor.sees(self._syntax.openers)))

    def _is_in_sentence(self) -> bool:
        return self._collector.line_has_text and self._cursor.previous in SENTENCE_MARKS

    def _is_in_code(self) -> bool:
        follows_indent = self._cursor.text.endswith(("    ", "\t"), 0, self._cursor.at)
        return self._collector.is_in_code or (follows_indent and not self._collector.line_has_text)


class _BrokenError(Exception):
    """Ends the parse, since the client has seen a part of a call that cannot be finished."""
