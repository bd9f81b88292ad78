# ruff: noqa: RUF001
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
from tests.support.chat_models import ANSWERS, ARGUMENTS, CALLS, OPENS_REASONING, THOUGHT, WEATHER, published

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


def glm(name="f", **values):
    parameters = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in values.items())
    return f"<tool_call>{name}{parameters}</tool_call>"


def deepseek(*calls):
    inside = "\n".join(f"<｜tool▁call▁begin｜>{each}<｜tool▁call▁end｜>" for each in calls)
    return f"<｜tool▁calls▁begin｜>{inside}<｜tool▁calls▁end｜>"


def dsml(*calls):
    """Each call is a list of keys, string flags and values."""
    parameter = '<｜DSML｜parameter name="{}" string="{}">{}</｜DSML｜parameter>'.format
    insides = ("\n".join(parameter(*each) for each in parameters) for parameters in calls)
    inside = "".join(f'<｜DSML｜invoke name="f">\n{each}\n</｜DSML｜invoke>\n' for each in insides)
    return f"<｜DSML｜tool_calls>\n{inside}</｜DSML｜tool_calls>"


def kimi(*calls):
    inside = "".join(
        f"<|tool_call_begin|>{id_}<|tool_call_argument_begin|>{each}<|tool_call_end|>" for id_, each in calls
    )
    return f"<|tool_calls_section_begin|>{inside}<|tool_calls_section_end|>"


def gemma(arguments):
    return f"<|tool_call>call:f{arguments}<tool_call|>".replace("'", '<|"|>')


def read(dialect, pieces, tools=TOOLS):
    setting = Setting(dialect != "granite", dialect in OPENS_REASONING, tools=tools)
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
    ("glm-4.5", "\nHi", [Text("Hi")]),
    ("glm-4.5", "\nSo\n<tool_call>f\n</tool_call>\n<tool_call>g\n</tool_call>", [Text("So"), call(), call("g")]),
    ("glm-4.7", f"Use <tool_call> now.</think>{glm()}", [Reasoning("Use <tool_call> now."), call()]),
    (
        "glm-4.7",
        glm(text=f"{CODE}</arg_value>!", mode=1, list="[1]"),
        [call(text=f"{CODE}</arg_value>!", mode="1", list=[1])],
    ),
    ("glm-4.7", "<tool_call>weath", None),
    ("glm-4.7", "<tool_call>f<arg_key>text</arg_key></tool_call>", None),
    (
        "deepseek-v3",
        "So"
        + deepseek('function<｜tool▁sep｜>f\n```json\n{"a": "```"}\n```', "function<｜tool▁sep｜>g\n```json\n{}\n```"),
        [Text("So"), call(a="```"), call("g")],
    ),
    ("deepseek-v3", deepseek("function<｜tool▁sep｜>f\n{}"), None),
    (
        "deepseek-v3.1",
        deepseek('f<｜tool▁sep｜>{"a": "<｜tool▁call▁end｜>"}', "g<｜tool▁sep｜>"),
        [call(a="<｜tool▁call▁end｜>"), call("g")],
    ),
    ("deepseek-v3.1", deepseek("f<｜tool▁sep｜>[1]"), None),
    (
        "deepseek-v4",
        "</think>So\n\n" + dsml([("flag", "true", 1), ("text", "false", "[1]"), ("a", "false", "yes")], []),
        [Text("So"), call(flag="1", text=[1], a="yes"), call()],
    ),
    (
        "deepseek-v4",
        dsml([("text", "true", CODE + "</｜DSML｜parameter>!")]),
        [call(text=CODE + "</｜DSML｜parameter>!")],
    ),
    ("deepseek-v4", dsml([("text", "maybe", 1)]), None),
    ("deepseek-v4", dsml([("text", "true", 1)])[:-45], None),
    ("kimi", kimi(("functions.a.b-c:7", "{}"), (" f:8 ", ' {"a": 1} ')), [call("a.b-c"), call(a=1)]),
    ("kimi", kimi(("call_1a", "{}")), None),
    ("kimi", kimi(("functions.f:0", "{cut")), None),
    ("gemma4", "<|channel>thought\n<channel|>Hi", [Text("Hi")]),
    (
        "gemma4",
        "So" + gemma("{a:[1,'x',{b c:None,None:true}],d:'',e:-1.5}") + gemma("{}"),
        [Text("So"), call(a=[1, "x", {"b c": None, "None": True}], d="", e=-1.5), call()],
    ),
    ("gemma4", gemma("{a:'{b:\"\\n\n<tool_call|>', 'c': \"d,e:\"}"), [call(a='{b:"\\n\n<tool_call|>', c="d,e:")]),
    ("gemma4", gemma("{a:word}"), None),
    ("gemma4", gemma("{a:'cut}"), None),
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


@pytest.mark.parametrize(
    ("name", "templates"),
    [
        ("deepseek-v3", ["deepseekv3", "deepseekv3_v3", "deepseekv3_v4"]),
        ("gemma4", ["gemma4_v6", "gemma4_v9"]),
        ("qwen-xml", ["qwen3_8"]),
    ],
)
def test_other_revisions_of_a_template_pick_the_same(name, templates):
    assert {dialect_for("auto", published(template)) for template in templates} == {DIALECTS[name]}
