"""Fairness between requests when one is loading its prefix, or has to give up its state row."""

import queue
from dataclasses import replace

import pytest

from stoker import Sampling
from stoker.engine.core import Engine
from stoker.llm import new_group, share_prompts
from stoker.output import join
from tests.support.context import PATIENCE_S, ask, hits, start, wait_until_idle, wipe_device
from tests.support.oracles.transformers_oracle import random_prompts


def test_a_loading_request_is_not_starved_by_the_requests_that_overtake_it(tiny_model, tmp_path):
    long, *short = random_prompts(400, *[100] * 24)
    with start(tiny_model, kv_store=tmp_path, num_tokens=512, moe_cpu_threads=1) as llm:
        ask(llm, long[:140])
        wipe_device(llm)
        ends, growing = queue.SimpleQueue(), Sampling(max_tokens=30, ignore_eos=True)
        requests = [llm._request(prompt, growing) for prompt in (long, *short)]
        for number, request in enumerate(requests):
            request.deliver = lambda piece, number=number: piece.finish_reason and ends.put(number)
        llm._loop.add(requests)
        order = [ends.get(timeout=PATIENCE_S) for _ in requests]
        assert hits(llm)["disk"] >= 128
    assert order.index(0) <= 12  # one batch may overtake it during its search, and another during its load


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss"])
def test_a_preempted_choice_gives_the_same_seeded_answer(models, monkeypatch, family):
    monkeypatch.setattr(Engine, "_may_run_ahead", lambda self, pending: True)  # so that a step is pending, as on a GPU
    prompt, other = random_prompts(140, 20)
    first = Sampling(max_tokens=12, ignore_eos=True, seed=0, presence_penalty=1)
    samplings = [replace(first, seed=seed) for seed in range(3)]
    with start(models(family), max_running_requests=2, moe_cpu_threads=1) as llm:
        alone = [ask(llm, prompt, sampling).token_ids for sampling in samplings]
        [shared] = share_prompts(llm, [prompt], first, new_group(llm))
        requests, answers = [llm._request(shared, sampling) for sampling in samplings], [[], [], []]

        def deliver(piece, index):
            answers[index].append(piece)
            if index == 1 and len(answers[1]) == 5:
                llm.submit(other, first, lambda piece: None)

        for index, request in enumerate(requests):
            request.deliver = lambda piece, index=index: deliver(piece, index)
        llm._loop.add(requests)
        while not all(request.finished for request in requests):
            wait_until_idle(llm)
        assert llm.status()["preemptions"] == 1
    assert [join(pieces).token_ids for pieces in answers] == alone
