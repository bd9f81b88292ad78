"""Ranks sleep and wake together."""

import pytest

from stoker import LLM, EngineError, Sampling, StokerError
from tests.support.oracles.transformers_oracle import random_prompts
from tests.support.sleeping import follow_as_on_a_gpu, stand_in_for_a_gpu


@pytest.mark.slow
def test_the_answer_is_the_same_after_one_rank_has_refused_each_step(forked, tiny_model, monkeypatch):
    card, prompts = stand_in_for_a_gpu(monkeypatch), random_prompts(100)
    sampling = Sampling(max_tokens=8, temperature=0, logprobs=2)
    monkeypatch.setattr("tests.parallel.conftest.follow", follow_as_on_a_gpu)
    with LLM(tiny_model, device="cpu", tp_size=2, moe_backend="offload", moe_cache_rate=0.8) as llm:
        _, expected = (llm.generate(prompts, sampling) for _ in range(2))
        with monkeypatch.context() as patch, pytest.raises(StokerError, match="Sleeping needs"):
            patch.setattr("stoker.engine.sleep.free_host_bytes", lambda: 0)
            llm.sleep()
        assert not llm.is_sleeping and llm.generate(prompts, sampling) == expected
        llm.sleep()
        card.free_bytes = 0
        with pytest.raises(EngineError, match="cannot wake"):
            llm.wake_up()
        card.free_bytes = 1 << 40
        assert llm.generate(prompts, sampling) == expected and expected[0].cached_tokens == 96
