# ruff: noqa: RUF001
"""Each dialect's parser, on well-formed answers, on the slips of real models, and on markup that is only quoted."""

import random
from itertools import pairwise
from pathlib import Path

import pytest

from stoker.chat.conversation import Tool
from stoker.chat.parsing.events import CallBroken, CallCut, Reasoning, Text
from tests.support.answers import READ, TOOLS, call, events_of, parser_for, read, written
from tests.support.models.chat_models import ANSWERS, ARGUMENTS, CALLS, EVERY_MODEL, OPENS_REASONING, THOUGHT

B = call("read", path="b.txt", limit=5)
CODE = "    if a < b:\n\t</parameter> </tool_call> </think>\n"
TAGGED = ["qwen-xml", "glm-4.5", "glm-4.7", "deepseek-v4"]
THINKING = [name for name in EVERY_MODEL if name != "granite"]


def xml(name="f", **values):
    return written("qwen-xml", call(name, **{key: str(value) for key, value in values.items()}))


def qwen(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def function(body, name="read"):
    return qwen(f"<function={name}>\n{body}\n</function>")


def dsml(*parameters, name="f", section="tool_calls"):
    """Each parameter is a key, its attributes and its value."""
    inside = "\n".join('<｜DSML｜parameter name="{}"{}>{}</｜DSML｜parameter>'.format(*each) for each in parameters)
    return f'<｜DSML｜{section}>\n<｜DSML｜invoke name="{name}">\n{inside}\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>'


def deepseek(*calls):
    inside = "\n".join(f"<｜tool▁call▁begin｜>{each}<｜tool▁call▁end｜>" for each in calls)
    return f"<｜tool▁calls▁begin｜>{inside}<｜tool▁calls▁end｜>"


def kimi(id_, arguments='{"path": "b.txt", "limit": 5}'):
    return f"<|tool_call_begin|>{id_}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"


def gemma(body):
    return f"<|tool_call>{body}<tool_call|>".replace("^", '<|"|>')


def harmony(*messages):
    return "<|end|><|start|>assistant".join(f"<|channel|>{header}<|message|>{body}" for header, body in messages)


def thinking(dialect, thought, rest=None):
    """Writes a thought and the rest of the answer. Without `rest`, the thought is never closed."""
    start, end = {
        "gemma4": ("<|channel>thought\n", "<channel|>"),
        "gpt-oss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    }.get(dialect, ("<think>", "</think>"))
    return start + thought + ("" if rest is None else end + rest)


def saying(dialect, text):
    return harmony(("final", text)) if dialect == "gpt-oss" else text


IS_STRING, IS_JSON = ' string="true"', ' string="false"'
# Each case is an answer and its expected events. None means that the whole answer comes back as text.
CASES = {
    "qwen-json": [
        (" No thought.", None),
        ("<think>\n\n</think>\n\nHi", [Text("Hi")]),
        ("<think>\n<think>\nHm.\n</think>\n</think>\nHi\n</think>", [Reasoning("Hm."), Text("Hi")]),
        ("One.\n<think>Hm.</think>\nTwo.", [Text("One."), Reasoning("Hm."), Text("\nTwo.")]),
        ("Use <think> and </think> tags, or `</think>`.\n```\n<think>\n```", None),
        ("<think>It ends at `</think>` only.</think>Yes.", [Reasoning("It ends at `</think>` only."), Text("Yes.")]),
        (f"Two:\n{written('qwen-json', B, call('f', b=CODE))}\n", [Text("Two:"), B, call("f", b=CODE)]),
        (qwen('{"name": "other", "arguments": {"a": 1}}'), [call("other", a=1)]),
        ('<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', [call("f", a=1)]),
        (qwen('{"arguments": {"path": "b.txt", "limit": 5}, "name": "read"}'), [B]),
        (qwen('{"name": "read", "parameters": {"path": "b.txt", "limit": "5"}, "id": "1"}'), [B]),
        (qwen('{"name": "read", "path": "b.txt", "limit": 5}'), [B]),
        (qwen('{"name": "read", "arguments": {"path": "b.txt"}, "limit": 5}'), [B]),
        (qwen('{"name": "read", "arguments": {"arguments": {"path": "b.txt", "limit": 5}}}'), [B]),
        (qwen('{"type": "function", "function": {"name": "read", "arguments": {"path": "b.txt", "limit": 5}}}'), [B]),
        (qwen("{'name': 'Read', 'arguments': {'path': 'b.txt', 'limit': 5,},}"), [B]),
        (qwen('```json\n{name: "read", arguments: {path: "b.txt", limit: 5}}\n```'), [B]),
        (qwen('{"name": "read", "arguments": {"path": "b.txt", "limit": 5}'), [B]),
        (qwen('{"name": "read", "arguments": {"path": "b.txt", "limit": 5}}}'), [B]),
        (qwen('read(path="b.txt", limit=5)'), [B]),
        (xml("read", path="b.txt", limit=5), [B]),
        ('{"name": "read", "arguments": {"path": "b.txt", "limit": 5}}\n</tool_call>\nSent.', [B, Text("Sent.")]),
        (
            qwen('{"name": "f", "arguments": {"text": "a\n\\ud83d\\ude00", "flag": True}}'),
            [call("f", text="a\n😀", flag=True)],
        ),
        (qwen(r'{"name": "f", "arguments": {"text": "\d+\."}}'), [call("f", text=r"\d+\.")]),
        (qwen(r'{"name": "f", "arguments": {"text": "C:\new\dir"}}'), None),
        (qwen(r'{"name": "f", "arguments": {"text": "\ud83d"}}'), None),
        (qwen('{"name": "f", "arguments": {"text": "say "hi" now"}}'), None),
        (qwen('{"name": "read", "arguments": {"path": "a", "path": "b"}}'), None),
        (qwen('{"name": "read", "arguments": {"path": "b.txt", "path": "b.txt", "limit": 5}}'), [B]),
        (qwen('{"name": "read", "file": "b.txt"}'), None),
        (qwen("read(path=variable)"), None),
        ('So\n<tool_call>\n{"name": f}\n</tool_call> ok', None),
        ('<tool_call>{"name": "f", "arguments": {"a": 1e999}}', None),
        ('{"name": "read"}', None),
        ('Here is the JSON:\n{"name": "read", "arguments": {"path": "a"}}', None),
        ('{"name": "read", "arguments": {"path": "b.txt", "limit": 5}}', [B]),
        (qwen('{"name": "read", "arguments": {"path": "b.txt", "limit": 5}, "reason": "To see."}'), [B]),
        (qwen('{"name": "f", "arguments": {}}\n{"name": "g", "arguments": {}}'), [call("f"), call("g")]),
        (qwen('{"name": "f", "arguments": {"text": "s = "}}\nprint(s)"}}'), None),
        ('<tool_call>{"name": "f", "arguments": {}}\nSent.', [call("f"), Text("Sent.")]),
        ("模型用<think>标签，见 |</think>| 和 <code><think></code>。Or <think>so</think>", None),
        (
            f"<think>The tag </think> ends it.\n{written('qwen-json', B)}\nNo.</think>Done.",
            [Reasoning(f"The tag </think> ends it.\n{written('qwen-json', B)}\nNo."), Text("Done.")],
        ),
        ("<think>A stray ` mark </think> Yes.", [Reasoning("A stray ` mark"), Text("Yes.")]),
        (f"```py\nprint('```')\n```xml\n{written('qwen-json', B)}\n```\nSee?", None),
        (f"Close the ``` fence.\n{written('qwen-json', B)}\nOK", [Text("Close the ``` fence."), B, Text("\nOK")]),
        (f"I will read it. {written('qwen-json', B)} Then edit.", [Text("I will read it."), B, Text("\nThen edit.")]),
        (f"我可以发送：{written('qwen-json', B)}，但我不会。", None),
        ('{"name": "Ada", "arguments": {}}', None),
        ('{"name": "read", "parameters": {"type": "object"}}', None),
        ('{"name": "read", "arguments": {"path": "a"}}\nThat is the format.', None),
    ],
    "qwen-xml": [
        (function("<parameter=path>\nb.txt\n<parameter=limit>\n5\n</parameter>"), [B]),
        (function("<parameter=path>\nb.txt\n</parameter>\n<parameter=limit>\n5"), [B]),
        (function("<parameter=path>\nb.txt\n<parameter=limit>\n5"), [B]),
        (function("<parameter=path>b.txt<parameter=limit>5</parameter>"), [B]),
        (
            function("<parameter=limit>\n5\n</parameter>\n<parameter=path>\na\nb\n"),
            [call("read", limit=5, path="a\nb\n")],
        ),
        (function("<parameter=path>\nb.txt\n\n<parameter=limit>\n5\n</parameter>"), None),
        (function('<parameter name="path">b.txt</parameter><parameter="limit">"5"</parameter>'), [B]),
        (function('{"path": "b.txt", "limit": 5}'), [B]),
        (function('<parameter=arguments>\n{"path": "b.txt", "limit": 5}\n</parameter>'), [B]),
        (written("qwen-json", B), [B]),
        (
            "I will look.\n\n" + xml("read", path="b.txt", limit=5).removeprefix("<tool_call>\n"),
            [Text("I will look."), B],
        ),
        (
            "<function=read>\n<parameter=path>\nb.txt\n</parameter>\n<parameter=limit>\n5\n</parameter>\n</function>",
            [B],
        ),
        ("<function=read>\n<parameter=path>\nb.txt\n</parameter>\n</function>\nThat is the format.", None),
        ("<function=other>\n<parameter=path>\nb.txt\n</parameter>\n</function>\n</tool_call>", None),
        ("<function=read>\n<parameter=limit>\n5\n</parameter>\n</function>\n</tool_call>", None),
        *(
            (xml("read", path=path), [call("read", path=path)])
            for path in (
                "use <parameter=limit> for that",
                "a\n<parameter=other>\n5",
                "a\n<parameter=limit>\nis the tag",
                "a\n<parameter=limit>\n5\n</parameter>\nb",
                '<a>\n<parameter name="x">1</parameter>\n<parameter name="limit">2</parameter>',
                "1</parameter>\n</function>\n</tool_call>\nand the rest",
                "</function>\n</tool_call>",
                'x = "</parameter></function>"\ny = "<parameter="\n',
                "It starts with `<tool_call><function=read><parameter=path>`.",
                '  </parameter>\n  <parameter name="limit">\n',
                CODE,
            )
        ),
        (xml("read", path="a\n<parameter=limit>\n1", limit=5), [call("read", path="a\n<parameter=limit>\n1", limit=5)]),
        (function("<parameter=path>\nb.txt\n</parameter>\n5\n</parameter>"), None),
        *(
            (function(f"<parameter=path>\nb.txt\n{tag}"), None)
            for tag in ("</parameter1>", "</para", "/parameter>", "</path>")
        ),
        (qwen("<function=read>\n<parameter=path>\nb.txt\n</parameter>\n</read>"), None),
        (function("<parameter=path>\nb.txt\n</parameter>\n<parmeter=limit>\n5\n</parameter>"), None),
        (function("<parameter=path>\nb.txt<parameter=limit>\n5\n</parameter>"), None),
        (
            function("<parameter=path>\nb.txt\n<parameter=limit>\n5.0\n</parameter>"),
            [call("read", path="b.txt", limit=5.0)],
        ),
        (function("<parameter=path>\n<p>a</p>") + "\nSent.", [call("read", path="<p>a</p>"), Text("Sent.")]),
        (written("qwen-xml", B) + "\nIt ends in </parameter>.", [B, Text("It ends in </parameter>.")]),
        (xml("read", path="a") + "\n</parameter>\n</function>\n</tool_call>", None),
        (f"The tag:\n<parameter=path>\n{written('qwen-xml', B)}", [Text("The tag:\n<parameter=path>"), B]),
        (qwen("<function=f/>"), [call("f")]),
        (function("<parameter=a>\nx\n<parameter=b>\n5\n</parameter>", name="other"), None),
        (f"<think>Not closed.\n{xml(text=CODE)}\n</think>", [Reasoning("Not closed."), call("f", text=CODE)]),
        (f"<think>Use <tool_call> now.</think>{xml()}", [Reasoning("Use <tool_call> now."), call("f")]),
        (
            f"<think>Like <function=read>\n<parameter=path>\nand so on.</think>{written('qwen-xml', B)}",
            [Reasoning("Like <function=read>\n<parameter=path>\nand so on."), B],
        ),
        (
            f"The <function=read> tag:\n{written('qwen-xml', B)}\nSent.",
            [Text("The <function=read> tag:"), B, Text("\nSent.")],
        ),
        (xml("weather", days=2, city=12), [call("weather", days=2, city="12")]),
        (xml(maybe="null", flag="True", list="[1]", mode=1), [call("f", maybe=None, flag=True, list=[1], mode="1")]),
        (
            xml(maybe=5, flag="yes", loop=1, new="{}", text=""),
            [call("f", maybe="5", flag="yes", loop=1, new={}, text="")],
        ),
        (xml(items="['a', None]", list="[a"), [call("f", items=["a", None], list="[a")]),
        (xml(items='["a" "b"]'), [call("f", items='["a" "b"]')]),
        ("<tool_call>\n<function=f>\n<parameter=text>\ncut sho", None),
    ],
    "granite": [
        ('On it. <tool_call>[{"name": "f"}, {"name": "g"}]', [Text("On it."), call("f"), call("g")]),
        ('<|tool_call|>{"name": "read", "arguments": {"path": "b.txt", "limit": 5}}', [B]),
        (written("granite", B) + " I have asked.", [B, Text("I have asked.")]),
        ("<|tool_call|>[1]", None),
        ("<think>It has no thoughts.</think>", None),
    ],
    "gpt-oss": [
        (' to=functions.f<|channel|>commentary json<|message|>{"a": 1}', [call("f", a=1)]),
        ("<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>", [Text("Wait.")]),
        (
            harmony(("commentary to=assistant<|channel|>analysis", "Hm."), ("final", "Hi")),
            [Reasoning("Hm."), Text("Hi")],
        ),
        (
            harmony(("commentary?? 2<|channel|>analysis", "Hm."), ("final <|constrain|>json", "1")),
            [Reasoning("Hm."), Text("1")],
        ),
        ("<|channel|>analysis<|message|>Hm.<|channel|>final<|message|>Hi<|end|>", [Reasoning("Hm."), Text("Hi")]),
        ("analysis<|message|>Hm.<|end|><|start|>assistantfinal<|message|>Hi", [Reasoning("Hm."), Text("Hi")]),
        (harmony(("analysis to=read code", B.arguments)), [B]),
        (harmony(("commentary to=functions.read<|channel|>commentary", B.arguments)), [B]),
        (harmony(("commentary to=functions.patch", "*** a < b\n")), [call("patch", input="*** a < b\n")]),
        (harmony(("analysis to=python", "print(1)")), [Reasoning("print(1)")]),
        (harmony(("commentary to=functions.f", "{oops")), [Text("{oops")]),
        (
            harmony(("final", "It ends in `<|end|>` or <|end|> alone.")),
            [Text("It ends in `<|end|>` or <|end|> alone.")],
        ),
        (harmony(("analysis", "An open ``` fence"), ("final", "Hi")), [Reasoning("An open ``` fence"), Text("Hi")]),
        (
            "<|channel|>analysis<|message|>Hm. <|start|>assistant<|channel|>final<|message|>Hi",
            [Reasoning("Hm."), Text("Hi")],
        ),
        (
            harmony(("final", "So:\n<|end|> ends it, and <|message|> not.")),
            [Text("So:\n<|end|> ends it, and <|message|> not.")],
        ),
        (harmony(("commentary to=functions.patch", 'json {"input": "a"}')), [call("patch", input="a")]),
        ("No header.", None),
        ("finally, no header.", None),
    ],
    "glm-4.5": [
        ("\nHi", [Text("Hi")]),
        ("\nSo\n<tool_call>f\n</tool_call>\n<tool_call>g\n</tool_call>", [Text("So"), call("f"), call("g")]),
    ],
    "glm-4.7": [
        ("Calls go between <tool_call> and </tool_call>", None),
        ("<tool_call>readpath</arg_key><arg_value>b.txt</arg_value><arg_key>limit</arg_key>5</arg_value>", [B]),
        ('<tool_call>read{"path": "b.txt", "limit": 5}</tool_call>', [B]),
        (
            written("glm-4.7", call("f", text=f"{CODE}</arg_value>!", mode="1")),
            [call("f", text=f"{CODE}</arg_value>!", mode="1")],
        ),
        ("<tool_call>weath", None),
        ("<tool_call>read<arg_key>path</arg_key><argvalue>b.txt</arg_value></tool_call>", None),
        ("<tool_call>read<arg_key>path</arg_key><arg_value>b.txt</arg_key></tool_call>", None),
        (
            "<think>Try <tool_call>read<arg_key>path</arg_key><arg_value>a... no.</think><tool_call>f</tool_call>",
            [Reasoning("Try <tool_call>read<arg_key>path</arg_key><arg_value>a... no."), call("f")],
        ),
        ("<tool_call>f<arg_key>text</arg_key></tool_call>", None),
    ],
    "deepseek-v3": [
        (
            "So" + deepseek('function<｜tool▁sep｜>f\n```json\n{"a": "```"}\n```', "function<｜tool▁sep｜>g\n{}"),
            [Text("So"), call("f", a="```"), call("g")],
        ),
        (written("deepseek-v3.1", B), [B]),
    ],
    "deepseek-v3.1": [
        (
            deepseek('f<｜tool▁sep｜>{"a": "<｜tool▁call▁end｜>"}', "g<｜tool▁sep｜>"),
            [call("f", a="<｜tool▁call▁end｜>"), call("g")],
        ),
        (deepseek("f<｜tool▁sep｜>[1]"), None),
    ],
    "deepseek-v4": [
        (written("deepseek-v4", B).partition("\n")[2], [B]),
        (written("deepseek-v4", B).replace("｜", "|"), [B]),
        (dsml(("path", "", "b.txt"), ("limit", IS_STRING, 5), name="read", section="toolcalls"), [B]),
        (dsml(("input", IS_JSON, B.arguments), name="read", section="function_calls"), [B]),
        (
            "So\n\n" + dsml(("flag", IS_STRING, 1), ("text", IS_JSON, "[1]"), ("a", IS_JSON, "yes")),
            [Text("So"), call("f", flag="1", text=[1], a="yes")],
        ),
        (dsml(("text", IS_STRING, CODE + "</｜DSML｜parameter>!")), [call("f", text=CODE + "</｜DSML｜parameter>!")]),
        (dsml(("text", ' string="maybe"', 1)), None),
        (dsml(("text", IS_STRING, 1))[:-45], None),
    ],
    "kimi": [
        (kimi("functions.read:0"), [B]),
        (kimi("functions.a.b-c:7", "{}") + kimi(" f:8 ", ' {"a": 1} '), [call("a.b-c"), call("f", a=1)]),
        *((kimi(id_), [B]) for id_ in ("functions_read_3", "functionsread3", "functions.read", "read")),
        (f"<|tool_call_section_begin|>{kimi('functions.read:0')}<|tool_call_section_end|>", [B]),
        (kimi("call_1a"), None),
        (kimi("read2"), None),
        (kimi("functions.f:0", "{cut"), None),
    ],
    "gemma4": [
        ("<|channel>thought\n<channel|>Hi", [Text("Hi")]),
        (
            "<|channel>thought\nA<channel|>Hi<|channel>thought\nB<channel|>",
            [Reasoning("A"), Text("Hi"), Reasoning("B")],
        ),
        ("<|channel>thought\n<channel|>Hi! <channel|><channel|>", [Text("Hi!")]),
        ("<|channel><|channel>thought\nHm.<channel|>Hi<channel|>", [Reasoning("Hm."), Text("Hi")]),
        (
            "So" + gemma("call:f{a:[1,^x^,{b c:None,None:true}],d:^^,e:-1.5}") + gemma("call:f{}"),
            [Text("So"), call("f", a=[1, "x", {"b c": None, "None": True}], d="", e=-1.5), call("f")],
        ),
        (gemma('call:f{a:^{b:"\\n\n<tool_call|>^, ^c^: "d,e:"}'), [call("f", a='{b:"\\n\n<tool_call|>', c="d,e:")]),
        *((gemma(body), [B]) for body in (":read{path:'b.txt',limit:5}", "call:read(path=^b.txt^, limit=5)")),
        (gemma("call:read{path:b.txt,limit:5}"), [B]),
        (gemma("call:read{limit:5,path:^b.txt}"), [call("read", limit=5, path="b.txt")]),
        (gemma("call:read{path:^b.txt,limit:5}"), None),
        (gemma("call:f{a:word}"), None),
        (gemma("call:write{content:f(a, b)^,path:it's^}"), [call("write", content="f(a, b)", path="it's")]),
        (gemma("call:read{path:1.10}"), [call("read", path="1.10")]),
        (gemma('call:read{path:^a"}'), None),
        (gemma("call:write{path:a,content:b^}"), None),
    ],
}
EVERY_CASE = [(name, text, events or [Text(text)]) for name, cases in CASES.items() for text, events in cases]


@pytest.mark.parametrize(
    ("name", "text", "expected"), EVERY_CASE, ids=[f"{case[0]}-{at}" for at, case in enumerate(EVERY_CASE)]
)
def test_answer_gives_the_expected_events_however_it_is_split(name, text, expected):
    assert read(name, [text], streams=False) == expected
    streamed = events_of(name, [text])
    assert read(name, [text]) == expected or isinstance(streamed[-1], CallBroken)
    for pieces in (list(text), *([text[:at], text[at:]] for at in range(0, len(text), 3))):
        assert events_of(name, pieces) == streamed, pieces


def test_well_formed_answers_parse_into_reasoning_text_and_calls(dialect):
    settings = {"is_reasoning": dialect in OPENS_REASONING}
    thinks, answer = dialect != "granite", ANSWERS[dialect].format("a < b \n")
    assert read(dialect, list(CALLS[dialect]), **settings) == [Reasoning(THOUGHT)] * thinks + [
        call("weather", **ARGUMENTS)
    ]
    assert read(dialect, list(answer), **settings) == [Reasoning("Easy.")] * thinks + [Text("a < b \n")]


def test_random_mix_of_answers_parses_the_same_however_it_is_split(dialect):
    rng, texts = random.Random(0), [CALLS[dialect], *(text for text, _ in CASES[dialect])]
    for _ in range(200):
        text = "".join(each[rng.choice([0, 0, 9]) : rng.choice([999, 999, 60])] for each in rng.choices(texts, k=3))
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 10, 100])))
        settings = {name: rng.random() < 0.3 for name in ("is_cut", "streams", "is_reasoning")}
        pieces = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
        assert read(dialect, pieces, **settings) == read(dialect, [text], **settings), (pieces, settings)


