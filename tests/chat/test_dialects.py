"""Reading answers."""

import json
import random
from functools import partial
from itertools import groupby, pairwise

import pytest

from stoker import StokerError
from stoker.chat.conversation import Call, Tool
from stoker.chat.dialects import DIALECTS, dialect_for
from stoker.chat.dialects.base import Setting
from stoker.chat.reader import Reader, Reasoning, Text
from tests.support.chat_models import ANSWERS, ARGUMENTS, CALLS, THOUGHT, WEATHER

TYPED = {
    "properties": {
        "text": {"type": "string"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "flag": {"type": "boolean"},
        "list": {"type": ["array", "string"]},
        "mode": {"$ref": "#/$defs/mode"},
        "loop": {"$ref": "#/properties/loop"},
    },
    "$defs": {"mode": {"enum": ["1", "2"]}},
}
TOOLS = {"weather": Tool("weather", parameters=WEATHER), "f": Tool("f", parameters=TYPED)}


def call(name="f", **arguments):
    return Call(name, json.dumps(arguments, ensure_ascii=False))


def xml(name="f", **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def tagged(**arguments):
    return f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': arguments})}\n</tool_call>"


def read(dialect, pieces, tools=TOOLS):
    setting = Setting(dialect != "granite", dialect == "qwen-xml", tools=tools)
    reader = Reader(partial(DIALECTS[dialect].read, setting))
    events = [event for piece in pieces for event in reader.feed(piece)] + reader.feed("", is_last=True)
    merged = []
    for kind, group in groupby(events, type):
        run = list(group)
        merged += run if kind is Call else [kind("".join(event.text for event in run))]
    return merged


CODE = "    if a < b:\n\t</parameter> </tool_call> </think>\n"
CASES = [
    *(
        (name, text, [Reasoning(THOUGHT)] * (name != "granite") + [call("weather", **ARGUMENTS)])
        for name, text in CALLS.items()
    ),
    *(
        (name, text.format("a < b \n"), [Reasoning("Easy.")] * (name != "granite") + [Text("a < b \n")])
        for name, text in ANSWERS.items()
    ),
    ("qwen-json", " No thought.", [Text(" No thought.")]),
    ("qwen-json", "<think>\n\n</think>\n\nHi", [Text("Hi")]),
    ("qwen-json", "<think>cut sho", [Reasoning("cut sho")]),
    ("qwen-json", f"Two:\n{tagged(a=1)}\n{tagged(b=CODE)}\n", [Text("Two:"), call(a=1), call(b=CODE)]),
    ("qwen-json", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', [call(a=1)]),
    (
        "qwen-json",
        'So\n<tool_call>\n{"name": f}\n</tool_call> ok',
        [Text('So\n<tool_call>\n{"name": f}\n</tool_call> ok')],
    ),
    ("qwen-json", '<tool_call>{"name": "f", "arguments": {"a": 1e999}}', None),
    ("qwen-xml", f"Not closed.\n{xml(text=CODE)}\n</think>", [Reasoning("Not closed."), call(text=CODE)]),
    ("qwen-xml", f"Use <tool_call> now.</think>{xml()}", [Reasoning("Use <tool_call> now."), call()]),
    ("qwen-xml", xml("weather", days=2, city=12), [call("weather", days=2, city="12")]),
    ("qwen-xml", xml(maybe="null", flag="True", list="[1]", mode=1), [call(maybe=None, flag=True, list=[1], mode="1")]),
    (
        "qwen-xml",
        xml(maybe=5, flag="yes", loop=1, new="{}", text=""),
        [call(maybe="5", flag="yes", loop=1, new={}, text="")],
    ),
    ("qwen-xml", "<tool_call>\n<function=f>\n<parameter=text>\ncut sho", None),
    ("granite", 'On it. <tool_call>[{"name": "f"}, {"name": "g"}]', [Text("On it."), call(), call("g")]),
    ("granite", "<|tool_call|>[1]", None),
    ("gpt-oss", ' to=functions.f<|channel|>commentary json<|message|>{"a": 1}', [call(a=1)]),
    ("gpt-oss", "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|chan", [Text("Wait.")]),
    ("gpt-oss", "<|channel|>commentary to=functions.f<|message|>{oops", [Text("{oops")]),
    ("gpt-oss", "No header.", None),
]


@pytest.mark.parametrize(("name", "text", "expected"), CASES, ids=[f"{case[0]}-{n}" for n, case in enumerate(CASES)])
def test_an_answer_gives_the_same_events_wherever_it_is_cut(name, text, expected):
    """None stands for the whole of it as text."""
    for pieces in (list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))):
        assert read(name, pieces) == (expected or [Text(text)]), pieces


def test_any_jumble_of_answers_reads_the_same_however_it_is_cut(dialect):
    rng, texts = random.Random(0), [text for name, text, _ in CASES if name == dialect]
    for _ in range(300):
        text = "".join(each[rng.choice([0, 0, 9]) : rng.choice([999, 999, 60])] for each in rng.choices(texts, k=3))
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 10, 100])))
        assert read(dialect, [text[a:b] for a, b in pairwise([0, *cuts, len(text)])]) == read(dialect, [text])


def test_without_tools_a_call_is_text():
    assert read("qwen-json", [tagged(a=1)], {}) == [Text(tagged(a=1))]


def test_text_is_passed_on_before_the_answer_ends():
    reader = Reader(partial(DIALECTS["qwen-xml"].read, Setting(True, True, tools=TOOLS)))
    pieces = "Hm", "\n</th", "ink>\n\nSo <", "b>"
    assert [reader.feed(piece) for piece in pieces] == [[Reasoning("Hm")], [], [Text("So")], [Text(" <b>")]]


def test_the_template_picks_the_dialect_unless_one_is_named(formats, dialect):
    assert formats(dialect).dialect is DIALECTS[dialect] is dialect_for(f" {dialect.upper()}", "<|channel|>")
    with pytest.raises(StokerError, match="qwen-xml"):
        dialect_for("qwen", "")
