"""An engine that has slept gives the answers of one that has not, from the prefixes that it had."""

import queue
import time
from dataclasses import replace

import pytest
import torch

from stoker import LLM, EngineError, Sampling, StokerError
from stoker.engine.model_runner import GraphKey, ModelRunner
from stoker.engine.step import Mode
from tests.support.context import PATIENCE_S
from tests.support.models.checkpoints import save_tiny
from tests.support.models.heads import save_tiny_with_head
from tests.support.oracles.transformers_oracle import random_prompts
from tests.support.sleeping import stand_in_for_a_gpu

ANSWER = Sampling(max_tokens=12, temperature=1, seed=1, logprobs=3, ignore_eos=True)
CACHED = {"moe_backend": "offload", "moe_cache_rate": 0.8}
[PROMPT] = random_prompts(200)


@pytest.fixture
def card(request, monkeypatch):
    is_real = "device" in request.fixturenames and request.getfixturevalue("device") != "cpu"
    return None if is_real else stand_in_for_a_gpu(monkeypatch)


def sleep_and_overwrite(llm):
    """Returns tensors that have taken the freed memory, so that an old address cannot pass for a new one."""
    allocations = llm._loop._engine.model_runner.memory._allocations
    llm.sleep()
    assert [each.untyped_storage().nbytes() for each in allocations] == [0, 0]
    assert llm.is_sleeping and llm.gpu_memory()["used_bytes"] == llm.gpu_memory()["expert_slots"] == 0
    return [torch.full((len(each),), 0xFF, dtype=torch.uint8, device=each.device) for each in allocations]


def two_turns(model, between, **options):
    with LLM(model, num_tokens=1024, kv_host_memory=0, **options) as llm:
        [first], memory = llm.generate([PROMPT], ANSWER), llm.gpu_memory()
        graphs = set(llm._loop._engine.model_runner.graphs)
        _held = between(llm)
        [second] = llm.generate([[*PROMPT, *first.token_ids, 5, 6]], ANSWER)
        assert not llm.is_sleeping and llm.gpu_memory() == memory
        runner = llm._loop._engine.model_runner
        assert {*runner.graphs, *runner._dropped_graphs} == graphs
        assert GraphKey(Mode.DECODE, 1, 1) in runner.graphs or runner.mtp
    return second


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", CACHED | {"moe_collect_stats": True}),
        ("qwen3_moe", {"moe_backend": "hybrid", "moe_cache_size": 4, "moe_hybrid_max_fetch": 0, "moe_prefetch": False}),
        ("qwen3_moe", {"moe_backend": "cpu"}),
        ("gpt_oss", {"moe_backend": "resident"}),
        ("deepseek_v4", CACHED),
        ("qwen4_exp_text", CACHED),
        ("llama", {}),
    ],
)
def test_a_conversation_goes_on_from_its_cached_prefix(card, tmp_path, device, family, options):
    model, options = save_tiny(tmp_path, family), options | {"device": device}
    expected, found = (two_turns(model, between, **options) for between in (id, sleep_and_overwrite))
    assert found.cached_tokens == expected.cached_tokens >= 128
    if options.get("moe_backend") == "hybrid":  # whose rounding follows what is cached
        assert found.logprobs[0].logprob == pytest.approx(expected.logprobs[0].logprob, abs=0.05)
    else:
        assert found == expected


