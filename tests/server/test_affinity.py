"""Which requests count as one conversation."""

import json

import pytest

from stoker.server.replicas.affinity import Affinity


def key(session="", **fields):
    return Affinity.of(json.dumps(fields).encode(), session).key


def said(role, content):
    return {"role": role, "content": content}


def test_a_chat_keeps_its_key_and_another_with_the_same_system_prompt_has_its_own():
    first = [said("system", "Be brief."), said("user", "Why?")]
    later = [*first, said("assistant", None), said("tool", "42"), said("user", "And?")]
    assert key(messages=first) == key(messages=later, temperature=1) != key(messages=[first[0], said("user", "How?")])


def test_claude_codes_moving_marks_do_not_change_the_key():
    marked = [said("user", [{"type": "text", "text": "Why?", "cache_control": {"type": "ephemeral"}}])]
    later = [said("user", "Why?"), said("assistant", "So."), said("user", "And?")]
    assert key(messages=marked, system="cch=1") == key(messages=later, system="cch=2") != ""


def test_a_responses_input_may_be_text_and_then_items():
    items = [said("user", [{"type": "input_text", "text": "Why?"}]), {"type": "reasoning"}, said("user", "And?")]
    assert key(input="Why?") == key(input=items) != key(input="How?")


@pytest.mark.parametrize("start", ["word " * 300, list(range(1500))])
def test_a_prompt_keeps_its_key_as_it_grows(start):
    assert key(prompt=start) == key(prompt=start + start[:7]) != key(prompt=start[1:])


def test_a_client_may_name_its_conversation():
    assert key(input="a", prompt_cache_key="k") == key(input="b", prompt_cache_key="k") != key(input="a")
    assert key("s", input="a", prompt_cache_key="k") == key("s", input="b") != key("t", input="b")


@pytest.mark.parametrize(
    "body", [b"", b"\xff", b"[1]", b"[" * 9999, b'{"messages": [3], "previous_response_id": 3}', b'{"prompt": 1}']
)
def test_a_wrong_body_may_go_anywhere(body):
    assert Affinity.of(body) == Affinity("", "")
