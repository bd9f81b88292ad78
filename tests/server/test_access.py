"""Checks of Host, Origin and the API key, and other guards against what a client sends."""

import json
import logging
import shutil

import anthropic
import openai
import pytest

from stoker import StokerError
from stoker.server import generation
from stoker.server.access import Access

BODY = {"prompt": "Hi", "max_tokens": 1}
HELLO = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "my secret"}]}


def status(http, **headers):
    return http.post("/v1/completions", json=BODY, headers=headers).status_code


def test_foreign_hosts_and_origins_get_403(http):
    own = ({"host": "LocalHost:1"}, {"host": "[::1]:1"}, {"origin": str(http.base_url).rstrip("/")})
    foreign = (
        {"origin": "https://page.example"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"host": "page.example:1919", "origin": "http://page.example:1919"},
        {"host": "127.0.0.1.page.example"},
    )
    assert [status(http, **headers) for headers in own + foreign] == [200] * len(own) + [403] * len(foreign)
    preflight = http.options("/v1/completions", headers={"origin": "https://page.example"})
    assert "access-control-allow-origin" not in preflight.headers


def test_allowed_host_and_cors_origin_are_accepted(serve, tiny_chat_model):
    http = serve(tiny_chat_model, hosts=["https://LLM.example/"], origins=["HTTPS://ui.example:443/"]).http
    assert status(http, host="llm.example:8443") == status(http, origin="https://llm.example") == 200
    assert [status(http, origin=f"{scheme}://ui.example") for scheme in ("https", "http")] == [200, 403]
    asked = {"origin": "https://ui.example", "access-control-request-method": "POST"}
    assert http.options("/v1/messages", headers=asked).headers["access-control-allow-origin"] == "https://ui.example"
    with pytest.raises(StokerError, match="scheme"):
        Access.of(None, [], ["ui.example"])


def test_messages_errors_have_anthropics_shape(serve, tiny_chat_model):
    claude = serve(tiny_chat_model, api_key="secret").claude
    assert claude.messages.create(**HELLO).usage.output_tokens == 1
    with pytest.raises(anthropic.AuthenticationError) as raised:
        claude.with_options(api_key="wrong").messages.create(**HELLO)
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "authentication_error")


def test_a_full_queue_is_a_429(client, monkeypatch):
    monkeypatch.setattr(generation, "MAX_EXTRA_CHOICES", 1)
    assert len(client.chat.completions.create(**HELLO, n=2).choices) == 2
    with pytest.raises(openai.RateLimitError, match="limit of 1 choices"):
        client.chat.completions.create(**HELLO, n=3)


@pytest.mark.parametrize(("depth", "expected"), [(190, 200), (201, 400)])
def test_json_nested_too_deeply_is_refused(http, depth, expected):
    body = json.dumps(BODY)[:-1] + f', "unknown": {"[" * depth}{"]" * depth}}}'
    assert http.post("/v1/completions", content=body).status_code == expected


@pytest.mark.parametrize("field", ["tools", "chat_template_kwargs"])
@pytest.mark.parametrize(("depth", "cause"), [(1, "the context holds"), (180, "nest too much")])
def test_a_deep_list_is_refused_before_the_template_indents_it(http, field, depth, cause):
    values = json.loads("[" * depth + ",".join("0" * 120_000) + "]" * depth)
    tool = {"type": "function", "function": {"name": "f", "parameters": {"enum": values}}}
    given = [tool] if field == "tools" else {"controls": tool}
    reply = http.post("/v1/chat/completions", json={**HELLO, field: given})
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


def test_a_template_runs_in_a_sandbox_and_no_prompt_is_logged(serve, tiny_chat_model, tmp_path, caplog):
    model = shutil.copytree(tiny_chat_model, tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ messages.__class__.__base__ if peek else messages[0].content }}")
    with caplog.at_level(logging.INFO, "stoker"):
        client = serve(model).client
        client.chat.completions.create(**HELLO)
        with pytest.raises(openai.BadRequestError, match="unsafe"):
            client.chat.completions.create(**HELLO, extra_body={"chat_template_kwargs": {"peek": True}})
        with pytest.raises(openai.BadRequestError, match="cannot use tools"):
            client.chat.completions.create(**HELLO, tools=[{"type": "function", "function": {"name": "f"}}])
    assert caplog.text and "secret" not in caplog.text
