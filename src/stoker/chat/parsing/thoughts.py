"""The markers around a model's reasoning, and the rules that tell a real marker from one that the model only quotes."""

from dataclasses import dataclass
from typing import NamedTuple

import regex

from stoker.chat.parsing.collector import EventCollector, Prose
from stoker.chat.parsing.cursor import Cursor, Parsing, Pattern, any_of
from stoker.chat.parsing.events import Reasoning, Text
from stoker.chat.parsing.syntax import NOTHING, SENTENCE_MARKS

# A marker after one of these may be quoted too: it is in a table or in HTML, or in a script that has no spaces.
_BEFORE_QUOTED_MARKER = regex.compile(r"[|=>/]|[^\P{L}a-zA-Z]")
_AFTER_QUOTED_MARKER = regex.compile(r"[ ,.;:)`\"'\]]")
_SPACES = regex.compile(r"[^\S\n]*")


@dataclass(frozen=True)
class ThoughtSyntax:
    """How a family of models opens and closes its reasoning."""

    opening: str  # as the template writes it
    closing: str
    opener: Pattern  # matches every spelling of `opening` that the models write
    stray: Pattern = NOTHING  # a marker that opens nothing, such as the first half of a doubled opener


_THINK, GEMMA_CHANNEL = "<think>", "<|channel>"
THINK_TAGS = ThoughtSyntax(_THINK, "</think>", any_of(_THINK))
GEMMA_THOUGHTS = ThoughtSyntax(
    f"{GEMMA_CHANNEL}thought",
    "<channel|>",
    regex.compile(rf"{regex.escape(GEMMA_CHANNEL)}\s?thought"),
    stray=any_of(GEMMA_CHANNEL),
)
THOUGHT_SYNTAXES = THINK_TAGS, GEMMA_THOUGHTS


class ThoughtMarker(NamedTuple):
    is_quoted: bool  # the marker is then a part of the prose around it
    starts: Prose | None  # the kind of prose that follows a real marker, or None if the marker changes nothing


class ThoughtReader:
    """Reads the thought markers of one answer."""

    def __init__(self, cursor: Cursor, collector: EventCollector, syntax: ThoughtSyntax, has_format: bool) -> None:
        self._cursor, self._collector, self._syntax = cursor, collector, syntax
        self.trusts_closer = has_format  # a closer in the reasoning is real, however it looks
        self._closer = any_of(syntax.closing)
        self._has_quoted_opener = False  # the text has quoted an opener, so the next closer is quoted too

    def take_marker(self, is_in_code: bool) -> Parsing[ThoughtMarker | None]:
        """Moves past the marker at the cursor, if there is one, and says what it means."""
        collector, syntax, previous = self._collector, self._syntax, self._cursor.previous
        may_quote = previous in SENTENCE_MARKS or bool(_BEFORE_QUOTED_MARKER.match(previous))
        is_in_sentence = collector.line_has_text and may_quote
        if not (marker := (yield from self._cursor.take(syntax.opener, self._closer, syntax.stray))):
            return None
        is_closer = marker.re is self._closer
        if collector.kind is Text:
            is_quoted = yield from self._is_quoted_in_text(is_closer, is_in_sentence, is_in_code)
            return ThoughtMarker(is_quoted, Reasoning if marker.re is syntax.opener else Text)
        if is_closer:
            return ThoughtMarker((yield from self._is_closer_quoted_in_reasoning(is_in_sentence)), Text)
        return ThoughtMarker(collector.line_has_text or collector.is_in_code, None)

    def _is_quoted_in_text(self, is_closer: bool, is_in_sentence: bool, is_in_code: bool) -> Parsing[bool]:
        is_quoted = is_in_code or (is_closer and self._has_quoted_opener)
        is_quoted = is_quoted or (is_in_sentence and not (yield from self._sees_line_end()))
        self._has_quoted_opener = is_quoted and not is_closer and not is_in_code
        return is_quoted

    def _is_closer_quoted_in_reasoning(self, is_in_sentence: bool) -> Parsing[bool]:
        """Missing the real closer would hide the answer, so a closer counts as quoted only if another follows it."""
        cursor = self._cursor
        looks_quoted = self._collector.is_in_code or (is_in_sentence and (yield from cursor.sees(_AFTER_QUOTED_MARKER)))
        return bool(looks_quoted and not self.trusts_closer and (yield from cursor.finds(self._closer)))

    def _sees_line_end(self) -> Parsing[bool]:
        """Whether only closers and spaces are left on the line."""
        cursor, start = self._cursor, self._cursor.at
        yield from cursor.take_tags(self._closer)
        yield from cursor.take_run(_SPACES)
        following, cursor.at = (yield from cursor.peek()), start
        return following in ("", "\n")
