"""`LLM`'s public methods, and what is left when it is closed or dropped."""

import gc
import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from transformers import AutoTokenizer

from stoker import LLM, ContextLengthError, EngineError, Sampling, StokerError
from stoker.engine.core import Engine
from stoker.hardware.memory import _Mapping
from stoker.kernels import _native
from stoker.output import join

GREEDY = Sampling(max_tokens=24, temperature=0)
MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module", params=[False, True], ids=["synchronous", "run_ahead"])
def llm(tiny_chat_model, request):
    with pytest.MonkeyPatch.context() as patch, LLM(tiny_chat_model, device="cpu") as llm:
        patch.setattr(Engine, "_may_run_ahead", lambda self, pending: request.param)
        yield llm


def test_text_and_chat_agree_with_the_tokenizer(llm, tiny_chat_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_chat_model)
    [from_text, from_ids] = llm.generate(["Größe 你好", tokenizer.encode("Größe 你好")], GREEDY)
    assert from_text == from_ids
    assert from_text.text == tokenizer.decode(from_text.token_ids)
    assert (len(from_text.token_ids), from_text.finish_reason) == (24, "length")
    ids = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert llm.tokenize(MESSAGES) == ids
    assert llm.chat(MESSAGES, GREEDY).prompt_tokens == len(ids)
    assert [output.prompt_tokens for output in llm.chat([MESSAGES] * 2, GREEDY)] == [len(ids)] * 2


def test_a_stream_adds_up_to_the_answer(llm):
    delivered = list(llm.stream("Once", GREEDY))
    assert len(delivered) == 24
    assert [join(delivered)] == llm.generate("Once", GREEDY)


def test_a_stop_string_or_a_stop_token_ends_the_answer(llm):
    [whole] = llm.generate(["Once"], GREEDY)
    stop = whole.text[20:31]
    [cut] = llm.generate(["Once"], Sampling(max_tokens=24, temperature=0, stop=["never seen", stop]))
    assert (cut.text, cut.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    [cut] = llm.generate(["Once"], Sampling(max_tokens=24, temperature=0, stop_token_ids=[whole.token_ids[5]]))
    assert (cut.token_ids, cut.text) == (whole.token_ids[:6], llm.detokenize(whole.token_ids[:5]))


def test_an_answer_is_clamped_to_the_context(llm):
    [output] = llm.generate([[5] * 500], Sampling(max_tokens=1000, ignore_eos=True))
    assert (len(output.token_ids), output.finish_reason) == (12, "length")


def test_a_prompt_can_be_scored_without_an_answer(llm):
    [output] = llm.generate([[5, 6, 7]], Sampling(max_tokens=0, prompt_logprobs=2))
    assert output.token_ids == []
    assert [(each.token_id, len(each.top)) for each in output.prompt_logprobs] == [(6, 2), (7, 2)]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        ([49155], "outside the model's vocabulary"),
        ([-1], "outside the model's vocabulary"),
        ([1.5], "whole token ids"),
        ("\ud800", "not valid Unicode"),
        ([{"content": "Hi"}], "needs a role"),
        ([1] * 512, "has 512 tokens, but the context holds 512"),
        ("word " * 1_000_000, "at least"),
    ],
    ids=lambda value: str(value)[:12].encode("ascii", "replace").decode(),
)
def test_a_bad_prompt_is_refused_and_the_engine_carries_on(llm, prompt, message):
    with pytest.raises(ContextLengthError if len(prompt) > 100 else StokerError, match=message):
        llm.generate(["fine", prompt], GREEDY)
    assert len(llm.generate(["fine"], GREEDY)[0].token_ids) == 24


def test_cancelling_stops_the_work_and_frees_the_pages(llm):
    delivered, known = queue.SimpleQueue(), threading.Event()

    def deliver(output):
        known.wait()
        cancel()
        delivered.put(output)

    cancel = llm.submit([1] * 100, Sampling(ignore_eos=True), deliver)
    known.set()
    reasons = [delivered.get().finish_reason]
    while not reasons[-1]:
        reasons.append(delivered.get().finish_reason)
    assert reasons[-1] == "cancelled"
    assert len(reasons) <= 3
    pages = llm._loop._engine.scheduler.pages
    assert pages.available == pages.total


def test_dropping_a_stream_cancels_it(llm):
    stream = llm.stream([1], Sampling(ignore_eos=True))
    next(stream)
    [request] = llm._scheduler.requests.values()
    del stream
    assert request.cancelled


def test_threads_share_the_engine(llm):
    prompts = [f"Number {n}" for n in range(12)]
    with ThreadPoolExecutor(12) as threads:
        outputs = list(threads.map(lambda prompt: llm.generate([prompt], GREEDY)[0], prompts))
    assert outputs == llm.generate(prompts, GREEDY)


def test_a_dead_cpu_worker_fails_requests_with_an_error(tiny_model, device, monkeypatch):
    monkeypatch.setattr(_native, "MailboxWatchdog", lambda control, _, make=_native.MailboxWatchdog: make(control, 2))
    with LLM(tiny_model, device=device, moe_backend="hybrid", moe_cache_size=2, moe_hybrid_max_fetch=0) as llm:
        llm._loop._engine.backend.host.stop()
        for _ in range(2):
            with pytest.raises(EngineError, match="stopped answering"):
                llm.generate([[1], [2, 3]], GREEDY)
        assert llm.error


def test_a_closed_model_refuses_requests(tiny_model):
    llm = LLM(tiny_model, device="cpu")
    llm.close()
    with pytest.raises(EngineError, match="closed"):
        llm.generate([[1]])


@pytest.mark.parametrize("backend", ["resident", "offload", "hybrid", "cpu"])
def test_dropping_the_engine_frees_everything_with_the_collector_off(tiny_model, device, backend, monkeypatch):
    def use():
        llm = LLM(tiny_model, device=device, moe_backend=backend, moe_cache_size=6, moe_cpu_threads=3)
        llm.generate([[1, 2, 3]], GREEDY)
        return weakref.ref(llm._loop._engine)

    use()  # a first use leaves compiled kernels and libraries' threads behind, which are not the engine's
    gc.collect()
    gc.disable()
    try:

        def held():
            mappings = sum(type(each) is _Mapping for each in gc.get_objects())
            return mappings, torch.cuda.memory_allocated() if device == "cuda" else 0

        before, threads = held(), psutil.Process().num_threads()
        assert use()() is None
        assert held() == before
        assert psutil.Process().num_threads() <= threads + 1  # the loop's thread may not have returned yet
    finally:
        gc.enable()


def test_the_callers_number_of_torch_threads_is_unchanged(tiny_model):
    before = torch.get_num_threads()
    torch.set_num_threads(3)  # The engine's own count is 1, and so is the default in a parallel run.
    try:
        with LLM(tiny_model, device="cpu"), ThreadPoolExecutor(1) as other:
            assert torch.get_num_threads() == other.submit(torch.get_num_threads).result() == 3
    finally:
        torch.set_num_threads(before)
