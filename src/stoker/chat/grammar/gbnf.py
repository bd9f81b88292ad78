"""Translates llama.cpp's grammar notation, GBNF, to llguidance's Lark.

GBNF matches characters, while llguidance first cuts the text into lexemes, each as long as possible. If a rule such as
`[a-z]+` became a lexeme, it would swallow an "s" that has to follow it, and the answer could never end. llguidance's
own converter does that, so it is not used. Here a grammar without recursion becomes one lexeme as a whole, which is
fast, and in any other grammar each character is a lexeme.
"""

import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

from stoker.errors import StokerError

_RULE_START = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_TOKEN = re.compile(
    r"""(?P<blank>\s+|\#[^\r\n]*)
    | (?P<head>[\w-]++)\s*+::=
    | (?P<name>[\w-]+)
    | "(?P<literal>(?:[^"\\]|\\.)*+)"
    | \[(?P<set>(?:[^\]\\]|\\.)*+)\]
    | (?P<any>\.)
    | (?P<operator>[()|*+?]|\{\s*\d+\s*(?:,\s*\d*\s*)?\})
    | (?P<wrong>.)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}

Token = tuple[str, str]  # the name of its group in `_TOKEN`, and that group's text


def is_gbnf(grammar: str) -> bool:
    return bool(_RULE_START.search(grammar))


def as_lark(grammar: str) -> str:
    """Returns the grammar in Lark, whether it was given in GBNF or in Lark."""
    if not is_gbnf(grammar):
        return grammar
    rules = _rules(grammar)
    is_recursive = _is_recursive(rules)
    # Lark tells rules from lexemes by their case. Each name keeps the client's own at its end, for error messages.
    spell = str.lower if is_recursive else str.upper
    names = {name: spell(f"r{number}-{re.sub('[^a-zA-Z0-9]', '-', name)}") for number, name in enumerate(rules)}
    lines = (
        f"{names[name]}: {' '.join(_translated(token, names, is_recursive) for token in body)}"
        for name, body in rules.items()
    )
    return "\n".join([f"start: {names['root']}", *lines, ""])


def _rules(grammar: str) -> dict[str, list[Token]]:
    rules: dict[str, list[Token]] = {}
    body: list[Token] | None = None
    for match in _TOKEN.finditer(grammar):
        kind = str(match.lastgroup)
        if kind == "head":
            body = rules[match[kind]] = []
        elif body is not None and kind not in ("blank", "wrong"):
            body.append((kind, match[kind]))
        elif kind != "blank":
            raise StokerError(f"The grammar is not valid GBNF at {grammar[match.start() :][:30]!r}.")
    if missing := {"root", *(name for body in rules.values() for name in _references(body))} - rules.keys():
        raise StokerError(f"The grammar has no rule named {min(missing)[:80]!r}.")
    return rules


def _references(body: list[Token]) -> set[str]:
    return {text for kind, text in body if kind == "name"}


def _is_recursive(rules: dict[str, list[Token]]) -> bool:
    try:
        TopologicalSorter({name: _references(body) for name, body in rules.items()}).prepare()
    except CycleError:
        return True
    return False


def _translated(token: Token, names: dict[str, str], is_recursive: bool) -> str:
    kind, text = token
    match kind:
        case "name":
            return names[text]
        case "literal" if text and not is_recursive:  # one regex compiles several times faster than one per character
            return f"/{''.join(map(_escaped, _CHARACTER.findall(text)))}/"
        case "literal":
            return f"({' '.join(f'/{_escaped(character)}/' for character in _CHARACTER.findall(text))})"
        case "set":
            return f"/[{'^' * text.startswith('^')}{''.join(_ranges(text.removeprefix('^')))}]/"
        case "any":
            return "/(?s:.)/"
    return "".join(text.split())


def _ranges(members: str) -> Iterator[str]:
    """Translates the inside of a character class. A dash between two characters is a range, and otherwise a dash."""
    rest = _CHARACTER.findall(members)[::-1]
    while rest:
        yield _escaped(rest.pop())
        if len(rest) > 1 and rest[-1] == "-":
            yield rest.pop() + _escaped(rest.pop())


def _escaped(character: str) -> str:
    """Translates one character or escape sequence of GBNF to a regex."""
    if len(character) > 2:
        return f"\\x{{{character[2:]}}}"
    plain = _ESCAPES.get(character[1], character[1]) if len(character) == 2 else character
    return f"\\x{{{ord(plain):x}}}"
