import queue

from stoker import Sampling
from tests.support.context import PATIENCE_S, ask, hits, start, wipe_device
from tests.support.oracle import random_prompts


def test_those_that_pass_a_loading_request_cannot_evict_its_prefix_for_ever(tiny_model, tmp_path):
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
    assert order.index(0) <= 12  # a batch may pass it during its search, and another during its load
