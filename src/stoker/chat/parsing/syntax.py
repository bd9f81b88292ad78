"""The types with which a dialect tells the parser how its models write tool calls.

Every pattern is given to `Cursor.sees`, so it must match a bounded length and end in something that it requires.
"""

from dataclasses import dataclass

import regex

from stoker.chat.parsing.cursor import Pattern, any_of

# The name of a tool or a parameter, where no tag or quote delimits it.
NAME = r"""[^\s<>{}()\[\]"'`=,]{1,256}"""
# A name that may start a line, with no tag before it. It is limited to ASCII because a line of Chinese has no spaces,
# and would otherwise be held back as a possible name.
ASCII_NAME = r"[A-Za-z0-9_.:/@+-]{1,256}"
BLANKS = r"\s{0,16}"
NOTHING = any_of()
# A tag right after one of these characters may be quoted in a sentence.
SENTENCE_MARKS = frozenset(" \t\"'`([*\u2018\u201c:\uff1a\uff08\u300c")


def patterns(*texts: str) -> tuple[Pattern, ...]:
    return tuple(map(regex.compile, texts))


@dataclass(frozen=True)
class ParameterTags:
    """The tags of a family that writes each argument on its own: a string as raw text, and anything else as JSON."""

    key: Pattern  # all that precedes a value. It captures `key`, and `string` if the tag says whether the value is one
    end: Pattern  # the tag after a value
    start: Pattern  # the start of any tag that `end` could close, for counting the pairs that a value quotes
    misspelt_keys: tuple[Pattern, ...] = ()  # tried after `key`, and accepted only for a declared parameter
    starts_line: bool = True  # the template starts a new line for each parameter
    pads_values: bool = False  # the template also puts a newline on each side of a value


@dataclass(frozen=True)
class CallSyntax:
    """A call's parts in order: opening tags, a head with the tool's name, the arguments, and closing tags."""

    openers: Pattern
    closers: Pattern
    last_closer: str  # the closing tag that the template writes last
    heads: tuple[Pattern, ...] = ()  # each captures `name`. A call written as one JSON object has no head
    separator: Pattern = NOTHING  # between the head and the arguments
    parameters: ParameterTags | None = None  # None if arguments are always JSON, which every family may write
