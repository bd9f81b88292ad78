"""What `LLM.status` reports of the queue and the KV pool."""

import math
import queue

from stoker import LLM, Sampling
from stoker.engine.group import Group
from stoker.engine.request import Request
from stoker.engine.scheduling.scheduler import QUEUE_BOUNDS_S, Scheduler
from stoker.state.pages import PageAllocator


def test_status_follows_the_queue_and_the_pool(tiny_model, device):
    with LLM(tiny_model, device=device, num_tokens=128, max_running_requests=2) as llm:
        seen, sampling = queue.SimpleQueue(), Sampling(max_tokens=60, ignore_eos=True)
        # Two of these fit at first, with two pages each, and then each needs a third.
        requests = [llm._request([token] * 40, sampling) for token in (1, 2, 3)]
        for request in requests:
            request.deliver = lambda output: seen.put(llm.status())
        llm._loop.add(requests)
        first, *_, last = (seen.get() for _ in range(180))
    keys = "running", "waiting", "kv_tokens", "kv_tokens_used"
    assert [first[key] for key in keys] == [2, 1, 128, 128]
    assert [last[key] for key in keys] == [0, 0, 128, 0]
    assert first["preemptions"] == 0 < last["preemptions"]
    assert [each["admitted_within"][math.inf] for each in (first, last)] == [2, 3]
    assert set(last["memory"]) == ({"host"} if device == "cpu" else {"gpu", "host"})


def test_queue_time_counts_from_the_requests_arrival(tiny_model):
    scheduler = Scheduler(PageAllocator(range(4)), 2, 50)
    with LLM(tiny_model, device="cpu") as llm:
        request = Request([1], Sampling(), 64, llm._tokenizer)
    request.arrived_at -= 500
    scheduler.add(request)
    scheduler.next_step()
    assert scheduler.admissions == [bound == 1920 for bound in QUEUE_BOUNDS_S]
    assert 500 <= scheduler.queue_seconds < 1920


def test_a_closed_model_has_no_requests(tiny_model):
    with LLM(tiny_model, device="cpu", max_running_requests=1) as llm:
        for _ in range(50):
            llm.submit([1], Sampling(ignore_eos=True), lambda output: None)
    assert llm._scheduler.waiting
    assert [llm.status()[key] for key in ("running", "waiting", "kv_tokens_used")] == [0, 0, 0]


def test_a_group_hears_of_each_admission_and_of_each_chunk_but_the_last(tiny_model, device):
    group, heard = Group(), []
    group.on_progress = lambda *figures: heard.append(figures)
    with LLM(tiny_model, device=device, max_step_tokens=32) as llm:
        for length in (70, 150):
            list(llm._stream(llm._request([5] * length, Sampling(max_tokens=3), group)))
    assert heard == [(0, 0, 0), (0, 0, 32), (0, 0, 64), (1, 64, 64), (1, 64, 96), (1, 64, 128)]
