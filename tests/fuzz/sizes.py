"""Makes values long, wide and deep: any JSON, and the schemas, regexes and grammars that clients send."""

import copy
import json

from tests.fuzz.mutations import member

MOST_BYTES = 1 << 20  # the most that one change adds
_MOST_DEPTH = 250  # a little beyond what the server reads
_UNITS = ["-", " ", "\n", "a ", "<", "{", "\\", '"', "é", "炉", "0", "<|im_end|>", "<think>"]


def count(rng, most):
    """Returns a random count up to `most`, with each order of magnitude equally likely."""
    return round(max(most, 1) ** rng.random())


def grown(rng, tree):
    """Returns a copy of `tree` with one member made longer, wider or deeper."""
    tree = copy.deepcopy(tree)
    parent, key = member(rng, tree)
    value = parent[key]
    times = count(rng, MOST_BYTES // (len(json.dumps(value)) + 10))
    match value, rng.randrange(4):
        case dict() | list(), 0 if value:
            parent[key] = _inside_itself(rng, value, times)
        case _, 0:
            for _ in range(count(rng, _MOST_DEPTH)):
                parent[key] = rng.choice([[parent[key]], {"a": parent[key]}])
        case _, 1 if isinstance(parent, dict):
            parent |= {f"{key}{at}": value for at in range(times)}
        case _, 1:
            parent += [_numbered(value, at) for at in range(times)]
        case str(), _:
            parent[key] = rng.choice([value, rng.choice(_UNITS)]) * times
        case list(), _:
            parent[key] = value * times
        case dict(), _:
            parent[key] = {f"{name}{at or ''}": each for at in range(times) for name, each in value.items()}
        case _:
            parent[key] = count(rng, 2**32)
    return json.loads(json.dumps(tree))  # so that no two members are the same object


def _inside_itself(rng, value, times):
    """Nests a value inside one of its own members again and again, as a schema may nest in its property."""
    outer = copy.deepcopy(value)
    parent, key = member(rng, outer)
    parent[key] = "stoker_hole"
    before, after = json.dumps(outer).split('"stoker_hole"')
    times = min(times, count(rng, _MOST_DEPTH // (before.count("{") + before.count("["))))
    return json.loads(before * times + json.dumps(value) + after * times)


def _numbered(value, number):
    """Appends a number to names and ids, so that tools, calls and an enum's values differ from one another."""
    if isinstance(value, dict):
        named = ("name", "id", "function")
        return value | {key: _numbered(value[key], number) for key in named if key in value}
    return f"{value}{number}" if isinstance(value, str) else value


def schema(rng):
    """Returns a schema whose one property is a chain of definitions. Some chains double in size with each link."""
    link = rng.choice(
        [
            lambda inner: inner,
            lambda inner: {"type": "object", "properties": {"a": inner}, "required": ["a"]},
            lambda inner: {"type": "object", "properties": {"a": inner, "b": inner}},
            lambda inner: {"type": "object", "additionalProperties": inner},
            lambda inner: {"type": "array", "items": inner, "minItems": 2, "maxItems": 3},
            lambda inner: {"anyOf": [inner, {"type": "array", "items": inner}]},
            lambda inner: {"oneOf": [inner, {"type": "null"}]},
            lambda inner: {"allOf": [inner, inner]},
            lambda inner: {"allOf": [inner, {"anyOf": [{"minLength": 1}, {"maxLength": 9}]}]},
        ]
    )
    links, size = count(rng, rng.choice([5, 5000])), count(rng, 20_000)
    last = rng.choice(
        [
            {"type": "string"},
            {"$ref": "#/$defs/d0"},
            {"type": "string", "minLength": size, "maxLength": size * size},
            {"type": "string", "pattern": regex(rng)},
            {"type": "array", "minItems": size, "maxItems": size * size},
            {"type": "number", "minimum": -(size**9), "multipleOf": size},
            {"enum": [f"value {at}" for at in range(size)]},
            {"type": "object", "properties": {f"p{at}": {"type": "integer"} for at in range(size)}},
        ]
    )
    definitions = {f"d{at}": link({"$ref": f"#/$defs/d{at + 1}"}) for at in range(links)} | {f"d{links}": last}
    return {"type": "object", "properties": {"a": {"$ref": "#/$defs/d0"}}, "required": ["a"], "$defs": definitions}


def regex(rng):
    before, after = rng.choice(
        [("a?", ""), ("(", ")"), ("(", ")*"), ("(a|", ")+"), ("(", "){2}"), ("[ab]*a", ""), ("\\w", ""), ("ab|", "")]
    )
    middle = rng.choice(["a", ".*", f"[ab]*a[ab]{{{count(rng, 10**4)}}}", f"\\w{{1,{count(rng, 10**9)}}}"])
    times = count(rng, rng.choice([5, 50_000]))
    return before * times + middle + after * times


def grammar(rng):
    """Returns a chain of rules in GBNF or Lark, the last of which is long or deeply nested."""
    first, defines, name = rng.choice([("root", " ::=", "r"), ("start", ":", "r"), ("start", ":", "R")])
    link = rng.choice(["@", '"a" @', "@ @", '@ | @ "a"', "@? @?", "(@)*", '"(" @ ")" | "a"', "@{2,9}"])
    before, after = rng.choice([('"a"? ', ""), ("(", ")"), ("(", ")*"), ('"a" | ', ""), ("(", "){2}")])
    middle = rng.choice(['"a"', '""', f'"a"{{0,{count(rng, 10**9)}}}', f'"{"a" * count(rng, 10**5)}"', f"{name}0"])
    links, times = count(rng, rng.choice([5, 5000])), count(rng, rng.choice([5, 50_000]))
    rules = [f"{name}{at}{defines} {link.replace('@', f'{name}{at + 1}')}" for at in range(links)]
    last = f"{name}{links}{defines} {before * times}{middle}{after * times}"
    return "\n".join([f"{first}{defines} {name}0", *rules, last])
