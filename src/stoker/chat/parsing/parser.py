"""Reads a whole answer: prose, with thoughts and calls in it, and markup that it only quotes."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Any

import regex

from stoker.chat.conversation import Call, Json, Tool
from stoker.chat.parsing.calls import CallReader, Finished
from stoker.chat.parsing.cursor import Cursor, CutShortError, MalformedError, Parsing
from stoker.chat.parsing.events import CallBroken, CallStart, Event, Reasoning, Text
from stoker.chat.parsing.output import FENCE_LENGTH, Output
from stoker.chat.parsing.syntax import SENTENCE_MARKS, CallSyntax, ThoughtSyntax
from stoker.chat.parsing.writer import CallWriter
from stoker.chat.tool_schema import is_valid

# A call in the middle of a sentence, or with no opening tag, may be an example. One with longer arguments is not.
_EXAMPLE_CHARACTERS = 256
# Text that fails as a call is read again as prose. A lost model could make that take quadratic time.
_LONG_REREAD, _MAX_LONG_REREADS = 1024, 8
_PROSE = regex.compile(r"[^<`~\n]*")
_CODE_MARKS = {mark: regex.compile(f"{mark}*") for mark in "`~"}
_SPACES = regex.compile(r"[^\S\n]*")
_REST = regex.compile(r"(?s).*")
_REST_OF_FENCE = regex.compile(r"[^`<\n]{0,40}(?=[<\n])")
_SENTENCE_END = regex.compile(r"(?<=(?<!\b\w\.\w)[.!?] )")  # but not "e.g. "
_QUOTES_THOUGHT_MARKER = regex.compile(r"[|=>/]|[^\P{L}a-zA-Z]")  # as in a table, or in a script without spaces
_AFTER_QUOTED_MARKER = regex.compile(r"[ ,.;:)`\"'\]]")


@dataclass(frozen=True)
class Expectation:
    """What the prompt and the request say about the answer."""

    tools: Mapping[str, Tool] = field(default_factory=dict)  # all that are declared. With none, a call is text
    allows: Callable[[str], bool] = lambda name: True  # a call of any other tool is left out of the answer
    parallel_calls: bool = True  # without it, so is every call but the first
    has_thoughts: bool = False  # the model's template knows them. If not, their markers are text
    may_reason: bool = True  # the prompt has not turned thinking off
    is_reasoning: bool = False  # the prompt has opened a thought
    is_begun: bool = False  # the prompt has the start of that thought, or else of the answer's text
    is_padded: bool = False  # the answer may start with white space that is no part of it
    has_format: bool = False  # a grammar decides the text, so nothing in it is markup
    streams: bool = True  # report a call before its end. If not, one that turns out ambiguous can still become text
    is_valid: Callable[[Any, Json], bool] = is_valid  # whether a call's arguments fit a schema


class Parser:
    """However the answer is cut into pieces, the events add up to the same."""

    def __init__(self, expected: Expectation, thoughts: ThoughtSyntax | None, syntax: CallSyntax | None) -> None:
        self._expected, self._thoughts = expected, thoughts
        self._cursor = Cursor()
        trims = (expected.is_reasoning or expected.is_padded) and not expected.is_begun
        self._output = Output(Reasoning if expected.is_reasoning else Text, trims)
        self._syntax = syntax if expected.tools else None
        self._calls = self._syntax and CallReader(self._cursor, self._syntax, expected.tools, self._begin)
        self._has_raw_values = bool(syntax and syntax.parameters)
        self._call: CallWriter | None = None  # the one that is being read
        self._hold: float = 0  # for its writer
        self._end_of_call = -1  # where the last opened call ended, with the white space after it
        self._long_rereads = 0
        self._has_lost_call = False  # a part of one could not be read, so any later call may be inside its values
        self._has_quoted_opener = False  # of a thought, so the next closer is quoted too
        self._is_untagged = False  # the call that is being read starts with no tag at all
        self._has_made_call = self._is_admitted = False
        self._parsing = self._parse()

    @property
    def may_check_schema(self) -> bool:
        """Whether the call that is being read will be checked against its tool's schema when it ends."""
        return bool(self._call and self._call.needs_schema_check)

    def feed(self, text: str) -> list[Event]:
        self._cursor.text += text
        next(self._parsing, None)
        return self._output.take_events()

    def finish(self, is_cut: bool = False) -> list[Event]:
        """The last events. The answer `is_cut` if it ended before the model had finished."""
        self._cursor.has_ended, self._cursor.is_cut = True, is_cut
        return self.feed("")

    def _parse(self) -> Parsing[None]:
        cursor, output = self._cursor, self._output
        start = 0
        try:
            while character := (yield from cursor.peek()):
                may_be_markup = character == "<" or not (output.has_line or character.isspace())
                if self._expected.has_format and output.has_text and output.kind is Text:
                    yield from self._pass_rest()
                elif not (may_be_markup and (yield from self._read_markup())):
                    yield from self._read_prose(character)
                start = cursor.at
        except CutShortError:  # perhaps in the middle of a marker
            output.write(cursor.text[start:] if start != self._end_of_call else "")
        except _BrokenError:
            return
        output.finish(cursor.is_cut)

    def _read_prose(self, character: str) -> Parsing[None]:
        cursor, output = self._cursor, self._output
        if character in _CODE_MARKS:
            marks = yield from cursor.take_run(_CODE_MARKS[character])
            rest = (yield from cursor.sees(_REST_OF_FENCE)) if len(marks) >= FENCE_LENGTH else None
            return output.write_code_marks(marks, rest[0] if rest else None)
        cursor.at += 1
        output.write(character)
        if output.has_line:
            yield from cursor.take_run(_PROSE, output.write)

    def _pass_rest(self) -> Parsing[None]:
        yield from self._cursor.take_run(_REST, self._output.write)

    def _read_markup(self) -> Parsing[bool]:
        """Whether there was any at the cursor. If not, the cursor stays."""
        has_markers = self._output.kind is Reasoning or not self._expected.has_format or self._expected.may_reason
        if self._thoughts and has_markers and (yield from self._read_thought_marker(self._thoughts)):
            return True
        cursor, output = self._cursor, self._output
        if not (self._calls and self._syntax) or self._long_rereads > _MAX_LONG_REREADS:
            return False
        is_enclosed = output.kind is Reasoning or self._is_in_code()
        if (tags := self._syntax.parameters) and not is_enclosed and not self._is_in_sentence():
            self._has_lost_call |= bool((yield from cursor.sees(tags.key)))
        if self._expected.has_format and (yield from cursor.peek()) != "<":
            return False
        return (yield from self._read_calls(self._calls, is_enclosed or self._has_lost_call))

    def _read_thought_marker(self, thoughts: ThoughtSyntax) -> Parsing[bool]:
        cursor, output, start = self._cursor, self._output, self._cursor.at
        previous = cursor.previous
        is_in_sentence = output.has_line and (previous in SENTENCE_MARKS or _QUOTES_THOUGHT_MARKER.match(previous))
        is_in_code = self._is_in_code()
        if not (marker := (yield from cursor.take(thoughts.opener, thoughts.closer, thoughts.stray))):
            return False
        is_closer = marker.re is thoughts.closer
        if output.kind is Text:
            is_quoted = is_in_code or (is_closer and self._has_quoted_opener)
            is_quoted = is_quoted or bool(is_in_sentence and not (yield from self._ends_line(thoughts)))
            self._has_quoted_opener = is_quoted and not is_closer and not is_in_code
        elif is_closer:
            # To miss the real closer would hide the answer, so one counts as quoted only if another follows it.
            may_be_quoted = output.is_in_code or (is_in_sentence and (yield from cursor.sees(_AFTER_QUOTED_MARKER)))
            is_quoted = bool(may_be_quoted and not self._expected.has_format and (yield from cursor.finds(marker.re)))
        else:
            is_quoted = output.has_line or output.is_in_code
        if is_quoted:
            output.write(cursor.text[start : cursor.at])
        elif output.kind is Text or is_closer:
            output.switch(Reasoning if marker.re is thoughts.opener else Text)
            self._long_rereads = 0
        return True

    def _read_calls(self, calls: CallReader, is_enclosed: bool) -> Parsing[bool]:
        """One call, or a JSON list of them."""
        is_opened, is_in_list = self._cursor.at == self._end_of_call, False
        is_in_sentence = self._is_in_sentence() and not _SENTENCE_END.match(self._cursor.text, self._cursor.at)
        self._hold = inf if is_enclosed else _EXAMPLE_CHARACTERS if is_in_sentence and not is_opened else 0
        self._is_untagged = not is_opened and (yield from self._cursor.peek()) != "<"
        while isinstance(read := (yield from self._attempt(calls.read(is_opened, is_in_list))), Finished):
            if not read.continues_list:
                return True
            is_opened, is_in_list = read.call.is_opened, True
        return read or is_in_list

    def _attempt(self, reading: Parsing[Finished], header: str = "") -> Parsing[Finished | bool]:
        """Makes or holds the call at the cursor. If there is none, says whether its text has been dealt with."""
        cursor, output, start = self._cursor, self._output, self._cursor.at
        try:
            read = yield from reading
        except (MalformedError, CutShortError) as error:
            return (yield from self._give_up(start, is_cut=isinstance(error, CutShortError)))
        self._call = None
        call, blanks = read.call, (yield from cursor.take_blanks())
        is_marked = call.is_opened or read.is_closed
        if self._is_untagged and output.has_text and not read.is_closed:
            output.write(cursor.text[start : cursor.at])  # with no tag at all, only a whole answer is a call
        elif call.is_certain or (not call.is_enclosed and is_marked and (not self._hold or "\n" in blanks)):
            output.make(call)
        else:
            output.hold(call, header + cursor.text[start : cursor.at])
        self._end_of_call = cursor.at if call.is_opened else -1
        return read

    def _give_up(self, start: int, is_cut: bool) -> Parsing[bool]:
        cursor, call, self._call = self._cursor, self._call, None
        if is_cut and self._hold < inf and (call or (not self._hold and (yield from self._is_opener_at(start)))):
            if call and (call.is_opened or call.keys):
                self._output.settle()
                call.deliver_cut()
            elif call:
                self._output.write(cursor.text[start:])
            self._output.switch(Text)
            cursor.at = len(cursor.text)
            return True
        if call and call.has_begun and self._is_admitted:
            self._output.emit(CallBroken(call.name))
            raise _BrokenError
        self._long_rereads += cursor.at - start > _LONG_REREAD
        cursor.at = start
        self._has_lost_call |= bool(call and call.is_opened and not self._hold and self._has_raw_values)
        if call and call.is_certain:
            # Where this call ends is unknown, so any call that follows may be a part of one of its values.
            yield from self._pass_rest()
            return True
        return False

    def _begin(self, name: str, is_opened: bool) -> CallWriter:
        hold = max(self._hold, 0 if is_opened else sys.maxsize if self._is_untagged else _EXAMPLE_CHARACTERS)
        tool, streams, is_valid = self._expected.tools.get(name), self._expected.streams, self._expected.is_valid
        self._call = CallWriter(
            name, tool, self._emit_for_call, is_valid, streams=streams, hold=hold, is_opened=is_opened
        )
        return self._call

    def _emit_for_call(self, event: Event) -> None:
        if isinstance(event, CallStart):
            self._output.settle()
            may_follow = self._expected.parallel_calls or not self._has_made_call
            self._is_admitted = may_follow and self._expected.allows(event.name)
        if self._is_admitted:
            self._has_made_call |= isinstance(event, Call)
            self._output.emit(event)

    def _is_opener_at(self, start: int) -> Parsing[bool]:
        self._cursor.at = start
        return bool(self._syntax and (yield from self._cursor.sees(self._syntax.openers)))

    def _is_in_sentence(self) -> bool:
        return self._output.has_line and self._cursor.previous in SENTENCE_MARKS

    def _is_in_code(self) -> bool:
        is_indented = not self._output.has_line and self._cursor.text.endswith(("    ", "\t"), 0, self._cursor.at)
        return self._output.is_in_code or is_indented

    def _ends_line(self, thoughts: ThoughtSyntax) -> Parsing[bool]:
        cursor, start = self._cursor, self._cursor.at
        yield from cursor.take_tags(thoughts.closer)
        yield from cursor.take_run(_SPACES)
        following, cursor.at = (yield from cursor.peek()), start
        return following in ("", "\n")


class _BrokenError(Exception):
    """Ends the parse, since the client has seen a part of a call that cannot be finished."""
