# ruff: noqa: RUF001
"""Checks our parsers, grammars and prompts against tool calls as the published templates write them."""

import json
import random
from dataclasses import asdict, replace

import pytest
from transformers import AutoTokenizer

from stoker import StokerError
from stoker.chat.conversation import Conversation, Message, Tool
from stoker.chat.grammar.spec import AnswerConstraints
from tests.support.answers import call_of, read
from tests.support.models.chat_models import BORROWED_MODELS, byte_format, matcher_for, prompt_text, published

QUESTION = Message("user", "Plan it.")
TREE = {
    "type": "object",
    "properties": {
        "id": {"type": "integer", "minimum": 0},
        "kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2},
    },
    "required": ["id"],
    "additionalProperties": False,
}
SCHEMA = {
    "type": "object",
    "properties": {  # sorted, as Gemma writes them
        "any": {},
        "mode": {"enum": ["a", "1"]},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"type": "string"}, "minItems": 1},
        "text": {"type": "string"},
        "tree": {"$ref": "#/$defs/tree"},
    },
    "required": ["text"],
    "additionalProperties": False,
    "$defs": {"tree": TREE},
}
TOOLS = [Tool("plan", parameters=SCHEMA, strict=True), Tool("rest"), Tool("wait", parameters={"properties": {}})]
GOOD = {
    "any": [1.5, True, {"a": [None, "b"]}, []],
    "mode": ["a", "1"],
    "note": [None, "12"],
    "tags": [["x"], ["", "y, z"]],
    "text": ["", ' if a < b: {"c"}\n\t\\n\n', "7"],
    "tree": [{"id": 0}, {"id": 1, "kids": [{"id": 2, "kids": []}, {"id": 3}]}],
}
BAD = [{"mode": "b"}, {"tags": []}, {"tree": {}}, {"tree": {"id": -1}}, {"tree": {"id": 0, "kids": [{"id": 0}] * 3}}]


def written(form, calls):
    """Returns these calls as the template writes them, from the first opening marker to the last closing one."""
    text = prompt_text(
        form, Conversation([QUESTION, Message("assistant", calls=calls)], thinking=True), opens_answer=False
    )
    end = form.dialect.syntax.last_closer
    return text[text.index(form.dialect.call_markers[0]) : text.rindex(end) + len(end)]


def turn_for(form, constraints):
    return form.prepare(Conversation([QUESTION], TOOLS, thinking=False), constraints, 1 << 16)


def fits(form, turn, text):
    matcher = matcher_for(form, turn)
    assert not matcher.is_error(), matcher.get_error()
    ids = form.tokenizer.encode(text, 1 << 16, add_special_tokens=False)
    return matcher.consume_tokens(ids) and matcher.is_accepting()


@pytest.mark.parametrize("name", BORROWED_MODELS)
def test_calls_written_by_the_template_parse_back_and_fit_the_grammar(formats, name):
    form, rng = formats(name), random.Random(0)
    turn = turn_for(form, AnswerConstraints("required"))
    for _ in range(20):
        values = {key: rng.choice(each) for key, each in GOOD.items() if key == "text" or rng.random() < 0.5}
        calls = [call_of("plan", values), call_of("rest", {"a": [1]}), call_of("wait", {})][: rng.randint(1, 3)]
        text = written(form, calls)
        assert read(name, [text], tools=turn.parser_config.tools) == calls
        assert fits(form, turn, text), text
    for values in [{"mode": "a"}, *(dict(sorted((each | {"text": ""}).items())) for each in BAD)]:
        assert not fits(form, turn, written(form, [call_of("plan", values)])), values
    single, call = turn_for(form, AnswerConstraints("required", parallel_calls=False)), call_of("wait", {})
    assert [fits(form, single, written(form, [call] * count)) for count in (1, 2)] == [True, False]


def rounds(step=-1):
    """Returns two rounds of two calls each. The results come back in reverse order unless `step` is 1."""
    messages = [Message("system", "Be brief."), QUESTION]
    for round_ in "ab":
        calls = [call_of("plan", {"text": f"{round_}{n}"}) for n in range(2)]
        results = [Message("tool", f"done {call.values['text']}", call_id=call.id) for call in calls[::step]]
        messages += [Message("assistant", f"Round {round_}.", calls=calls), *results]
    return messages


