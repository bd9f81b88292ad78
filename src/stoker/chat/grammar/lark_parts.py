"""Checks that a client's Lark grammar can end, and splits it into the parts that vetting tries out alone.

This reads only as much of llguidance's syntax as those two jobs need. llguidance reports mistakes in it later.
"""

import json
import re
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from stoker.chat.grammar.parts import COUNTED_REPEAT, Part, regex_parts, rules_that_end
from stoker.chat.grammar.schema_parts import schema_parts
from stoker.errors import StokerError

_STRING, _REGEX = r'"(?:[^"\\]|\\.)*+"i?', r"/(?P<regex>(?:[^/\\]|\\.)++)/[imslux]*"
_ATTRIBUTES = r'\[(?:"(?:[^"\\]|\\.)*+"|/(?:[^/\\]|\\.)++/|[^\]"/\n])*+\]'
_TOKEN = re.compile(
    rf"""(?:\#|//)[^\n]* | ->\s*[\w-]+ | <[^<>\s]+> | {_STRING} | {_REGEX}
    | (?:^|(?<=\{{))[ \t]*[!?]?(?P<head>[\w-]++)(?:::_|\.-?\d+|[ \t]*{_ATTRIBUTES})*[ \t]*:(?!:)
    | (?P<nested>%lark\s*\{{) | %(?P<json>json|regex|llguidance)\s* | (?P<statement>%(?:ignore|import|declare))
    | (?P<repeat>{COUNTED_REPEAT}|~\s*\d+(?:\s*\.\.\s*\d+)?) | (?P<name>[\w-]+) | (?P<mark>[][()|?*}}])""",
    re.VERBOSE | re.MULTILINE | re.DOTALL,
)
_MAY_BE_NONE = re.compile(r"[?*]|[{~]\s*(?:0(?!\d)|,)")  # the start of an operator that allows no occurrence
_START_NAME = re.compile(r"(?<![\w-])start(?![\w-])")  # it also renames the word inside a string, which costs the same


@dataclass
class _Group:
    """A rule's body, or a group in brackets inside one, while it is being read."""

    starts: list[int]  # where the parts of its current alternative start in the text
    alternatives: list[list[Hashable]] = field(default_factory=lambda: [[]])  # each lists the names that it needs


def lark_parts(grammar: str) -> list[Part]:
    """Returns the grammar's parts. Raises if its start leads to a rule that can never end."""
    return _Reader(grammar, 0).read()


class _Reader:
    """Reads one grammar, up to the end of the text or the brace that closes a nested grammar."""

    def __init__(self, text: str, start: int) -> None:
        self._text, self._start, self.end = text, start, start
        self._rules: dict[Hashable, list[list[Hashable]]] = {}  # by name, or for a group by where it ends
        self._uses: dict[str, list[str]] = {}  # the names in each rule
        self._parts: dict[str, list[Part]] = {}  # of each rule
        self._open: list[_Group] = []  # the current rule's body, and the groups that are open inside it
        self._name = ""  # of the current rule. It is empty inside a statement such as %ignore

    def read(self) -> list[Part]:
        self._begin_rule("", self.end)
        while (token := _TOKEN.search(self._text, self.end)) and token["mark"] != "}":
            self.end = token.end()
            if token["head"] or token["statement"]:
                self._begin_rule(token["head"] or "", token.start())
            else:
                self._read_token(token)
        self.end = token.start() if token else len(self._text)
        self._begin_rule("", self.end)
        can_end, reachable = rules_that_end(self._rules), list(self._reachable())
        if endless := [name for name in reachable if name not in can_end]:
            raise StokerError(
                f"the rule {endless[-1][:80]!r} can never end, since each of its alternatives leads into a loop of "
                "rules. Add an alternative that does not."
            )
        return [part for name in reachable for part in self._parts[name]]

    def _begin_rule(self, name: str, at: int) -> None:
        if self._open:
            self._end_alternative(at)
            self._rules[self._name] = self._open[0].alternatives
        self._name, self._open = name, [_Group([self.end])]
        self._uses[name], self._parts[name] = [], []

    def _read_token(self, token: re.Match[str]) -> None:
        group, parts = self._open[-1], self._parts[self._name]
        needed = group.alternatives[-1]
        if _MAY_BE_NONE.match(token[0]):
            del needed[-1:]
        if token["repeat"]:
            group.starts.append(self.end)
        elif token["mark"] == "|":
            self._end_alternative(token.start())
            group.starts = [self.end]
            group.alternatives.append([])
        elif token["mark"] in ("(", "["):
            self._open.append(_Group([self.end]))
        elif token["mark"] in (")", "]") and len(self._open) > 1:
            self._end_alternative(token.start())
            self._open.pop()
            self._rules[self.end] = group.alternatives if token["mark"] == ")" else [[]]
            self._open[-1].alternatives[-1].append(self.end)
        elif token["name"]:
            needed.append(token["name"])
            self._uses[self._name].append(token["name"])
        elif not token["mark"] and not token[0].startswith(("#", "//", "->")):
            needed.append(None)  # a terminal, to which an operator may apply
            parts += self._parts_inside(token)

    def _parts_inside(self, token: re.Match[str]) -> list[Part]:
        """Moves past the schema or the nested grammar that the token opens, if any, and returns its parts."""
        if token["nested"]:
            nested = _Reader(self._text, self.end)
            parts, self.end = nested.read(), nested.end + 1
            return parts
        if token["json"]:
            with suppress(json.JSONDecodeError):
                schema, self.end = json.JSONDecoder().raw_decode(self._text, self.end)
                return schema_parts(schema) if token["json"] == "json" and isinstance(schema, dict) else []
        return list(regex_parts(token["regex"])) if token["regex"] else []

    def _end_alternative(self, end: int) -> None:
        self._parts[self._name] += (
            Part(end - start, partial(self._grammar, self._name, start, end)) for start in self._open[-1].starts
        )

    def _reachable(self) -> Iterator[str]:
        seen, unread = {""}, ["start"]
        for name in unread:  # the list grows as the loop runs
            if name in self._uses and name not in seen:
                seen.add(name)
                unread += self._uses[name]
                yield name

    def _grammar(self, name: str, start: int, end: int) -> str:
        """Writes the grammar with a stretch of the rule `name` as its start. A terminal's stretch stays a terminal."""
        rules = _START_NAME.sub("client-start", self._text[self._start : self.end])
        head = "start: PART-TO-TRY\nPART-TO-TRY" if name.isupper() else "start"
        return f"{head}: {_START_NAME.sub('client-start', self._text[start:end])}\n{rules}"
