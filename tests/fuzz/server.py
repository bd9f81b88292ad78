"""Fuzzes every route that takes a body, and the grammars in them, through the application and a real engine."""

import asyncio
import json
from unittest.mock import patch

import httpx

from stoker import LLM, StokerError
from stoker.server.access import Access
from stoker.server.app import create_app
from tests.fuzz import mutations, sizes
from tests.server.test_any_body import BODIES
from tests.support.models.chat_models import EVERY_MODEL, WEATHER, byte_format, save_chat_model

_CHAT = "/v1/chat/completions"
_MOST_TOKENS = 4  # of an answer, whose length is the one cost that has no limit
_LAST_EVENTS = "data: [DONE]", "event: message_stop", "event: response.completed", "event: response.incomplete"
# It stands in for Granite's template, which is a download.
_GRANITE = "{{ tools | tojson }}{% for message in messages %}{{ message | tojson }}<|end_of_text|>{% endfor %}"
_SAMPLING = {"stop": ["ab"], "stop_token_ids": [7], "logit_bias": {"5": 1}, "cache_salt": "a", "top_k": 5}
_BODIES = [
    *BODIES.items(),
    *((path, body | _SAMPLING | {"stream": True}) for path, body in BODIES.items()),
    ("/v1/completions", {"prompt": ["Hi", [1, 2]], "n": 2, "echo": True, "logprobs": 1, "user": "a"} | _SAMPLING),
    ("/v1/completions", {"prompt": ["Hi", [1, 2]], "suffix": "there"}),
    ("/infill", {"input_prefix": "a", "input_suffix": "b", "input_extra": [{"text": "c"}], "n_indent": 1} | _SAMPLING),
    ("/v1/completions", {"prompt": "Hi", "stream": True, "guided_choice": ["yes", "no"]}),
    ("/v1/messages/count_tokens", BODIES["/v1/messages"]),
    ("/tokenize", BODIES[_CHAT]),
    ("/tokenize", {"prompt": "Hi", "return_token_strs": True}),
    ("/detokenize", {"tokens": [1, 2]}),
    ("/gpu-memory", {"gpu_memory": "1GiB"}),
]


class Servers:
    """One application for each dialect. A refusal is raised as a `StokerError`, and a bug as itself."""

    def __init__(self, folder):
        self._run, self.llms, self._clients = asyncio.Runner().run, {}, {}
        byte_format(granite := folder / "tokenizer", "granite", _GRANITE, ["<|end_of_text|>", "<|tool_call|>"])
        for dialect in EVERY_MODEL:
            model = save_chat_model(folder / dialect, dialect, granite)
            self.llms[dialect] = llm = LLM(model, device="cpu", moe_cpu_threads=1)
            transport = httpx.ASGITransport(create_app(llm, "tiny", Access(), dialect))
            self._clients[dialect] = httpx.AsyncClient(transport=transport, base_url="http://localhost")

    def post(self, dialect, path, body):
        body = body | {"n_predict": _MOST_TOKENS}
        if isinstance(body.get("max_tokens"), int):  # Messages reads only this
            body["max_tokens"] = min(body["max_tokens"], _MOST_TOKENS)
        response = self._run(self._clients[dialect].post(path, content=json.dumps(body)))
        assert response.status_code < 500, response.text
        if response.is_error:
            message = response.json()["error"]["message"]
            assert 0 < len(message) < 2000, f"a refusal of {len(message)} characters: {message[:200]}"
            raise StokerError(message)
        if response.headers["content-type"].startswith("text/event-stream"):
            last = response.text.split("\n\n")[-2]
            assert last.startswith(_LAST_EVENTS), last
        else:
            response.json()


def bodies(folder):
    servers = Servers(folder)

    def attempt(rng):
        path, body = rng.choice(_BODIES)
        for change in rng.choice([[mutations.of_tree], [sizes.grown], [sizes.grown, sizes.grown]]):
            body = change(rng, body)
        servers.post(rng.choice(sorted(EVERY_MODEL)), path, body)

    return attempt


def grammars(folder):
    servers = Servers(folder)

    def attempt(rng):
        dialect = rng.choice(sorted(EVERY_MODEL))
        tokenizer = servers.llms[dialect]._tokenizer
        # Otherwise a large tool would be refused as beyond the context, and its grammar never be used.
        with patch.object(tokenizer, "encode_rendered", return_value=[1]):
            servers.post(dialect, _CHAT, {"messages": [{"role": "user", "content": "Hi"}], "seed": 0} | _demand(rng))

    return attempt


def _demand(rng):
    kind = rng.choice(["tools", "tools", "json_schema", "guided_regex", "grammar"])
    if kind in ("guided_regex", "grammar"):
        text = (sizes.grammar if kind == "grammar" else sizes.regex)(rng)
        return {kind: mutations.of_text(rng, [text]) if rng.random() < 0.2 else text}
    schema = sizes.schema(rng) if rng.random() < 0.7 else sizes.grown(rng, WEATHER)
    schema = mutations.of_tree(rng, schema) if rng.random() < 0.2 else schema
    if kind == "json_schema":
        return {kind: schema}
    function = {"name": "f", "parameters": schema, "strict": rng.random() < 0.7}
    return {"tools": [{"type": "function", "function": function}], "tool_choice": rng.choice(["auto", "required"])}
