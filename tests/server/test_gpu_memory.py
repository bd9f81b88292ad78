"""`/gpu-memory` lowers and restores the budget of a running server."""

import pytest

from tests.server.conftest import serving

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
