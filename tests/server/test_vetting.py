"""A client's schema or grammar cannot crash the server or hold up its other clients."""

import http.client
import json
import queue
import threading

import pytest

from stoker.chat.grammar import sandbox, vetting
from stoker.errors import EngineError
from stoker.server.fields.format import MAX_CHOICES
from tests.support.sandboxed import chain_of_references

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}], "prompt": "Hi", "max_tokens": 4}
CHAIN = chain_of_references(1000)
FORCED = {"tools": [{"function": {"name": "f", "parameters": CHAIN}}], "tool_choice": "required"}


@pytest.fixture(scope="module")
def running(servers):
    return servers("qwen-json")


@pytest.mark.parametrize(
    ("path", "fields", "field", "limit"),
    [
        (CHAT, FORCED, "tools", "4 MiB of stack"),
        (CHAT, FORCED | {"tool_choice": "auto", "json_schema": CHAIN}, "json_schema", "4 MiB of stack"),
        (COMPLETIONS, {"structured_outputs": {"json": CHAIN}}, "structured_outputs.json", "4 MiB of stack"),
        (COMPLETIONS, {"guided_choice": ["a"] * (MAX_CHOICES + 1)}, "guided_choice", str(MAX_CHOICES)),
        pytest.param(CHAT, {"guided_regex": "a?" * 50_000}, "guided_regex", "the limit of", marks=pytest.mark.slow),
    ],
    ids=["forced_tool", "format_beside_tools", "completion", "choices", "regex"],
)
def test_a_refusal_names_the_field_and_the_limit_before_any_stream(running, path, fields, field, limit):
    response = running.http.post(path, json=HI | fields | {"stream": True})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, field)
    assert field in error["message"] and limit in error["message"]
    assert running.http.post(path, json=HI | {"guided_regex": "a+"}).status_code == 200


def test_choices_share_one_compiled_grammar_and_match_independently(running, monkeypatch):
    compiled, new_matcher = [], vetting.new_matcher
    monkeypatch.setattr(vetting, "new_matcher", lambda *given: compiled.append(given) or new_matcher(*given))
    body = {"prompt": "Hi", "n": 16, "seed": 1, "guided_choice": ["a1x", "b2y", "c3z"]}
    texts = {choice["text"] for choice in running.http.post(COMPLETIONS, json=body).json()["choices"]}
    assert len(compiled) == 1 and len(texts) > 1 and texts <= {"a1x", "b2y", "c3z"}


def test_vetting_holds_up_no_other_request_and_stops_when_its_clients_leave(running, monkeypatch):
    grammars, asked, settled = running.llm._tokenizer.grammars, queue.SimpleQueue(), queue.SimpleQueue()
    compile_grammar = grammars.compile

    def until_cancelled(self, call, seconds, wanted):
        ended = threading.Event()
        wanted.add_done_callback(lambda _: ended.set())
        ended.wait(60)
        raise EngineError

    def noted(grammar_spec):
        asked.put(wanted := compile_grammar(grammar_spec))
        return wanted

    monkeypatch.setattr(sandbox.Sandbox, "run", until_cancelled)
    monkeypatch.setattr(grammars, "compile", noted)
    clients = [http.client.HTTPConnection(running.http.base_url.netloc.decode()) for _ in range(6)]
    for number, client in enumerate(clients):
        body = HI | {"n": 128, "json_schema": {"description": f"{number}" * 28_000}}
        client.request("POST", CHAT, json.dumps(body), {"Content-Type": "application/json"})
    futures = [asked.get(timeout=60) for _ in clients]
    assert running.http.post(CHAT, json=HI).status_code == 200
    assert not any(each.done() for each in futures)
    for client in clients:
        client.close()
    for each in futures:
        each.add_done_callback(settled.put)
    assert all(settled.get(timeout=60).cancelled() for _ in futures)
