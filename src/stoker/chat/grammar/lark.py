"""Writes grammars in llguidance's form of Lark. Each method returns an expression for use in a larger one."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from stoker.chat.grammar.gbnf import as_lark
from stoker.errors import StokerError

MAX_SCHEMA_BYTES = 4 << 20  # for all of a request's schemas together
ANY_TEXT = "/(.|\\n)*/"  # special tokens do not match this
SPACE = "/[ \\n]{1,4}/?"
# JSON gets a fixed layout, since a confused model that may write any white space can go on writing it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance then never looks ahead through the text that a grammar forces. Looking ahead fails in two cases:
# - The text spells an added token, which starts with "<". llguidance tokenizes the text, and rejects that token.
# - The text is a rule's `stop=`. llguidance wants to take its tokens back, which our matchers cannot do, and panics.
NO_FORCING = '%llguidance {"no_forcing": true}'
_STOP = re.compile(r"\bstop\s*=")
_TAG = re.compile(r"<[^<>]+>")


def whole_grammar(grammar: str) -> str:
    """Prepares a client's Lark grammar that covers the whole answer, and so is not nested in one of ours."""
    return f"{grammar}\n{NO_FORCING}" if _STOP.search(grammar) else grammar


def one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")  # llguidance accepts DEL only escaped


def json_rule(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _LAYOUT})}"


class LarkWriter:
    """Collects the rules of one grammar."""

    def __init__(self, vocabulary: LLTokenizer) -> None:
        self._vocabulary = vocabulary
        self._rules: list[str] = []
        self._schema_bytes = 0
        self._needs_no_forcing = False  # a client's schema, pattern or grammar may hit a case of `NO_FORCING`

    def marker(self, text: str) -> str:
        """Matches exactly this text. A tag in it must be the special token, if the vocabulary has one for that tag."""
        parts, at = [], 0
        for tag in _TAG.finditer(text):
            if (token := self._special(tag[0])) is not None:
                parts += [literal(text[at : tag.start()]), f"<[{token}]>"]
                at = tag.end()
        return " ".join(part for part in (*parts, literal(text[at:])) if part != '""')

    def through(self, marker: str) -> str:
        """Matches any text up to and including the marker."""
        if self._special(marker) is None:
            return self.rule(f"{ANY_TEXT} {literal(marker)}", "[lazy]")
        return f"{ANY_TEXT} {self.marker(marker)}"

    def json(self, schema: Mapping[str, Any]) -> str:
        text = json_rule(schema)
        self._schema_bytes += len(text)
        self._needs_no_forcing |= "<" in text
        if self._schema_bytes > MAX_SCHEMA_BYTES:
            raise StokerError(f"The JSON schemas are over the limit of {MAX_SCHEMA_BYTES >> 20} MiB.")
        return self.rule(text)

    def regex(self, pattern: str) -> str:
        self._needs_no_forcing |= "<" in pattern
        return self.rule(f"/{regex_to_lark(pattern)}/")

    def nested(self, grammar: str) -> str:
        """Embeds a client's whole grammar, in GBNF or Lark. If that is valid alone, it cannot clash with our rules."""
        self._needs_no_forcing |= "<" in grammar or bool(_STOP.search(grammar))
        return self.rule(f"%lark {{\n{as_lark(grammar)}\n}}")

    def rule(self, expression: str, attributes: str = "") -> str:
        """Adds a rule for the expression, and returns the rule's name."""
        self._rules.append(f"r{len(self._rules)}{attributes}: {expression}")
        return f"r{len(self._rules) - 1}"

    def recursive(self, expression: Callable[[str], str]) -> str:
        """Adds a rule that may refer to itself: `expression` is given the rule's name."""
        at, name = len(self._rules), self.rule("")
        self._rules[at] += expression(name)
        return name

    def grammar(self, start: str) -> str:
        """Returns the whole grammar, with this expression as its start."""
        options = [NO_FORCING] * self._needs_no_forcing
        return "\n".join([*options, f"start: {start}", *self._rules, ""])

    def _special(self, text: str) -> int | None:
        tokens = self._vocabulary.tokenize_str(text, parse_special=True)
        return tokens[0] if len(tokens) == 1 and self._vocabulary.is_special_token(tokens[0]) else None


def is_enforceable(schema: Mapping[str, Any]) -> bool:
    with suppress(ValueError):  # such as a number beyond a float, or deep nesting
        return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(json.dumps(schema)))
    return False
