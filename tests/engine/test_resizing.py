"""The expert cache borrows unused KV pages and shrinks to a budget, and the answers stay bitwise the same."""

import weakref
from itertools import islice

import pytest

from stoker import LLM, EngineError, StokerError
from stoker.engine.model_runner import ModelRunner
from stoker.state import lending
from tests.support.context import ask, hits
from tests.support.models.checkpoints import save_tiny
from tests.support.oracles.transformers_oracle import random_prompts, scored

ANSWER = scored(12, prompt_logprobs=None)
OPTIONS = {"num_tokens": 2048, "max_running_requests": 2, "kv_host_memory": 0, "moe_cpu_threads": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The model has 96 experts of 24 KiB. A block of the KV pool holds four of them."""
    shape = {"num_experts": 32, "moe_intermediate_size": 32, "max_position_embeddings": 2048}
    return save_tiny(tmp_path_factory.mktemp("model"), "qwen3_moe", **shape)


@pytest.fixture
def small_cache(monkeypatch):
    """Plans as if the device had room for 40 experts. `moe_cache_size` would not do, since it fixes the size."""
    monkeypatch.setattr("stoker.planning.planner._fewest_experts", lambda options, *_: (options.moe_backend, 40, False))


def resident_answers(model, device, prompts):
    with LLM(model, device=device, moe_backend="resident", **OPTIONS) as llm:
        return [ask(llm, prompt, ANSWER) for prompt in prompts]


def test_the_cache_grows_for_short_prompts_and_shrinks_for_long_ones(model, device, request, monkeypatch):
    prompts = random_prompts(5, 2000, 6, 7, 8)
    expected = resident_answers(model, device, [*prompts, prompts[1]])
    request.getfixturevalue("small_cache")
    monkeypatch.setattr(lending, "IDLE_STEPS", 20)
    options = OPTIONS | {"kv_host_memory": "64MiB", "kv_min_load": 0}
    with LLM(model, device=device, moe_backend="offload", **options) as llm:
        answers, slots = [], []
        for prompt in [*prompts, prompts[1]]:
            answers.append(ask(llm, prompt, ANSWER))
            slots.append(llm.status()["expert_slots"])
        assert hits(llm) == {"host": 1920}
    assert slots[:3] == [96, 40, 40] and min(slots[3:5]) > 80 and slots[5] == 40
    assert answers[:-1] == expected[:-1] and answers[-1].token_ids == expected[-1].token_ids


def test_without_saved_context_no_prefix_is_evicted_for_the_cache(model, small_cache, monkeypatch):
    monkeypatch.setattr(lending, "IDLE_STEPS", 5)
    with LLM(model, device="cpu", moe_backend="offload", **OPTIONS) as llm:
        long, short = random_prompts(1500, 5)
        assert [ask(llm, prompt, ANSWER).cached_tokens for prompt in (long, short, long)] == [0, 0, 1472]


def test_a_step_that_fails_before_it_starts_still_takes_its_pages_back_from_the_cache(model, small_cache, monkeypatch):
    with LLM(model, device="cpu", moe_backend="offload", **OPTIONS) as llm:
        long, short = random_prompts(2000, 5)
        ask(llm, short, ANSWER)
        assert llm.status()["expert_slots"] == 96
        with monkeypatch.context() as patch, pytest.raises(EngineError, match="ran out of memory"):
            patch.setattr(ModelRunner, "forward", lambda *_: bytearray(1 << 60))
            llm.generate([long], ANSWER)
        ask(llm, long, ANSWER)
        assert llm.status()["expert_slots"] == 40


def test_an_explicit_cache_size_does_not_grow(model):
    with LLM(model, device="cpu", moe_cache_size=40, **OPTIONS) as llm:
        ask(llm, [1, 2], ANSWER)
        assert llm.status()["expert_slots"] == 40


@pytest.mark.parametrize("is_pinned", [True, False])
def test_a_budget_frees_slots_and_returns_them_in_the_middle_of_an_answer(model, device, monkeypatch, is_pinned):
    options, sampling = OPTIONS | {"device": device, "cuda_graph_max_bs": 2 * is_pinned}, scored(300)
    with LLM(model, moe_backend="resident", **options) as llm:
        [expected] = llm.generate(random_prompts(40), sampling)
    monkeypatch.setenv("STOKER_PLAIN_SCHEDULE", str(int(not is_pinned)))
    with LLM(model, moe_backend="offload", moe_cache_size=80, **options) as llm:
        stream, whole = llm.stream(random_prompts(40)[0], sampling), llm.gpu_memory()
        delivered = list(islice(stream, 5))
        last_segment = weakref.ref(llm._loop._engine.model_runner.resizer._segments[-1])
        lowered = llm.set_gpu_memory(whole["used_bytes"] - 30 * 24576)
        delivered += islice(stream, 20)
        assert (lowered["expert_slots"], lowered["used_bytes"]) == (50, lowered["limit_bytes"]) and not last_segment()
        with pytest.raises(StokerError, match="cannot be less than"):
            llm.set_gpu_memory(whole["used_bytes"] - 49 * 24576)
        assert llm.gpu_memory() == lowered and llm.set_gpu_memory("512 GB") == whole
        delivered += stream
    assert [each for output in delivered for each in output.logprobs] == expected.logprobs
    with pytest.raises(EngineError, match="closed"):
        llm.set_gpu_memory("8GiB")


def test_a_budget_is_refused_without_an_expert_cache(model):
    with LLM(model, device="cpu", **OPTIONS) as llm, pytest.raises(StokerError, match="--moe-backend hybrid"):
        llm.set_gpu_memory("8GiB")
