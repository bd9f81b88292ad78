"""The routes that are not an API of their own, the API key, and the listening socket."""

import json

import openai
import pytest

from stoker import StokerError
from stoker.server.listen import listen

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
