"""The OpenAPI schema, and schemathesis run against it."""

import subprocess
import sys
from dataclasses import replace

import pytest
from jsonschema_rs import Draft202012Validator

from tests.server.test_any_body import BODIES

_HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
_ENDS = ("minimum", -1), ("maximum", 1)
EXAMPLES = [  # a path, a body, and whether that is well formed
    *((path, body | {"max_tokens": 1, "max_output_tokens": 1}, True) for path, body in BODIES.items()),
    ("/v1/chat/completions", _HI | {"stop": "a", "tool_choice": "none"}, True),
    ("/v1/chat/completions", _HI | {"messages": [{"role": "robot", "content": "Hi"}]}, False),
    ("/v1/chat/completions", _HI | {"tool_choice": "some"}, False),
    ("/v1/chat/completions", _HI | {"n": 129}, False),
    ("/v1/messages", {"messages": _HI["messages"]}, False),
    ("/v1/messages/count_tokens", {"messages": _HI["messages"], "system": "Be brief"}, True),
    ("/v1/responses", {"input": "Hi", "max_output_tokens": 1}, True),
    ("/v1/responses", {"input": 5}, False),
    *(("/v1/completions", {"prompt": prompt, "max_tokens": 0}, True) for prompt in ("Hi", [1], [[1], "Hi"])),
    ("/v1/completions", {"prompt": [1, "Hi"]}, False),
    ("/tokenize", {"prompt": "Hi"}, True),
    ("/tokenize", _HI, True),
    ("/tokenize", {}, False),
    ("/detokenize", {"tokens": "Hi"}, False),
]


@pytest.fixture(scope="module")
def running(servers):
    return servers("kimi")


@pytest.fixture(scope="module")
def document(running):
    return running.http.get("/openapi.json").json()


def test_the_schema_and_the_server_agree_on_what_is_well_formed(http, document):
    for path, body, is_good in EXAMPLES:
        schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        is_valid = Draft202012Validator(schema | {"components": document["components"]}).is_valid(body)
        assert (is_valid, http.post(path, json=body).status_code) == (is_good, 200 if is_good else 400), body


def test_the_server_enforces_the_ranges_in_the_schema(http, document):
    fields = document["components"]["schemas"]["CompletionFields"]["properties"]
    ends = [(name, field[end], step) for name, field in fields.items() for end, step in _ENDS if end in field]
    assert len(ends) > 12
    for name, end, step in ends:
        bodies = ({"prompt": "Hi", "max_tokens": 1, name: value} for value in (end, end + step))
        assert [http.post("/v1/completions", json=body).status_code for body in bodies] == [200, 400], name


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("number", [2**64, 10**400], ids=["beyond_64_bits", "beyond_a_float"])
def test_a_huge_number_in_a_tool_schema_is_no_server_error(running, number, strict):
    parameters = {"type": "object", "properties": {"a": {"type": "integer", "maximum": number}}}
    tools = [{"function": {"name": "f", "parameters": parameters, "strict": strict}}]
    response = running.http.post("/v1/chat/completions", json=_HI | {"tools": tools, "tool_choice": "required"})
    assert response.status_code in ((200, 400) if strict else (200,))


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(serve, chat_models, tmp_path, monkeypatch, caplog):
    running, answers = serve(chat_models("kimi"), api_key="secret", moe_cpu_threads=1), []
    submit = running.llm.submit

    def submit_short(prompt, sampling, deliver):
        answers.append(prompt)
        return submit(prompt, replace(sampling, max_tokens=min(2, sampling.max_tokens or 2)), deliver)

    monkeypatch.setattr(running.llm, "submit", submit_short)
    assert running.http.get("/openapi.json").status_code == 401
    address = str(running.http.base_url).rstrip("/")
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{address}/openapi.json", "--url", address]
    command += ["--header", "Authorization: Bearer secret", "--checks", "not_a_server_error", "--max-redirects", "0"]
    command += ["--phases", "coverage,fuzzing", "--seed", "1", "--max-examples", "25", "--generation-database", "none"]
    command += ["--suppress-health-check", "all", "--request-timeout", "60"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=1200)
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    assert len(answers) > 100 and not running.llm.error
    assert "A request has failed" not in caplog.text  # in a stream, whose status is 200