def test_waking_captures_few_graphs_and_a_step_does_without_one_that_has_no_room(card, tiny_model, monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError

    with LLM(tiny_model, device="cpu", speculate="off", **CACHED) as llm:
        expected, runner = llm.generate([[1, 2]], ANSWER), llm._loop._engine.model_runner
        largest = max(runner.graphs)
        llm.sleep()
        llm.wake_up()
        assert largest in runner.graphs and len(runner.graphs) <= 2
        monkeypatch.setattr(runner, "capture", refuse)
        assert llm.generate([[1, 2]], ANSWER) == expected
        assert len(runner.graphs) <= 2 and GraphKey(Mode.DECODE, 1, 1) not in runner._dropped_graphs


def test_an_mtp_head_drafts_the_same_after_sleeping(card, tmp_path, device, monkeypatch):
    monkeypatch.setattr("stoker.engine.speculation.controller._MOST_MIN_CONFIDENCE", 0.0)
    model, options = save_tiny_with_head(tmp_path, "qwen3_next"), CACHED | {"device": device, "speculate": "mtp"}
    expected, found = (two_turns(model, between, **options) for between in (id, sleep_and_overwrite))
    assert found == expected and found.drafted_tokens


def test_without_room_it_says_so_and_sleeps_on(card, tiny_model):
    with LLM(tiny_model, device="cpu", **CACHED) as llm:
        [expected] = llm.generate([PROMPT[:20]], ANSWER)
        llm.sleep()
        card.free_bytes = 1 << 10
        for attempt in (llm.wake_up, lambda: llm.generate([[1]]), lambda: list(llm.stream([1]))):
            with pytest.raises(EngineError, match=r"cannot wake, since it needs .* and 0\.00 GiB is free"):
                attempt()
        assert llm.is_sleeping and not llm.error
        card.free_bytes = 1 << 40
        assert llm.generate([PROMPT[:20]], ANSWER) == [expected]


def test_it_sleeps_on_if_a_graph_finds_no_memory(card, tiny_model, monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError("No room.")

    with LLM(tiny_model, device="cpu", **CACHED) as llm:
        expected, graphs = llm.generate([[1, 2]], ANSWER), set(llm._loop._engine.model_runner.graphs)
        llm.sleep()
        with monkeypatch.context() as patch, pytest.raises(EngineError, match="No room"):
            patch.setattr(ModelRunner, "capture", refuse)
            llm.wake_up()
        assert llm.is_sleeping and llm.gpu_memory()["used_bytes"] == 0
        assert llm.generate([[1, 2]], ANSWER) == expected
        runner = llm._loop._engine.model_runner
        assert {*runner.graphs, *runner._dropped_graphs} == graphs


def test_it_stays_awake_without_ram_for_the_copies(card, tiny_model, monkeypatch):
    monkeypatch.setattr("stoker.engine.sleep.free_host_bytes", lambda: 1 << 20)
    with LLM(tiny_model, device="cpu", **CACHED) as llm:
        expected = llm.generate([[1, 2]], ANSWER)
        with pytest.raises(StokerError, match=r"Sleeping needs 0\.5\d GiB of RAM"):
            llm.sleep()
        assert not llm.is_sleeping and llm.generate([[1, 2]], ANSWER) == expected


def test_it_does_not_sleep_under_a_request_but_does_once_that_is_cancelled(card, tiny_model, monkeypatch):
    monkeypatch.setattr("stoker.engine.group.MAX_UNREAD_TOKENS", 4)
    with LLM(tiny_model, device="cpu") as llm:
        next(stream := llm.stream([1, 2], replace(ANSWER, max_tokens=400)))
        with pytest.raises(StokerError, match="while it has requests"):
            llm.sleep()
        stream.close()
        llm.sleep()
        llm.sleep()
        assert llm.is_sleeping
    assert not llm.is_sleeping


def test_a_lowered_budget_outlasts_sleep(card, tiny_model):
    with LLM(tiny_model, device="cpu", **CACHED) as llm:
        whole = llm.gpu_memory()
        llm.sleep()
        lowered = llm.set_gpu_memory(whole["used_bytes"] - 1)
        llm.sleep()
        llm.wake_up()
        assert llm.gpu_memory() == lowered and lowered["expert_slots"] < whole["expert_slots"]


def test_an_idle_engine_falls_asleep_after_each_request_with_its_saves_done(card, tiny_model, tmp_path):
    with LLM(tiny_model, device="cpu", sleep_idle_seconds=0, kv_store=tmp_path, **CACHED) as llm:
        cached = []
        for _ in range(2):
            cached.append(llm.generate([PROMPT], ANSWER)[0].cached_tokens)
            deadline = time.monotonic() + PATIENCE_S
            while not llm.is_sleeping:
                assert time.monotonic() < deadline
                time.sleep(0.002)
        assert cached == [0, 192] and llm.status()["kv_faults"] == 0
    assert any(path.is_file() for path in tmp_path.rglob("*"))


def test_on_the_cpu_there_is_nothing_to_free(tiny_model, caplog):
    with LLM(tiny_model, device="cpu", sleep_idle_seconds=0) as llm:
        for _ in range(3):
            llm.submit([1], Sampling(max_tokens=1), (outputs := queue.SimpleQueue()).put)
            assert outputs.get(timeout=PATIENCE_S).finish_reason == "length"
        with pytest.raises(StokerError, match="no GPU memory to free"):
            llm.sleep()
    assert caplog.text.count("no GPU memory to free") == 1


@pytest.mark.gpu
def test_it_wakes_smaller_beside_another_program_and_whole_once_that_has_gone(tiny_model, monkeypatch):
    with LLM(tiny_model, device="cuda", **CACHED) as llm:
        expected, whole = llm.generate([[1, 2]], ANSWER), llm.gpu_memory()
        runner = llm._loop._engine.model_runner
        working, fixed = runner.resizer.working_bytes, sum(map(len, runner.memory._allocations))
        llm.sleep()
        with monkeypatch.context() as patch:
            patch.setattr(runner.device, "free_bytes", iter([fixed + working, working]).__next__)
            assert llm.generate([[1, 2]], ANSWER) == expected
        assert 0 < llm.gpu_memory()["expert_slots"] < whole["expert_slots"]
        llm.sleep()
        llm.wake_up()
        assert llm.gpu_memory() == whole


@pytest.mark.gpu
@pytest.mark.slow
def test_two_hundred_sleeps_leak_nothing(tiny_model):
    with LLM(tiny_model, device="cuda", num_tokens=1 << 18, max_running_requests=1, **CACHED) as llm:
        expected, awake, asleep = llm.generate([[1, 2]], ANSWER), torch.cuda.memory_reserved(), []
        arena_bytes = len(llm._loop._engine.model_runner.resizer.arena.memory)
        for _ in range(200):
            llm.sleep()
            asleep.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
            assert llm.generate([[1, 2]], ANSWER) == expected
    assert asleep[-1] == asleep[1] and asleep[-1][1] <= awake - arena_bytes
