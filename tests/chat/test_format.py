"""Renders prompts with the published templates, and checks our grammars against the answers that those models write."""

import pytest
from transformers import AutoTokenizer

from stoker import StokerError
from stoker.chat.conversation import Call, Conversation, Message, Tool
from stoker.chat.grammar.spec import AnswerConstraints
from tests.support.models.chat_models import ANSWERS, CALLS, FORGETS_REASONING, WEATHER, matcher_for, prompt_text

TOOLS = [Tool("weather", "The forecast.", WEATHER)]
QUESTION = [Message("system", "Be brief."), Message("user", "Rain?")]


def test_prompt_tokens_match_transformers(formats, chat_models, dialect):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " Rain?\n<b>a</b> "}]
    # With tools, these dialects change the system message or the order of keys, so they are compared without tools.
    is_changed = dialect in ("granite", "deepseek-v3", "deepseek-v3.1", "kimi")
    tools = [TOOLS[0].for_template()] * (not is_changed)
    oracle = AutoTokenizer.from_pretrained(chat_models(dialect))
    expected = oracle.apply_chat_template(messages, tools or None, add_generation_prompt=True)["input_ids"]
    conversation = Conversation([Message(each["role"], each["content"]) for each in messages], TOOLS[: len(tools)])
    for _ in ("first", "from the cache of turns"):
        assert formats(dialect).prepare(conversation, AnswerConstraints(), 4096).prompt == expected


def test_system_message_in_each_turn_keeps_the_prefix_and_its_reasoning(formats, dialect):
    messages, prompts = list(QUESTION), []
    for turn in range(3):
        call = Call("weather", '{"city": "Oslo"}')
        messages += [
            Message("assistant", reasoning=f"thought{turn}", calls=[call]),
            Message("tool", "Wet.", call_id=call.id),
            Message("system", f"reminder{turn}"),
        ]
        prompts.append(prompt_text(formats(dialect), Conversation(messages, TOOLS, thinking=True)))
    assert prompts[2].startswith(prompts[1]) and prompts[1].startswith(prompts[0])
    assert "reminder2" in prompts[2] and (dialect in FORGETS_REASONING or "thought0" in prompts[2])


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("qwen-xml", {}, "<think>\n$"),
        ("qwen-xml", {"effort": "none"}, "</think>\n\n$"),
        ("qwen-json", {"effort": "high", "variables": {"enable_thinking": False}}, "</think>\n\n$"),
        ("gpt-oss", {"effort": "max"}, "Reasoning: high"),
        ("gpt-oss", {"thinking": False}, "Reasoning: low"),
        ("glm-4.5", {"thinking": False}, "<think></think>$"),
        ("deepseek-v3.1", {"effort": "low"}, "<think>$"),
        ("deepseek-v4", {}, "</think>$"),
        ("deepseek-v4", {"effort": "max"}, "Reasoning Effort: Absolute maximum"),
        ("kimi", {"variables": {"enable_thinking": False}}, "</think>$"),
        ("kimi", {"effort": "high", "variables": {"thinking": False}}, "</think>$"),
        ("gemma4", {"effort": "low"}, "<|think|>"),
    ],
)
def test_effort_reaches_the_template(formats, name, settings, expected):
    assert expected in prompt_text(formats(name), Conversation(QUESTION, **settings)) + "$"


def allows(form, answer, constraints, tools=TOOLS):
    """Whether the grammar for these constraints accepts the answer as complete."""
    tokenizer = form.tokenizer
    matcher = matcher_for(form, form.prepare(Conversation(QUESTION, tools, thinking=True), constraints, 4096))
    assert not matcher.is_error(), matcher.get_error()
    ids = tokenizer.encode(answer.removesuffix("<|call|>"), 4096, add_special_tokens=False)
    return matcher.consume_tokens(ids) and matcher.is_accepting()


def test_forced_call_follows_free_reasoning_and_fits_its_schema(formats, dialect):
    good, forced = CALLS[dialect], AnswerConstraints("required")
    bad = good.replace("weather", "whether"), good.replace("2", "two"), good.replace("city", "town")
    assert allows(formats(dialect), good, forced)
    assert not any(allows(formats(dialect), each, forced) for each in (*bad, ANSWERS[dialect].format("No.")))
    assert not allows(formats(dialect), good, AnswerConstraints("required", "other"), [*TOOLS, Tool("other")])


def test_strict_tool_is_optional_but_its_calls_must_fit_the_schema(formats, dialect):
    tools, good = [Tool("weather", parameters=WEATHER, strict=True)], CALLS[dialect]
    answers = good, ANSWERS[dialect].format("No <b>."), good.replace("2", "two")
    assert [allows(formats(dialect), each, AnswerConstraints(), tools) for each in answers] == [True, True, False]
    assert formats(dialect).prepare(Conversation(QUESTION, TOOLS), AnswerConstraints(), 4096).grammar_spec is None


def test_format_applies_after_reasoning_and_still_allows_calls(formats, dialect):
    answers = *map(ANSWERS[dialect].format, ('{"city": "Oslo"}', '{"days": 1}', "12")), CALLS[dialect]
    assert [allows(formats(dialect), each, AnswerConstraints(json_schema=WEATHER)) for each in answers] == [1, 0, 0, 1]
    assert [allows(formats(dialect), each, AnswerConstraints("none", regex=r"\d+|a/b")) for each in answers] == [
        0,
        0,
        1,
        0,
    ]


def test_only_a_strict_tool_needs_a_schema_that_can_be_enforced(formats, dialect):
    schema = {"type": "object", "properties": {"city": {"type": "array", "uniqueItems": True}}, "required": ["city"]}
    assert allows(formats(dialect), CALLS[dialect], AnswerConstraints("required"), [Tool("weather", parameters=schema)])
    with pytest.raises(StokerError if dialect == "gemma4" else AssertionError, match="uniqueItems"):
        allows(formats(dialect), "", AnswerConstraints(), [Tool("weather", parameters=schema, strict=True)])


@pytest.mark.parametrize("name", ["qwen-xml", "glm-4.7", "deepseek-v4", "gemma4"])
def test_strict_tool_with_a_pattern_on_a_raw_string_is_refused(formats, name):
    tool = Tool("f", parameters={"properties": {"a": {"type": "string", "pattern": "^x$"}}}, strict=True)
    with pytest.raises(StokerError, match="pattern"):
        allows(formats(name), "", AnswerConstraints(), [tool])