@pytest.mark.parametrize("name", THINKING)
def test_call_inside_a_thought_is_made_only_if_it_ends_the_answer(name):
    markup, other = written(name, B), written(name, call("read", path="c"))
    thought = f"I could write\n{markup}\nbut I need not."
    assert read(name, list(thinking(name, thought, saying(name, "Done.")))) == [Reasoning(thought), Text("Done.")]
    assert read(name, list(thinking(name, thought))) == [Reasoning(thought)]
    assert read(name, list(thinking(name, thought, other))) == [Reasoning(thought), call("read", path="c")]
    assert read(name, list(thinking(name, f"{thought}\n{other}"))) == [Reasoning(thought), call("read", path="c")]
    assert read(name, list(thinking(name, markup, saying(name, "Done.")))) == [Reasoning(markup), Text("Done.")]
    for kept in (markup, markup[:-30]):
        assert read(name, list(thinking(name, f"So:\n{kept}")), is_cut=True) == [Reasoning(f"So:\n{kept}")]


@pytest.mark.parametrize("name", THINKING)
def test_thought_that_quotes_a_call_goes_on_streaming(name):
    events = parser_for(name).feed(thinking(name, f"Like\n{written(name, B)}\nbut no.", saying(name, "好的")))
    assert [type(event) for event in events] == [Reasoning, Text]