@pytest.mark.parametrize("name", BORROWED_MODELS)
def test_results_are_shown_in_the_order_of_their_calls_and_after_their_text(formats, name):
    prompt = prompt_text(formats(name), Conversation(rounds(), TOOLS))
    places = [prompt.index(part) for part in ("Round a", "done a0", "done a1", "Round b", "done b0", "done b1")]
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("name", "template", "sound"),
    [
        ("deepseek-v3", "deepseekv3_v2", "deepseekv3_v2"),
        ("deepseek-v3", "deepseekv3_v3", "deepseekv3_v4"),  # V3's template garbles calls, and V3-0324's does not
        ("deepseek-v3.1", "deepseekv3_v5", "deepseekv3_v5"),
    ],
)
def test_deepseek_calls_as_text_match_a_correct_published_template(chat_models, tmp_path, name, template, sound):
    messages, turns = rounds(step=1), []
    for message in messages:
        calls = [{"type": "function", "function": asdict(call)} for call in message.calls]
        turns.append({"role": message.role, "content": message.text} | ({"tool_calls": calls} if calls else {}))
    oracle = AutoTokenizer.from_pretrained(chat_models(name))
    expected = oracle.apply_chat_template(turns, chat_template=published(sound), tokenize=False)
    form = byte_format(tmp_path, name, published(template))
    assert prompt_text(form, Conversation(messages), opens_answer=False) == expected
    assert json.dumps(SCHEMA) in prompt_text(form, Conversation([QUESTION], TOOLS)).partition(QUESTION.text)[0]


def test_kimi_prompt_replaces_the_client_call_ids(formats):
    prompt = prompt_text(formats("kimi"), Conversation(rounds(), TOOLS))
    assert "functions.plan:3<|tool_call_argument_begin|>" in prompt and "of functions.plan:2\ndone b0" in prompt


def test_deepseek_v4_keeps_earlier_reasoning_only_with_tools(formats):
    messages = [Message("user", "A"), Message("assistant", "B", "Hm."), Message("user", "C")]
    chat, form = Conversation(messages, thinking=True), formats("deepseek-v4")
    assert prompt_text(form, chat) == (
        "<｜begin▁of▁sentence｜><｜User｜>A<｜Assistant｜></think>B<｜end▁of▁sentence｜><｜User｜>C<｜Assistant｜><think>"
    )
    assert "<think>Hm.</think>B" in prompt_text(form, replace(chat, tools=TOOLS))
    assert "Hm." not in prompt_text(form, replace(chat, tools=TOOLS, thinking=False))


@pytest.mark.parametrize(
    ("config", "encoder", "high", "most"),
    [
        ({}, None, "<｜User｜>", "Reasoning Effort: Absolute maximum"),
        ({"dspark_block_size": 5}, None, "Reasoning Effort: Absolute maximum", "Reasoning Effort: Beyond maximum"),
        ({}, "Beyond maximum", "Reasoning Effort: Absolute maximum", "Reasoning Effort: Beyond maximum"),
        ({"dspark_block_size": 5}, "Absolute maximum", "<｜User｜>", "Reasoning Effort: Absolute maximum"),
    ],
)
def test_each_deepseek_v4_release_gets_its_own_effort_prompt(tmp_path, config, encoder, high, most):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v4"} | config))
    if encoder:
        (tmp_path / "encoding").mkdir()
        (tmp_path / "encoding" / "encoding_dsv4.py").write_text(f"raise SystemExit('Reasoning Effort: {encoder}')")
    form = byte_format(tmp_path, "deepseek-v4", None)
    for effort, start in [("low", "<｜User｜>"), ("high", high), ("xhigh", most), ("max", most)]:
        prompt = prompt_text(form, Conversation([QUESTION], effort=effort))
        assert prompt.startswith(f"<｜begin▁of▁sentence｜>{start}")
        assert start == "<｜User｜>" or prompt.count("Reasoning Effort") == prompt.count(".\n\n<｜User｜>") == 1


@pytest.mark.parametrize(("effort", "shown"), [("low", "low"), ("high", "xhigh"), ("max", "xhigh")])
def test_qwen3_8_gets_an_effort_that_its_template_takes(tmp_path, effort, shown):
    form = byte_format(tmp_path, "qwen-xml", published("qwen3_8"))
    assert f"effort is set to {shown}." in prompt_text(form, Conversation([QUESTION], effort=effort))


def test_chain_of_references_that_is_too_long_for_gemma_is_refused(formats):
    links = {str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(2000)}
    tool = Tool("f", parameters={"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": links}, strict=True)
    with pytest.raises(StokerError, match="too deeply"):
        matcher_for(
            formats("gemma4"), formats("gemma4").prepare(Conversation([QUESTION], [tool]), AnswerConstraints(), 1 << 20)
        )
