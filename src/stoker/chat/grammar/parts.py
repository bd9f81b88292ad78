"""What vetting needs to know of any grammar's structure: which rules can end, and which parts to try out alone.

A random walk from a grammar's start reaches only a few of its parts, so each part that may be costly also gets a walk
of its own. This module splits regexes. `schema_parts` and `lark_parts` split JSON schemas and Lark grammars.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from llguidance import regex_to_lark

Rule = TypeVar("Rule", bound=Hashable)

COUNTED_REPEAT = r"\{[\d, ]+\}"
_REGEX_TOKEN = re.compile(
    rf"\\(?:[xupP]\{{\w*\}}|.)|\[\^?\]?(?:[^\]\\]|\\.)*+\]|(?P<open>\((?:\?(?:P?<\w+>|[a-zA-Z-]*:))?)|(?P<close>\))"
    rf"|(?P<bar>\|)|(?P<repeat>{COUNTED_REPEAT})",
    re.DOTALL,
)
_CHEAP_REGEX_CHARACTERS = 100  # a regex that is no longer, and has no counted repeat, is always cheap to match


class Part(NamedTuple):
    """A part of a client's schema, grammar or regex, as a grammar of its own."""

    size: int  # the larger parts are tried first, since there may not be time for all
    write: Callable[[], str]  # returns it in Lark. Parts overlap, so writing all of them could take quadratic time


def rules_that_end(rules: Mapping[Rule, Iterable[Sequence[Rule]]]) -> set[Rule]:
    """Returns the rules that match some finite text, in linear time.

    Each rule maps to its alternatives, and an alternative lists the rules that it cannot do without. A rule can end if
    all the rules of one of its alternatives can. Whatever is not a key of `rules` counts as a terminal.
    """
    waiting_for: defaultdict[Rule, list[tuple[Rule, set[Rule]]]] = defaultdict(list)
    found: list[Rule] = []
    for rule, alternatives in rules.items():
        for missing in ({needed for needed in alternative if needed in rules} for alternative in alternatives):
            if not missing:
                found.append(rule)
            for needed in missing:
                waiting_for[needed].append((rule, missing))
    for ending in found:  # the list grows as the loop runs
        for rule, missing in waiting_for.pop(ending, ()):
            missing.remove(ending)
            if not missing:
                found.append(rule)
    return set(found)


def regex_parts(pattern: str) -> Iterator[Part]:
    """Yields the stretches that a walk may miss: each alternative, and the rest of it after each counted repeat."""
    starts = [[0]]  # for each open group, where the parts of its current alternative start
    last_repeat = -1
    for token in _REGEX_TOKEN.finditer(pattern + ")"):
        if token["open"]:
            starts.append([token.end()])
        elif token["repeat"] and starts:
            last_repeat = token.start()
            starts[-1].append(token.end())
        elif (token["bar"] or token["close"]) and starts:
            for start in starts.pop():
                size = token.start() - start
                if size < len(pattern) and (size > _CHEAP_REGEX_CHARACTERS or last_repeat >= start):
                    yield Part(size, partial(_regex_grammar, pattern, start, token.start()))
            if token["bar"]:
                starts.append([token.end()])


def _regex_grammar(pattern: str, start: int, end: int) -> str:
    return f"start: /{regex_to_lark(pattern[start:end])}/"
