"""What goes wrong with one request ends no other, and what goes wrong with the engine ends them all."""

import queue
import threading

import pytest
import torch

from stoker import LLM, EngineError, Sampling
from stoker.chat.text_stream import TextStream
from stoker.engine.logprobs import Logprobs
from stoker.engine.model_runner import ModelRunner
from stoker.output import Output
from tests.support.context import PATIENCE_S, settle

GREEDY = Sampling(max_tokens=24, temperature=0, ignore_eos=True)
MARKED = Sampling(max_tokens=24, temperature=0, ignore_eos=True, stop="marked", logprobs=7, prompt_logprobs=7)


@pytest.fixture(scope="module")
def llm(tiny_chat_model):
    with LLM(tiny_chat_model, device="cpu", moe_cpu_threads=1) as llm:
        yield llm


def until_the_end(pieces):
    taken = [pieces.get(timeout=PATIENCE_S)]
    while isinstance(taken[-1], Output) and not taken[-1].finish_reason:
        taken.append(pieces.get(timeout=PATIENCE_S))
    return taken


def failure_beside_another(llm, request, deliver=lambda piece: None):
    """Runs it in the middle of another's answer, which must be whole, and returns its last piece."""
    own, others = queue.SimpleQueue(), queue.SimpleQueue()
    request.deliver = lambda piece: (deliver(piece), own.put(piece))

    def deliver_other(piece):
        others.put(piece)
        if not added.is_set():
            added.set()
            llm._loop.add([request])

    added = threading.Event()
    llm.submit([5, 6, 7], GREEDY, deliver_other)
    answer, failure = until_the_end(others), until_the_end(own)[-1]
    settle(llm)
    assert (len(answer), answer[-1].finish_reason, llm.error) == (24, "length", None)
    assert isinstance(failure, EngineError) and own.empty()
    return str(failure)


def break_when(monkeypatch, holder, name, applies, cause):
    method = getattr(holder, name)
    monkeypatch.setattr(holder, name, lambda *given, **named: cause() if applies(*given) else method(*given, **named))


@pytest.mark.parametrize("step", ["add", "finish"])
def test_an_error_in_its_text(llm, monkeypatch, caplog, step):
    request = llm._request([9, 8], MARKED)
    break_when(monkeypatch, TextStream, step, lambda stream, *_: stream is request._text, lambda: 1 / 0)
    assert "ZeroDivisionError" in failure_beside_another(llm, request)
    assert "Traceback" in caplog.text


def test_no_memory_for_its_scores(llm, monkeypatch):
    break_when(monkeypatch, Logprobs, "read", lambda scores, row, top: top == 7, lambda: bytearray(1 << 60))
    assert "host ran out of memory" in failure_beside_another(llm, llm._request([9, 8], MARKED))


@pytest.mark.parametrize("allocate", [bytearray, torch.empty], ids=["python", "torch"])
def test_no_host_memory_for_its_step(llm, monkeypatch, allocate):
    request = llm._request([9] * 60, MARKED)
    break_when(monkeypatch, Logprobs, "__init__", lambda *_: True, lambda: allocate(1 << 58))
    assert "host ran out of memory" in failure_beside_another(llm, request)


@pytest.mark.parametrize("is_last", [False, True])
def test_an_error_in_its_delivery(llm, is_last):
    def deliver(piece):
        if isinstance(piece, Output) and bool(piece.finish_reason) == is_last:
            raise RuntimeError("Event loop is closed")

    assert "Event loop is closed" in failure_beside_another(llm, llm._request([9, 8], GREEDY), deliver)


def test_an_error_in_its_mask(llm):
    request = llm._request([9, 8], Sampling(regex="[0-9]{40}"))
    request.constraint._grammar = None
    assert "cannot be held to its schema" in failure_beside_another(llm, request)


class Panic(BaseException):
    """As from a library in Rust."""


@pytest.mark.parametrize("kind", [RuntimeError, Panic])
def test_any_other_error_in_a_step_ends_all_even_if_one_cannot_be_told(tiny_model, monkeypatch, kind):
    pieces = queue.SimpleQueue()

    def forward(runner, step):
        raise kind("an illegal memory access")

    with LLM(tiny_model, device="cpu", moe_cpu_threads=1, max_running_requests=2) as llm:
        monkeypatch.setattr(ModelRunner, "forward", forward)
        requests = [llm._request([5, 6], GREEDY) for _ in range(5)]
        for request in requests:
            request.deliver = pieces.put
        requests[0].deliver = lambda piece: 1 / 0
        llm._loop.add(requests)
        assert all("illegal memory access" in str(pieces.get(timeout=PATIENCE_S)) for _ in range(4))
        with pytest.raises(EngineError, match="illegal memory access"):
            llm.generate([[5]])


@pytest.mark.parametrize("is_busy", [False, True])
def test_another_thread_can_fail_the_engine_and_its_reason_wins(tiny_model, monkeypatch, caplog, is_busy):
    pieces, entered, freed = queue.SimpleQueue(), threading.Event(), threading.Event()

    def forward(runner, step):
        entered.set()
        freed.wait(PATIENCE_S)
        raise RuntimeError("connection reset")

    with LLM(tiny_model, device="cpu", moe_cpu_threads=1) as llm:
        monkeypatch.setattr(ModelRunner, "forward", forward)
        if is_busy:
            llm.submit([5, 6], GREEDY, pieces.put)
            assert entered.wait(PATIENCE_S)
        for reason in ("Rank 1 has died.", "Rank 2 has died."):
            llm._loop.fail(reason)
        assert str(llm.error) == "Rank 1 has died."
        freed.set()
        assert llm._loop._ended.wait(PATIENCE_S)
    assert [str(pieces.get()) for _ in range(pieces.qsize())] == ["Rank 1 has died."] * is_busy
    assert "Traceback" not in caplog.text


def test_a_request_far_back_in_the_queue_is_cancelled_at_once(llm):
    ends = queue.SimpleQueue()
    requests = [llm._request([5, 6], GREEDY) for _ in range(40)]
    for request in requests:
        request.deliver = lambda piece, request=request: piece.finish_reason and ends.put(request)
    requests[0].deliver = lambda piece: requests[30].cancel()
    requests[35].cancel()
    llm._loop.add(requests)
    assert [ends.get(timeout=PATIENCE_S) for _ in range(2)] == [requests[35], requests[30]]
    for request in requests:
        request.cancel()
    settle(llm)
