"""An error in one request fails no other, and an error in the engine fails them all."""

import queue
import threading

import pytest
import torch

from stoker import LLM, EngineError, Sampling
from stoker.chat.text_stream import TextStream
from stoker.engine.logprobs import Logprobs
from stoker.engine.model_runner import ModelRunner
from stoker.output import Output
from tests.support.context import PATIENCE_S, wait_until_idle

GREEDY = Sampling(max_tokens=24, temperature=0, ignore_eos=True)
SCORED = Sampling(max_tokens=24, temperature=0, ignore_eos=True, stop="never seen", logprobs=7, prompt_logprobs=7)


@pytest.fixture(scope="module")
def llm(tiny_chat_model):
    with LLM(tiny_chat_model, device="cpu", moe_cpu_threads=1) as llm:
        yield llm


def take_all_outputs(delivered):
    taken = [delivered.get(timeout=PATIENCE_S)]
    while isinstance(taken[-1], Output) and not taken[-1].finish_reason:
        taken.append(delivered.get(timeout=PATIENCE_S))
    return taken


def error_beside_a_healthy_request(llm, request, deliver=lambda output: None):
    """Runs `request` during another's answer, checks that the other is unharmed, and returns `request`'s error."""
    own, others = queue.SimpleQueue(), queue.SimpleQueue()
    request.deliver = lambda output: (deliver(output), own.put(output))

    def deliver_other(output):
        others.put(output)
        if not added.is_set():
            added.set()
            llm._loop.add([request])

    added = threading.Event()
    llm.submit([5, 6, 7], GREEDY, deliver_other)
    answer, failure = take_all_outputs(others), take_all_outputs(own)[-1]
    wait_until_idle(llm)
    assert (len(answer), answer[-1].finish_reason, llm.error) == (24, "length", None)
    assert isinstance(failure, EngineError) and own.empty()
    return str(failure)


def break_when(monkeypatch, holder, name, applies, cause):
    method = getattr(holder, name)
    monkeypatch.setattr(
        holder, name, lambda *arguments, **keywords: cause() if applies(*arguments) else method(*arguments, **keywords)
    )


@pytest.mark.parametrize("method", ["add", "finish"])
def test_a_detokenizing_error_fails_only_its_request(llm, monkeypatch, caplog, method):
    request = llm._request([9, 8], SCORED)
    break_when(monkeypatch, TextStream, method, lambda stream, *_: stream is request._text, lambda: 1 / 0)
    assert "ZeroDivisionError" in error_beside_a_healthy_request(llm, request)
    assert "Traceback" in caplog.text


def test_no_memory_for_reading_logprobs_fails_only_that_request(llm, monkeypatch):
    break_when(monkeypatch, Logprobs, "read", lambda logprobs, row, top: top == 7, lambda: bytearray(1 << 60))
    assert "host ran out of memory" in error_beside_a_healthy_request(llm, llm._request([9, 8], SCORED))


@pytest.mark.parametrize("allocate", [bytearray, torch.empty], ids=["python", "torch"])
def test_no_host_memory_for_a_step_fails_only_its_largest_request(llm, monkeypatch, allocate):
    request = llm._request([9] * 60, SCORED)
    break_when(monkeypatch, Logprobs, "__init__", lambda *_: True, lambda: allocate(1 << 58))
    assert "host ran out of memory" in error_beside_a_healthy_request(llm, request)


@pytest.mark.parametrize("is_last", [False, True])
def test_a_delivery_error_fails_only_its_request(llm, is_last):
    def deliver(output):
        if isinstance(output, Output) and bool(output.finish_reason) == is_last:
            raise RuntimeError("Event loop is closed")

    assert "Event loop is closed" in error_beside_a_healthy_request(llm, llm._request([9, 8], GREEDY), deliver)


def test_a_grammar_error_fails_only_its_request(llm):
    request = llm._request([9, 8], Sampling(regex="[0-9]{40}"))
    request.constraint._grammar = None
    assert "cannot be held to its schema" in error_beside_a_healthy_request(llm, request)


class Panic(BaseException):
    """Stands for a panic in a Rust library, which is no `Exception`."""


@pytest.mark.parametrize("kind", [RuntimeError, Panic])
def test_any_other_error_in_a_step_fails_every_request_even_if_one_delivery_raises(tiny_model, monkeypatch, kind):
    delivered = queue.SimpleQueue()

    def forward(runner, step):
        raise kind("an illegal memory access")

    with LLM(tiny_model, device="cpu", moe_cpu_threads=1, max_running_requests=2) as llm:
        monkeypatch.setattr(ModelRunner, "forward", forward)
        requests = [llm._request([5, 6], GREEDY) for _ in range(5)]
        for request in requests:
            request.deliver = delivered.put
        requests[0].deliver = lambda output: 1 / 0
        llm._loop.add(requests)
        assert all("illegal memory access" in str(delivered.get(timeout=PATIENCE_S)) for _ in range(4))
        with pytest.raises(EngineError, match="illegal memory access"):
            llm.generate([[5]])


@pytest.mark.parametrize("is_busy", [False, True])
def test_another_thread_can_fail_the_engine_and_the_first_reason_is_reported(tiny_model, monkeypatch, caplog, is_busy):
    delivered, entered, freed = queue.SimpleQueue(), threading.Event(), threading.Event()

    def forward(runner, step):
        entered.set()
        freed.wait(PATIENCE_S)
        raise RuntimeError("connection reset")

    with LLM(tiny_model, device="cpu", moe_cpu_threads=1) as llm:
        monkeypatch.setattr(ModelRunner, "forward", forward)
        if is_busy:
            llm.submit([5, 6], GREEDY, delivered.put)
            assert entered.wait(PATIENCE_S)
        for reason in ("Rank 1 has died.", "Rank 2 has died."):
            llm._loop.fail(reason)
        assert str(llm.error) == "Rank 1 has died."
        freed.set()
        assert llm._loop._ended.wait(PATIENCE_S)
    assert [str(delivered.get()) for _ in range(delivered.qsize())] == ["Rank 1 has died."] * is_busy
    assert "Traceback" not in caplog.text


def test_a_request_far_back_in_the_queue_is_cancelled_at_once(llm):
    ends = queue.SimpleQueue()
    requests = [llm._request([5, 6], GREEDY) for _ in range(40)]
    for request in requests:
        request.deliver = lambda output, request=request: output.finish_reason and ends.put(request)
    requests[0].deliver = lambda output: requests[30].cancel()
    requests[35].cancel()
    llm._loop.add(requests)
    assert [ends.get(timeout=PATIENCE_S) for _ in range(2)] == [requests[35], requests[30]]
    for request in requests:
        request.cancel()
    wait_until_idle(llm)
