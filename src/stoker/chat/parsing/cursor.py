"""A cursor over the text of an answer that is still being written.

Parsers are generators, written as if they had the whole answer. They `yield from` the methods here, which suspend them
until enough text has arrived to decide. So the result never depends on how the answer was split as it arrived.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

import regex

T = TypeVar("T")
Parsing = Generator[None, None, T]
Pattern = regex.Pattern[str]
Match = regex.Match[str]

_BLANKS = regex.compile(r"\s*")
_LONGEST_FOUND = 64  # characters that a pattern given to `finds` may match
_MAX_TAGS = 8  # in one run. A model that repeats a tag more often is stuck in a loop


class CutShortError(Exception):
    """The answer reached its token limit before the text that the parser needed in order to decide."""


class MalformedError(ValueError):
    """The text is not a call, or is a call that can be read in more than one way."""


def any_of(*texts: str) -> Pattern:
    """Returns a pattern that matches any one of the texts. No text may be a prefix of another."""
    return regex.compile("|".join(map(regex.escape, texts)) or "(?!)")


class Cursor:
    def __init__(self) -> None:
        self.text = ""  # the answer so far
        self.at = 0  # parsers may set this back, to read the text in another way
        self.has_ended = False
        self.is_cut = False  # the answer ended at the token limit, and not because the model had finished

    @property
    def previous(self) -> str:
        """The character before the cursor, if there is one."""
        return self.text[self.at - 1 : self.at]

    def peek(self) -> Parsing[str]:
        """Returns the next character without moving, or "" if the model has finished there."""
        while self.at == len(self.text) and not self.has_ended:
            yield
        if self.at == len(self.text) and self.is_cut:
            raise CutShortError
        return self.text[self.at : self.at + 1]

    def sees(self, *patterns: Pattern) -> Parsing[Match | None]:
        """Returns the match of the first pattern that matches at the cursor, without moving.

        Each pattern must match a bounded length, and more text must not be able to change a match that it has found.
        """
        for pattern in patterns:
            while (match := pattern.match(self.text, self.at, partial=True)) and match.partial:
                if self.is_cut:
                    raise CutShortError
                if self.has_ended:
                    match = None
                    break
                yield
            if match:
                return match
        return None

    def take(self, *patterns: Pattern) -> Parsing[Match | None]:
        """Does what `sees` does, and moves past the match."""
        if match := (yield from self.sees(*patterns)):
            self.at = match.end()
        return match

    def take_run(self, run: Pattern, sink: Callable[[str], None] | None = None) -> Parsing[str]:
        """Moves past `run`, a pattern of the form `[...]*`. `sink` is given the characters as they arrive."""
        start = self.at
        while True:
            if (match := run.match(self.text, self.at)) and match[0]:
                self.at = match.end()
                if sink:
                    sink(match[0])
            if self.at < len(self.text) or self.has_ended:
                return self.text[start : self.at]
            yield

    def take_blanks(self) -> Parsing[str]:
        return self.take_run(_BLANKS)

    def take_after_blanks(self, *patterns: Pattern) -> Parsing[Match | None]:
        """Skips white space and then does what `take` does. Without a match, the cursor does not move at all."""
        start = self.at
        yield from self.take_blanks()
        if not (match := (yield from self.take(*patterns))):
            self.at = start
        return match

    def take_tags(self, tags: Pattern, last: str | None = None) -> Parsing[list[str]]:
        """Moves past a run of tags and the white space between them. Once `last` is read, a token limit is no error."""
        found: list[str] = []
        end = self.at
        try:
            while len(found) < _MAX_TAGS and (tag := (yield from self.take_after_blanks(tags))):
                found.append(tag[0])
                end = self.at
        except CutShortError:
            if last not in found:
                raise
        self.at = end
        return found

    def finds(self, pattern: Pattern) -> Parsing[bool]:
        """Whether a short pattern matches anywhere ahead. It may have to wait for the end of the answer to say no."""
        start = self.at
        while not pattern.search(self.text, start):
            if self.has_ended:
                return False
            start = max(start, len(self.text) - _LONGEST_FOUND)
            yield
        return True

    def await_end(self) -> Parsing[None]:
        """Waits until the model has finished, so that `text` is the whole answer."""
        while not self.has_ended:
            yield
        if self.is_cut:
            raise CutShortError