@pytest.mark.parametrize(
    "frame", ["Like this:\n```\n{}\n```", "~~~xml\n{}\n~~~\nSee?", "Write `{}` there.", 'It is "{}", see.']
)
def test_quoted_call_stays_text(dialect, frame):
    text = frame.format(written(dialect, B))
    assert read(dialect, list(saying(dialect, text))) == [Text(text)]


@pytest.mark.parametrize("start", ["I will look. ", "A stray ` mark. ", "```py\nnever closed\n"])
def test_call_that_ends_the_answer_is_made_even_after_a_sentence_or_open_code(dialect, start):
    assert read(dialect, list(saying(dialect, start) + written(dialect, B))) == [Text(start.rstrip()), B]


def test_disallowed_call_is_left_out_with_its_markup(dialect):
    text = thinking(dialect, "", "") * (dialect != "granite") + written(
        dialect, B, call("write", path="a", content="b")
    )
    assert events_of(dialect, list(text), allows=lambda name: False) == []
    assert read(dialect, list(text), allows=lambda name: name == "write") == [call("write", path="a", content="b")]
    assert read(dialect, list(text), parallel_calls=False) == [B]


def test_without_tools_a_call_is_text(dialect):
    text = written(dialect, B)
    assert read(dialect, list(text), tools={}) == [Text(B.arguments if dialect == "gpt-oss" else text)]


