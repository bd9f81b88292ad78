"""The routes that are not an API of their own, the API key, and the listening socket."""

import json

import openai
import pytest

from stoker import StokerError
from stoker.server.listen import listen
from stoker.server.served_model import default_name

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # openai says so of Completions

BODY = {"prompt": "Hi", "max_tokens": 1}


def test_models_lists_one_model_that_answers_to_any_name(client):
    [model] = client.models.list()
    assert (model.id, model.object, model.max_model_len) == ("tiny", "model", 512)
    assert client.models.retrieve("any/name") == model


def test_a_trailing_slash_is_ignored(http):
    responses = [http.get("/health/"), http.get("/v1/models/"), http.post("/v1/completions/", json=BODY)]
    assert [response.status_code for response in responses] == [200, 200, 200]
    assert responses[1].json()["object"] == "list"


def test_a_body_with_a_bom_and_a_form_content_type_is_read_as_json(http):
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert http.post("/v1/completions", content=json.dumps(BODY).encode("utf-8-sig"), headers=headers).is_success


def test_key_guards_everything_but_health_and_the_pages_files(serve, tiny_chat_model):
    running = serve(tiny_chat_model, api_key="secret")
    for path in ("/health", "/", "/page/main.js"):
        assert running.http.get(path).status_code == 200
    for path in ("/page/figures", "/metrics", "/v1/responses/a"):
        assert running.http.get(path).status_code == 401
    assert running.http.get("/metrics", headers={"x-api-key": "secret"}).status_code == 200
    assert running.client.completions.create(model="tiny", **BODY).usage.completion_tokens == 1
    with pytest.raises(openai.AuthenticationError) as raised:
        running.client.with_options(api_key="wrong").models.list()
    assert raised.value.code == "invalid_api_key"
    for headers in ({}, {"Authorization": "secret"}, {"Authorization": "Bearer clé".encode()}):
        for path in ("/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses", "/tokenize"):
            assert running.http.post(path, json=BODY, headers=headers).status_code == 401


def test_only_the_pages_own_files_are_served(http):
    assert [http.get(path).status_code for path in ("/page/none.js", "/page/..%2Fapp.py")] == [404, 404]


def test_stopped_engine_gives_503(serve, tiny_chat_model):
    running = serve(tiny_chat_model)
    running.llm.close()
    for response in (running.http.get("/health"), running.http.post("/v1/completions", json=BODY)):
        assert (response.status_code, response.json()["error"]["type"]) == (503, "server_error")


def test_a_port_in_use_is_named_in_the_error():
    with listen("127.0.0.1", 0) as first, pytest.raises(StokerError, match=r"in use.*--port"):
        listen("127.0.0.1", first.getsockname()[1])


def test_routes_answer_without_v1_and_health_with_it(serve, tiny_chat_model):
    http, key = serve(tiny_chat_model, api_key="secret").http, {"x-api-key": "secret"}
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    bodies = {"/completions": BODY, "/chat/completions/": chat, "/messages": chat, "/messages/count_tokens": chat}
    for path, body in (bodies | {"/apply-template": chat, "/responses": {"input": "Hi", "max_tokens": 1}}).items():
        assert http.post(path, json=body).status_code == 401
        reply = http.post(path, json=body, headers=key).raise_for_status()
    for path in ("/models", "/models/any", "/props", f"/responses/{reply.json()['id']}"):
        assert [http.get(path, headers=headers).status_code for headers in ({}, key)] == [401, 200]
    assert http.get("/v1/health").json() == {"status": "ok"}
    assert http.post("/messages", json={}, headers=key).json()["type"] == "error"  # Anthropic's shape
    assert http.get("/modelsx", headers=key).status_code == 404


def test_props_shows_the_defaults_that_a_request_gets(running, monkeypatch):
    monkeypatch.setattr(running.llm, "sampling_defaults", {"temperature": 0.5, "top_k": 7, "max_tokens": 3})
    props = running.http.get("/props").json()
    settings = props["default_generation_settings"]
    names = "temperature", "top_k", "top_p", "repeat_penalty", "n_predict", "seed"
    assert [settings["params"][name] for name in names] == [0.5, 7, 1, 1, 3, -1]
    assert (settings["n_ctx"], props["model_alias"], props["eos_token"]) == (512, "tiny", "<|end_of_text|>")
    assert "<|start_of_role|>" in props["chat_template"]


def test_apply_template_gives_the_prompt_that_the_model_reads(running, say):
    prompts, messages = say(running, "Yes."), [{"role": "user", "content": "Hi"}]
    body = {"messages": messages, "verbosity": "low"}
    running.http.post("/v1/chat/completions", json=body).raise_for_status()
    assert running.http.post("/apply-template", json=body).json() == {"prompt": prompts[0]}
    bare = running.http.post("/apply-template", json={"messages": messages, "add_generation_prompt": False}).json()
    assert bare["prompt"] == running.llm._tokenizer._loaded.apply_chat_template(messages, tokenize=False)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("/home/ann/models/Qwen3.6-35B-Q4_K_M.gguf", "Qwen3.6-35B-Q4_K_M"),
        ("~/big-00001-of-00003.GGUF ", "big"),
        ("owner/model-GGUF:Q4_K_M", "owner/model-GGUF:Q4_K_M"),
        ("owner/model", "owner/model"),
    ],
)
def test_a_gguf_is_served_under_its_name_and_not_its_path(model, name):
    assert default_name(model) == name
