"""The key that keeps a conversation on one replica is the same in all of its turns."""

import json

import pytest

from stoker.server.replicas.affinity import Affinity


def key(session="", **fields):
    return Affinity.of(json.dumps(fields).encode(), session).key


def message(role, content):
    return {"role": role, "content": content}


def test_a_chat_keeps_its_key_and_another_with_the_same_system_prompt_has_its_own():
    first = [message("system", "Be brief."), message("user", "Why?")]
    later = [*first, message("assistant", None), message("tool", "42"), message("user", "And?")]
    assert (
        key(messages=first) == key(messages=later, temperature=1) != key(messages=[first[0], message("user", "How?")])
    )


def test_cache_control_and_the_system_field_do_not_change_the_key():
    marked = [message("user", [{"type": "text", "text": "Why?", "cache_control": {"type": "ephemeral"}}])]
    later = [message("user", "Why?"), message("assistant", "So."), message("user", "And?")]
    assert key(messages=marked, system="cch=1") == key(messages=later, system="cch=2") != ""


def test_responses_input_has_the_same_key_as_text_and_as_items():
    items = [message("user", [{"type": "input_text", "text": "Why?"}]), {"type": "reasoning"}, message("user", "And?")]
    assert key(input="Why?") == key(input=items) != key(input="How?")


@pytest.mark.parametrize("start", ["word " * 300, list(range(1500))])
def test_a_prompt_keeps_its_key_as_it_grows(start):
    assert key(prompt=start) == key(prompt=start + start[:7]) != key(prompt=start[1:])


def test_session_id_and_prompt_cache_key_override_the_content():
    assert key(input="a", prompt_cache_key="k") == key(input="b", prompt_cache_key="k") != key(input="a")
    assert key("s", input="a", prompt_cache_key="k") == key("s", input="b") != key("t", input="b")


@pytest.mark.parametrize(
    "body", [b"", b"\xff", b"[1]", b"[" * 9999, b'{"messages": [3], "previous_response_id": 3}', b'{"prompt": 1}']
)
def test_a_malformed_body_has_no_affinity(body):
    assert Affinity.of(body) == Affinity("", "")
