"""Properties of every dialect's parser, over seeded random calls that are damaged, cut short or jumbled."""

import random
import re
from itertools import pairwise

import pytest

from stoker.chat.conversation import Call
from stoker.chat.parsing.events import ArgumentsDelta, CallBroken, CallCut, Text
from tests.support.answers import call, events_of, parser_for, read, written

TAG = re.compile(r"<[^<>\n]+>")
STRINGS = [
    "",
    "b.txt",
    "5",
    "two words ",
    'say("hi")',
    "x,limit:y",
    "}",
    "def f(a, b):\n    return a < b\n",
    "one\n\ntwo",
    "<b>bold</b> and <i>",
    '{"name": "read", "arguments": {"path": "a"}}',
    "```py\nx\n```\n",
    "Łódź \\n \U0001f600",
]
VALUES = {
    "read": {"path": STRINGS, "limit": [5, -1, None]},
    "write": {"path": STRINGS, "content": STRINGS},
    "f": {"flag": [True, None], "text": [*STRINGS, None], "items": [[], ["a", {"b": [1.5, "c"]}], None]},
}


def random_calls(rng):
    def one():
        name = rng.choice(sorted(VALUES))
        chosen = {
            key: rng.choice(values) for key, values in rng.sample(sorted(VALUES[name].items()), len(VALUES[name]))
        }
        return call(name, **{key: value for key, value in chosen.items() if value is not None})

    return [one() for _ in range(rng.choice([1, 1, 2]))]


def tags_in(text):
    return [tag for tag in TAG.finditer(text) if tag[0] not in ("<b>", "</b>", "<i>")]


def damaged(dialect, text, tag):
    """Returns the text without the tag, and with it doubled. A tag on its own line is treated as the whole line."""
    before, after = text[: tag.start()], text[tag.end() :]
    has_line = before[-1:] in ("", "\n") and after[:1] == "\n" and dialect in ("qwen-xml", "qwen-json")
    return before + after[has_line:], before + tag[0] + "\n" * has_line + tag[0] + after


def cut_up(rng, text):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 10, 100])))
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


def calls_in(events):
    return [event for event in events if isinstance(event, Call)]


def test_call_with_a_missing_or_doubled_tag_is_the_same_call_or_text(dialect):
    rng, outcomes = random.Random(0), []
    for _ in range(40):
        calls = random_calls(rng)
        text = written(dialect, *calls)
        assert read(dialect, cut_up(rng, text)) == calls
        for broken in (each for tag in tags_in(text) for each in damaged(dialect, text, tag)):
            whole, streamed = read(dialect, [broken], streams=False), read(dialect, cut_up(rng, broken))
            made, remaining = calls_in(whole), iter(calls)
            assert all(each in remaining for each in made), broken
            assert calls_in(streamed) == made, broken
            assert streamed == whole or isinstance(streamed[-1], CallBroken), broken
            assert (made == calls) == (whole == calls), f"a marker reached the text: {broken!r}"
            assert made or whole == [Text(broken)] or dialect == "gpt-oss", broken  # gpt-oss's headers are never text
            outcomes.append(made == calls)
    assert sum(outcomes) > 0.75 * len(outcomes)


def test_call_cut_by_the_token_limit_is_whole_or_incomplete_json(dialect):
    rng, endings = random.Random(1), set()
    for _ in range(5):
        calls = random_calls(rng)
        text = written(dialect, *calls)
        for end in range(len(text) + 1):
            events = read(dialect, [text[:end]], is_cut=True)
            made = calls_in(events)
            assert made == calls[: len(made)] and events == read(dialect, [text[:end]], is_cut=True, streams=False)
            if CallCut() in events:
                assert calls[len(made)].arguments.startswith(events_of(dialect, [text[:end]], is_cut=True)[-2].text)
            for prose in (event.text for event in events if isinstance(event, Text)):
                assert not TAG.search(prose), text[:end]  # only a part of the first tag may come back as text
            endings.add(type(events[-1]) if events else None)
        assert made == calls
    assert {Call, CallCut} <= endings


def test_call_is_not_made_if_the_model_stops_inside_a_value(dialect):
    text = written(dialect, call("write", path="a.py", content="first line\nsecond line\n"))
    for end in range(text.index("first"), text.index("second") + len("second line")):
        assert read(dialect, [text[:end]]) == [CallBroken("write")]
        assert not calls_in(read(dialect, [text[:end]], streams=False))


@pytest.mark.parametrize("key", ["content", "items"])
def test_long_value_is_sent_while_it_is_written(dialect, key):
    lines = "".join(f"if a < {number}: print('<b>')\n" for number in range(200))
    each = call("write", path="a.py", content=lines) if key == "content" else call("f", items=[{"text": lines}])
    text, parser, sent = written(dialect, each), parser_for(dialect), ""
    for start in range(0, len(text), 100):
        sent += "".join(
            event.text for event in parser.feed(text[start : start + 100]) if isinstance(event, ArgumentsDelta)
        )
        assert start < 1500 or len(sent) > start - 300
    assert each.arguments.startswith(sent) and parser.finish()[-1] == each


def test_string_argument_with_example_calls_stays_whole(dialect):
    example = written(dialect, call("read", path="secret", limit=1), call("write", path="x", content="y"))
    for content in (example, f"Like this:\n{example}\nand so on.\n", f"```\n{example}\n```"):
        each = call("write", content=content, path="a.md")
        text = written(dialect, each)
        if dialect == "gemma4":  # Gemma cannot write its own quote token inside a string
            assert read(dialect, [text], streams=False) == [Text(text)]
            continue
        assert read(dialect, list(text)) == [each]
        start, end = text.index("secret") - example.index("secret"), text.rindex("a.md")
        for tag in tags_in(text):
            if tag.end() <= start or tag.start() >= end:
                for broken in damaged(dialect, text, tag):
                    assert calls_in(read(dialect, [broken], streams=False)) in ([], [each]), broken
