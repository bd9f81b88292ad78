"""Small random changes to bytes, to text, and to what JSON or a GGUF header holds."""

import copy
import json
import math
import re

INTEGERS = [0, 1, 2, 3, 7, 16, 31, 33, 255, 256, 65535, 10**6, 2**31 - 1, 2**31, 2**32, 2**62, 2**64 - 1, -1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1.0, 1e-300, 1e-30, 1e30, 1e300, math.inf, -math.inf, math.nan]
TEXTS = ["", " ", "0", "a b", "a.b.c", "\n", "\0", "\ufffd", "²", "{", "{{", "%s", "#", "é" * 5000]
SCALARS = [*INTEGERS, *FLOATS, *TEXTS, True, False]
ONLY_JSON = [None, [], {}, [[]], [None], {"": {}}, 10**400, "\ud800"]
MOST_REPEATED = 1 << 17  # characters, as from a model that loops for some 32,000 tokens


def some(rng):
    """Returns a range of one to three changes. With more, nearly every input would fail the first check."""
    return range(rng.choice([1, 1, 1, 2, 3]))


def of_bytes(rng, data, end=None):
    """Mutates bytes, at offsets before `end`."""
    data = bytearray(data)
    for _ in some(rng):
        at, size = rng.randrange(min(end or len(data), len(data)) or 1), rng.choice([1, 2, 4, 8])
        match rng.randrange(8):
            case 0 | 1:
                data[at : at + 1] = bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])
            case 2 | 3:
                data[at : at + size] = (rng.choice(INTEGERS) % 256**size).to_bytes(size, "little")
            case 4:
                data[at : at + 1] = bytes([rng.choice(b"\n\r\t \"'(),-.0189:<>=[\\]eOSUV{}")])
            case 5:
                del data[at : rng.choice([at + size, len(data)])]
            case 6:
                data[at:at] = data[at : at + size] * rng.choice([1, 5, 5000])
            case 7:
                start = rng.randrange(min(end or len(data), len(data)) or 1)
                data[at : at + 4 * size] = data[start : start + 4 * size]
    return bytes(data)


def of_text(rng, texts):
    """Picks a text, and drops runs of its tags and words, swaps in another text's, or repeats them as in a loop."""

    def words():
        return re.findall(r"<[^<>]*>|\w+|.", rng.choice(texts), re.DOTALL)

    def run_of(parts):
        at = rng.randrange(len(parts) + 1)
        return slice(at, at + rng.choice([0, 1, 1, 2, 5, 20, 200]))

    text = words()
    for _ in some(rng):
        other = words()
        new = rng.choice(["", "".join(other[run_of(other)]), rng.choice([*TEXTS, *'"[]\\', "NaN", "1e999", "\\ud800"])])
        text[run_of(text)] = [new]
    if rng.random() < 0.02 and (looped := "".join(text[run := run_of(text)] or [rng.choice(" \n")])):
        text[run] = [looped * (MOST_REPEATED // len(looped))]
    return "".join(text)


def of_tree(rng, tree):
    """Mutates JSON data by replacing, dropping, renaming or moving members."""
    tree = copy.deepcopy(tree)
    for _ in some(rng):
        if not tree:
            break
        parent, key = member(rng, tree)
        other, other_key = member(rng, tree)
        match rng.randrange(8):
            case 0:
                del parent[key]
            case 1 if isinstance(parent, dict):
                parent[rng.choice([*TEXTS, *map(str, INTEGERS), "9" * 400, str(other_key)])] = parent.pop(key)
            case 2:
                parent[key] = copy.deepcopy(other[other_key])
            case 3 | 4:
                parent[key] = copy.deepcopy(rng.choice(SCALARS + ONLY_JSON))
            case 5 if isinstance(parent[key], list):
                parent[key] = parent[key] * rng.choice([2, 1000])
            case _:
                parent[key] = _like(rng, parent[key])
    return tree


def of_json(rng, data):
    return of_bytes(rng, data) if rng.random() < 0.2 else json.dumps(of_tree(rng, json.loads(data))).encode()


def of_keys(rng, values):
    """Mutates GGUF metadata. Unlike in `of_tree`, a list keeps a single type of scalar."""
    values = dict(values)
    for _ in some(rng):
        old = values.pop(key := rng.choice(sorted(values)))
        if rng.random() < 0.3:
            values |= rng.choice([{}, {key: rng.choice(SCALARS)}, {key: [rng.choice(SCALARS)] * rng.randrange(4)}])
        elif isinstance(old, list) and old:
            at = rng.randrange(len(old))
            new = rng.choice([[], [_like(rng, old[at])], [rng.choice(old)], [old[at]] * 2])
            values[key] = rng.choice([[*old[:at], *new, *old[at + 1 :]]] * 3 + [new * len(old)])
        else:
            values[key] = _like(rng, old)
    return values


def member(rng, tree):
    while True:
        key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
        if not (isinstance(tree[key], dict | list) and tree[key] and rng.random() < 0.8):
            return tree, key
        tree = tree[key]


def _like(rng, value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return rng.choice([rng.choice(INTEGERS), rng.choice([value - 1, value + 1, value // 2, 2 * value])])
    if isinstance(value, str):
        return rng.choice([*TEXTS, value[:-1], value + value, value * (MOST_REPEATED * 2 // (len(value) or 1))])
    return rng.choice(FLOATS if isinstance(value, float) else SCALARS)
