"""Decides where a raw string between tags ends.

A tag inside such a string may be markup, or may belong to the file that the model is writing. What follows the tag
usually decides. Where it does not, the parser waits for the end of the answer and counts the tags that are left.
"""

from bisect import bisect_left
from functools import cached_property

import regex

from stoker.chat.parsing.cursor import Cursor, CutShortError, MalformedError, Match, Parsing
from stoker.chat.parsing.json_values import could_be
from stoker.chat.parsing.syntax import BLANKS, SENTENCE_MARKS, CallSyntax, ParameterTags
from stoker.chat.parsing.writer import CallWriter


class _TagBalance:
    """Counts, for any offset in a text, the closing tags after it that match no opening tag after it."""

    def __init__(self, text: str, opening: str, closing: str) -> None:
        tags = list(regex.finditer(f"(?P<closing>{closing})|{opening}", text))
        self.last_closing = max((tag.start() for tag in tags if tag["closing"]), default=-1)
        self._offsets, self._counts = [tag.start() for tag in tags], [0]
        for tag in reversed(tags):
            self._counts.append(max(self._counts[-1] + (1 if tag["closing"] else -1), 0))
        self._counts.reverse()

    def unmatched(self, at: int) -> int:
        return self._counts[bisect_left(self._offsets, at)]