def test_markers_in_grammar_constrained_text_stay_text(dialect):
    text = '{"a":"x</think><tool_call><channel|><|end|>"}'
    assert read(dialect, list(saying(dialect, text)), has_format=True) == [Text(text)]
    assert read(dialect, list(written(dialect, B)), has_format=True) == [B]


def test_strict_call_without_its_opening_tag_must_fit_the_schema():
    tools = TOOLS | {"read": Tool("read", parameters=READ, strict=True)}
    good, bad = (xml("read", path="b.txt", limit=limit).removeprefix("<tool_call>\n") for limit in (5, "five"))
    assert [read("qwen-xml", [text], tools=tools) for text in (good, bad)] == [[B], [Text(bad)]]


@pytest.mark.parametrize("name", TAGGED)
def test_string_argument_does_not_end_at_closing_tags_that_it_quotes(name):
    empty = written(name, call("write", path="a", content="HERE"))
    content = "half" + empty.partition("HERE")[2] + "\nand the other half"
    text = empty.replace("HERE", content)
    assert read(name, list(text)) == [call("write", path="a", content=content)]
    assert read(name, list(text[: text.index(" half")]), is_cut=True) == [CallCut()]


def test_text_is_passed_on_before_the_answer_ends():
    parser, pieces = parser_for("qwen-xml", is_reasoning=True), ("Hm", "\n</th", "ink>\n\nSo <", "b>")
    assert [parser.feed(piece) for piece in pieces] == [[Reasoning("Hm")], [], [Text("So")], [Text(" <b>")]]


@pytest.mark.parametrize("name", TAGGED)
def test_source_files_full_of_markers_are_whole_arguments_or_text(name):
    root, outcomes = Path(__file__).parents[2], []
    for paths in (__file__, "tests/support/answers.py", "docs/prompts.md", "src/stoker/chat/dialects/*.py"):
        files = sorted(root.glob(paths.removeprefix(f"{root}/")))
        assert files
        each = call("write", path="a", content="".join(file.read_text() for file in files))
        text = written(name, each)
        outcomes.append(read(name, [text], streams=False))
        assert outcomes[-1] in ([each], [Text(text)]), paths
    assert sum(isinstance(events[0], Text) for events in outcomes) <= 1
