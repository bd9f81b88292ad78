"""A malformed request gets a 4xx that names its mistake, and leaves the engine running."""

import json

import openai
import pytest

from stoker.server.body import MAX_TEXT_BYTES

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
GOOD = {"messages": [{"role": "user", "content": "Hi"}], "prompt": "Hi", "max_tokens": 1}


def refusal(response, status=400):
    assert response.status_code == status
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["type"] == "invalid_request_error"
    return error["message"]


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": value}}}


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": "Hi"}, "messages"),
        (CHAT, {"messages": ["Hi"]}, "messages[0]"),
        (CHAT, {"messages": [{"role": "pirate", "content": "Hi"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "tool", "content": "4", "tool_call_id": 1}]}, "tool_call_id"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{"id": "a"}]}]}, "tool_calls"),
        (CHAT, user(None), "content"),
        (CHAT, user(5), "messages[0].content"),
        (CHAT, user([{"type": "text"}]), "messages[0].content[0]"),
        (CHAT, user("\ud83d"), "JSON"),
        (CHAT, {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        (CHAT, {"reasoning_effort": "great"}, "reasoning_effort"),
        (CHAT, {"structured_outputs": {"regex": "(a"}}, "regex"),
        (CHAT, schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (CHAT, schema({"title": "a" * 2**22}), "4 MiB"),
        (CHAT, {"logit_bias": {"99999": 1}}, "logit_bias"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, {"logit_bias": {"5": 101}}, "logit_bias"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 1000}, "top_logprobs"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"top_p": 1.5}, "top_p"),
        (CHAT, {"seed": 2**70}, "seed"),
        (CHAT, {"stop": [1]}, "stop"),
        (CHAT, {"n": 0}, "n"),
        (CHAT, {"n": 10**6}, "128"),
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": ["Hi", []]}, "prompt"),
        (COMPLETIONS, {"prompt": [1, "Hi"]}, "prompt"),
        (COMPLETIONS, {"prompt": [1.5]}, "prompt"),
        (COMPLETIONS, {"prompt": [True]}, "prompt"),
        (COMPLETIONS, {"prompt": [-1]}, "oken"),
        (COMPLETIONS, {"prompt": [2**70], "echo": True}, "oken"),
        (COMPLETIONS, {"prompt": ["Hi"] * 100, "n": 100}, "4096"),
        (COMPLETIONS, {"max_tokens": -2}, "max_tokens"),
        (COMPLETIONS, {"logprobs": True}, "logprobs"),
        (COMPLETIONS, {"suffix": "end", "echo": True}, "suffix"),
        (COMPLETIONS, {"best_of": 3}, "best_of"),
    ],
)
def test_bad_field_is_named(http, path, fields, named, stream):
    assert named in refusal(http.post(path, content=json.dumps(GOOD | fields | {"stream": stream})))


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b"\xff", b'{"top_p": NaN}', b"[" * 5000], ids=range(7))
def test_a_body_that_is_not_a_json_object_is_refused(http, body):
    assert "JSON" in refusal(http.post(CHAT, content=body))


def test_a_body_over_the_limit_gets_413(http):
    assert "32 MiB" in refusal(http.post(CHAT, content=b" " * (MAX_TEXT_BYTES + 1)), 413)


@pytest.mark.parametrize("field", ["prompt", "guided_regex", "metadata"])
def test_letters_outside_an_image_count_as_text_though_they_look_like_base64(http, monkeypatch, field):
    monkeypatch.setattr("stoker.server.body.MAX_TEXT_BYTES", 1 << 20)
    body = {"model": "m", "prompt": "Hi", field: "a" * (2 << 20)}
    assert "1 MiB" in refusal(http.post("/v1/completions", json=body), 413)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_context_gets_context_length_exceeded(client, stream):
    with pytest.raises(openai.BadRequestError, match="512") as raised:
        client.chat.completions.create(model="tiny", stream=stream, **user("word " * 600))
    assert raised.value.code == "context_length_exceeded"


def test_a_wrong_path_or_method_gets_an_error_in_json(http):
    assert "/v1/nothing" in refusal(http.get("/v1/nothing"), 404)
    assert "GET" in refusal(http.get(CHAT), 405)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-300},
        {"temperature": 1e300},
        {"top_p": 0},
        {"top_k": 10**30},
        {"min_p": 1},
        {"seed": 2**64 - 1, "n": 2},
        {"seed": -(2**63), "n": 2},
        {"max_tokens": 10**30, "prompt": [100] * 510},
        {"stop_token_ids": [10**30]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_extreme_values_do_not_stop_the_engine(http, fields):
    assert http.post(COMPLETIONS, json=GOOD | fields).status_code in (200, 400)
    assert http.post(COMPLETIONS, json=GOOD).status_code == 200