class ValueEnds:
    """Judges the tags in one answer's values. A tag is "in place" if it stands where the template would put it."""

    def __init__(self, cursor: Cursor, syntax: CallSyntax, tags: ParameterTags) -> None:
        self._cursor, self._syntax, self._tags = cursor, syntax, tags

    def sees_key(self, call: CallWriter) -> Parsing[Match | None]:
        """Returns the tag that starts an argument, if one comes next after any white space. The cursor stays."""
        cursor, start = self._cursor, self._cursor.at
        yield from cursor.take_blanks()
        key = yield from cursor.sees(self._tags.key, *self._tags.misspelt_keys)
        cursor.at = start
        is_expected = key and name_of(key) in call.declared and name_of(key) not in call.keys
        return key if key and (key.re is self._tags.key or is_expected) else None

    def closes_value(self, call: CallWriter, is_contested: bool, is_in_place: bool) -> Parsing[bool]:
        """Whether the closing tag just before the cursor ends the value.

        `is_contested` says that the value has quoted an opening tag, which this tag may close instead.
        """
        cursor, after = self._cursor, self._cursor.at
        if key := (yield from self.sees_key(call)):
            is_unknown = call.declared and name_of(key) not in call.declared
            if not is_in_place and (is_unknown or key.re is not self._tags.key):
                return False
        else:
            closers = yield from cursor.take_tags(self._syntax.closers, last=self._syntax.last_closer)
            is_regular = is_in_place and self._syntax.last_closer in closers
            try:
                is_prose = yield from self._sees_prose()
            except CutShortError:
                if not is_regular:
                    raise
                is_prose = False
            # A call that is only quoted will not be made, and waiting would hold up all that follows it.
            if is_prose and not (is_regular and call.is_enclosed):
                closes = bool(closers) and (yield from self._closes_before_prose(after, is_contested, is_regular))
                cursor.at = after
                return closes
            is_contested |= not (closers and is_in_place)
        cursor.at = after
        return not (is_contested and (yield from self._unmatched_ends(after)))

    def lacks_end(self, call: CallWriter, needs_line: bool) -> Parsing[bool]:
        """Whether the value's closing tag is missing, so that the tag at the cursor is the next key or ends the call.

        `needs_line` says that the template would start a new line for that tag.
        """
        cursor, at = self._cursor, self._cursor.at
        is_in_place, is_in_sentence = not needs_line or cursor.previous == "\n", cursor.previous in SENTENCE_MARKS
        if key := (yield from cursor.sees(self._tags.key)):
            if (is_in_sentence and needs_line) or not (yield from self._is_next_key(call, key)):
                return False
            is_ambiguous = is_in_sentence or not call.declared
        else:
            closers = yield from cursor.take_tags(self._syntax.closers)
            ends_call, cursor.at = closers and (yield from self._ends_call(call, closers)), at
            if not ends_call or (yield from self._unmatched_ends(at)):
                return False
            is_ambiguous = len(set(closers)) < len(closers)
        if is_ambiguous or not is_in_place:
            raise MalformedError
        return True

    def _closes_before_prose(self, after: int, is_contested: bool, is_regular: bool) -> Parsing[bool]:
        """Whether the text after the call's closing tags is prose, and not the rest of a value that quotes them."""
        cursor = self._cursor
        is_regular &= cursor.previous == "\n" or (first := (yield from cursor.peek())).isalpha() or first == "<"
        if (yield from cursor.sees(self._tags.key, *[self._tags.end] * is_regular)):
            raise MalformedError  # the value may hold all these tags, or they may be the remains of another call
        yield from cursor.await_end()
        if is_regular:
            has_last_end = self._calls.last_closing >= after
            return not (self._calls.unmatched(after) or (has_last_end and self._values.unmatched(after)))
        if is_contested and self._values.last_closing < after:
            raise MalformedError
        return self._values.last_closing < after

    def _ends_call(self, call: CallWriter, closers: list[str]) -> Parsing[bool]:
        """Whether these closing tags, which follow a value that is still open, are the call's."""
        cursor = self._cursor
        if not (yield from self._sees_prose()):
            return True
        if call.is_enclosed or cursor.previous != "\n" or self._syntax.last_closer not in closers:
            return False
        yield from cursor.await_end()
        return not self._syntax.closers.search(cursor.text, cursor.at)

    def _is_next_key(self, call: CallWriter, key: Match) -> Parsing[bool]:
        """Whether a key tag inside a value is real: its parameter is given nowhere else, and its value would fit."""
        name, cursor = name_of(key), self._cursor
        if name in call.keys or (call.declared and name not in call.declared):
            return False
        call.has_slips = True
        if (yield from self._unmatched_ends(key.end())) > 1:
            return False
        value_end = None
        for tag in self._structure.finditer(cursor.text, key.end()):
            value_end = value_end or tag.start()
            if tag["key"] and name_of(tag) == name:
                return False
            if tag["closer"]:
                break
        return could_be(cursor.text[key.end() : value_end], call.types(name))

    def _sees_prose(self) -> Parsing[bool]:
        """Skips white space, and returns whether anything follows but another call or the end of the answer."""
        yield from self._cursor.take_blanks()
        is_over = not (yield from self._cursor.peek())
        return not (is_over or (yield from self._cursor.sees(self._syntax.openers, *self._syntax.heads)))

    def _unmatched_ends(self, at: int) -> Parsing[int]:
        yield from self._cursor.await_end()
        return self._values.unmatched(at)

    @cached_property
    def _values(self) -> _TagBalance:
        """The balance of the tags around values. Use it only after the answer has ended."""
        return _TagBalance(self._cursor.text, self._tags.start.pattern, self._tags.end.pattern)

    @cached_property
    def _calls(self) -> _TagBalance:
        """The balance of the starts and ends of calls that have arguments. Use it only after the answer has ended."""
        syntax, tags = self._syntax, self._tags
        heads = "|".join(head.pattern for head in syntax.heads)
        start, end = f"(?:{heads}){BLANKS}{tags.key.pattern}", f"{tags.end.pattern}{BLANKS}(?:{syntax.closers.pattern})"
        return _TagBalance(self._cursor.text, start, end)

    @cached_property
    def _structure(self) -> regex.Pattern[str]:
        """A pattern for any key tag, end of a value, or end of a call."""
        tags = self._tags
        return regex.compile(f"{tags.key.pattern}|{tags.end.pattern}|(?P<closer>{self._syntax.closers.pattern})")


def name_of(key: Match) -> str:
    return key["key"].strip()
