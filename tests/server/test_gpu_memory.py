"""`/gpu-memory` lowers and restores the budget of a running server, and `/sleep` frees all of it."""

import pytest

from tests.server.conftest import serving
from tests.support.sleeping import stand_in_for_a_gpu

HELLO = {"model": "m", "max_tokens": 8, "temperature": 0, "messages": [{"role": "user", "content": "Hello"}]}
KEY = {"x-api-key": "secret"}


@pytest.fixture(scope="module")
def cached(tiny_chat_model):
    with serving(tiny_chat_model, api_key="secret", moe_backend="offload", moe_cache_rate=0.9) as running:
        yield running


def post(running, size, headers=KEY):
    return running.http.post("/gpu-memory", json={"gpu_memory": size}, headers=headers)


def test_a_lower_budget_shrinks_the_cache_and_keeps_the_answer(cached):
    whole, answer = cached.http.get("/gpu-memory", headers=KEY).json(), cached.client.chat.completions.create(**HELLO)
    lowered = post(cached, whole["used_bytes"] - 1).json()
    assert lowered["expert_slots"] < whole["expert_slots"] and lowered["used_bytes"] <= lowered["limit_bytes"]
    assert cached.client.chat.completions.create(**HELLO).choices == answer.choices
    assert post(cached, " 512 gb").json() == whole


def test_gpu_memory_needs_the_api_key(cached):
    assert cached.http.get("/gpu-memory").status_code == post(cached, "8GiB", headers={}).status_code == 401


@pytest.mark.parametrize(
    ("size", "words"), [("1MiB", "cannot be less than"), (8, "with its unit"), ("much", "8GiB"), (None, "gpu_memory")]
)
def test_an_invalid_or_too_small_budget_changes_nothing(cached, size, words):
    before, reply = cached.llm.gpu_memory(), post(cached, size)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]
    assert cached.llm.gpu_memory() == before


def test_only_a_request_for_an_answer_wakes_a_sleeping_server(serve, tiny_chat_model, monkeypatch):
    card = stand_in_for_a_gpu(monkeypatch)
    running = serve(tiny_chat_model, moe_backend="offload", moe_cache_rate=0.9, moe_collect_stats=True)
    answer, http = running.client.chat.completions.create(**HELLO), running.http
    assert http.post("/sleep").json() == {"is_sleeping": True}
    for path in ("/health", "/metrics", "/v1/models", "/gpu-memory", "/page/figures"):
        assert http.get(path).status_code == 200
    assert http.post("/tokenize", json={"prompt": "Hi"}).status_code == 200
    assert http.get("/props").json()["is_sleeping"] and http.get("/is_sleeping").json()["is_sleeping"]

    card.free_bytes = 0
    for refused in (http.post("/wake_up"), http.post("/v1/chat/completions", json=HELLO)):
        assert refused.status_code == 503 and "cannot wake" in refused.json()["error"]["message"]
    assert http.get("/health").status_code == 200

    card.free_bytes = 1 << 40
    again = running.client.chat.completions.create(**HELLO)
    assert again.choices == answer.choices and again.usage.prompt_tokens_details.cached_tokens >= 32
    assert not http.get("/props").json()["is_sleeping"]


def test_sleeping_needs_the_api_key_and_a_gpu(cached):
    assert cached.http.post("/sleep").status_code == cached.http.post("/wake_up").status_code == 401
    refused = cached.http.post("/sleep", headers=KEY)
    assert refused.status_code == 400 and "no GPU memory" in refused.json()["error"]["message"]
