"""Whatever is wrong with a body, the answer is never a 500."""

import copy
import random

import pytest

from stoker.output import Output
from tests.support.models.chat_models import MODELS, WEATHER

_TEXT = [{"type": "text", "text": "Hi"}]
_CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"city": "Oslo"}'}}
_SCHEMA = WEATHER | {"properties": WEATHER["properties"] | {"mode": {"anyOf": [{"enum": ["a"]}, {"$ref": "#"}]}}}
BODIES = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "content": _TEXT},
            {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": "a", "content": "Wet"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": _SCHEMA, "strict": True}}],
        "tool_choice": "auto",
        "response_format": {"type": "json_schema", "json_schema": {"schema": WEATHER}},
        "chat_template_kwargs": {"enable_thinking": True, "documents": [], "builtin_tools": ["python"]},
        "logit_bias": {"5": 1},
    },
    "/v1/messages": {
        "max_tokens": 1,
        "system": _TEXT,
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {"a": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": _TEXT}]},
            {"role": "assistant", "content": [{"type": "thinking", "signature": "stoker:/w=="}, *_TEXT]},
        ],
        "tools": [{"name": "f", "input_schema": _SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
    },
    "/v1/responses": {
        "input": [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
            {"type": "function_call", "call_id": "a", "name": "f", "namespace": "n", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "Wet"},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f", "parameters": _SCHEMA}]}
        ],
        "tool_choice": "required",
    },
}
VALUES = [None, True, -1, 1e308, "", '"/\\\n<|end|>é\0', "object", [], [[]], [None], ["a", 1], {}, {"type": []}, _TEXT]


def members(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from members(value[key])


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("dialect", MODELS)
def test_a_body_with_one_random_value_gets_200_or_400(servers, monkeypatch, dialect, path):
    running, rng, statuses = servers(dialect), random.Random(dialect), set()

    def submit(prompt, sampling, deliver):
        running.llm._request(prompt, sampling)
        deliver(Output(text="Hi", token_ids=[1], finish_reason="stop"))
        return lambda: None

    monkeypatch.setattr(running.llm, "submit", submit)
    for _ in range(80):
        body = copy.deepcopy(BODIES[path])
        parent, key = rng.choice(list(members(body)))
        parent[key] = rng.choice(VALUES)
        statuses.add(running.http.post(path, json=body).status_code)
        assert statuses <= {200, 400}, body
    assert statuses == {200, 400}
