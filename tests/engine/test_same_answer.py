"""Offloading, prefetch, graphs, batching, prefix caching and preemption must not change an answer."""

import pytest
import torch

from stoker import LLM
from stoker.engine.core import Engine
from stoker.engine.model_runner import ModelRunner
from stoker.engine.sampler import Sampler
from stoker.engine.scheduling.scheduler import Scheduler
from stoker.experts.executor import HybridDecodeExecutor
from tests.support.models.checkpoints import QWEN3_30B, save_tiny, tiny_config
from tests.support.oracles.recording import recording
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16, random_prompts, scored


def generate(model, prompts, sampling, **options):
    with LLM(model, **options) as llm:
        return llm.generate(prompts, sampling)


def qwen3_30b(folder, layers):
    tiny_config("qwen3_moe", **QWEN3_30B, num_hidden_layers=layers).save_pretrained(folder)
    return {"model": folder, "device": "cuda", "random_weights": True, "random_format": "nvfp4"}


@pytest.mark.parametrize(("size", "policy"), [(2, "lru"), (5, "frequency"), (24, "frequency")])
def test_offload_matches_resident_bitwise(tiny_model, device, size, policy):
    case = tiny_model, random_prompts(90, 20, 3), scored(20, temperature=1, seed=1)
    offload = generate(*case, device=device, moe_backend="offload", moe_cache_size=size, moe_cache_policy=policy)
    assert offload == generate(*case, device=device, moe_backend="resident")


@pytest.mark.parametrize("size", [3, 12])
def test_prefetch_saves_misses_and_changes_no_bit(tiny_model, device, monkeypatch, size):
    monkeypatch.setattr("stoker.startup.backends.idle_bytes", lambda *_: (1 << 30, 0))
    answers, miss_rates = [], []
    options = {"device": device, "moe_backend": "offload", "moe_cache_size": size, "moe_collect_stats": True}
    for prefetch in (False, True):
        with LLM(tiny_model, moe_prefetch=prefetch, **options) as llm:
            answers.append(llm.generate(random_prompts(20), scored(60, temperature=1, seed=1)))
            miss_rates.append(llm.decode_miss_stats()["miss_rate"])
    assert answers[0] == answers[1]
    assert miss_rates[1] < miss_rates[0]


@pytest.mark.gpu
def test_offload_matches_resident_bitwise_at_real_shapes(tmp_path):
    case = qwen3_30b(tmp_path, 4) | {"prompts": random_prompts(700, 20, 3, vocab_size=150000), "sampling": scored(60)}
    assert generate(**case, moe_backend="offload", moe_cache_rate=0.25) == generate(**case, moe_backend="resident")


@pytest.mark.parametrize("switch", ["flag", "environment"])
def test_turning_overlap_off_changes_no_bit(tiny_model, device, monkeypatch, switch):
    case = tiny_model, random_prompts(1, 1, 1), scored(20)  # only decode, where the fetch cap splits the misses
    options = {"device": device, "moe_backend": "hybrid", "moe_cache_size": 6, "moe_hybrid_max_fetch": 1}
    overlapped = generate(*case, **options)
    if switch == "environment":
        monkeypatch.setenv("FREETOKEN_HYBRID_OVERLAP", "0")
    seen, run = set(), HybridDecodeExecutor.run
    monkeypatch.setattr(HybridDecodeExecutor, "run", lambda self, *rest: (seen.add(self._overlap), run(self, *rest)))
    assert generate(*case, **options, moe_overlap=switch != "flag") == overlapped
    assert seen == {False}


def test_graphs_match_eager_steps_bitwise(tiny_model, device):
    case = tiny_model, random_prompts(40, 7), scored(20)
    assert generate(*case, device=device) == generate(*case, device=device, cuda_graph_max_bs=0)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gpt_oss"])
@recording()
def test_a_lone_prompt_in_a_graph_gives_the_right_answer(tmp_path, device, monkeypatch, family):
    monkeypatch.setattr("stoker.planning.layout._prompt_graph_sizes", lambda *_: (64, 16))
    eager, run_eagerly = [], ModelRunner._run_eagerly
    monkeypatch.setattr(
        ModelRunner,
        "_run_eagerly",
        lambda *arguments: (eager.append(arguments[1].num_tokens), run_eagerly(*arguments))[1],
    )
    model, prompts = save_tiny(tmp_path, family), random_prompts(64, 2, 37, 16, 100 + 21)
    with LLM(model, device=device, moe_backend="hybrid", moe_cache_size=6, max_step_tokens=100) as llm:
        outputs = [llm.generate([prompt], scored(8, prompt_logprobs=None))[0] for prompt in prompts]
    assert eager == [100]
    assert_as_close_as_bf16(model, prompts, outputs)


@recording()
def test_batching_changes_an_answer_only_by_rounding(tiny_model, device):
    prompts, sampling = random_prompts(50, 130, 2, 77, 9), scored(12, temperature=1, seed=3)
    with LLM(tiny_model, device=device, moe_cache_size=6) as llm:
        [alone] = llm.generate(prompts[:1], sampling)
        together = llm.generate(
            prompts[::-1], [scored(5 + n, top_p=0.5, temperature=1) for n in range(4)] + [sampling]
        )[-1]
    assert together.token_ids == alone.token_ids
    assert_as_close_as_bf16(tiny_model, [prompts[0]] * 2, [alone, together])


@recording()
def test_a_reused_prefix_gives_the_right_answer(tiny_model, device):
    [history], sampling = random_prompts(100), scored(40, prompt_logprobs=None)
    with LLM(tiny_model, device=device) as llm:
        [first] = llm.generate([history], sampling)
        prompts = [history + first.token_ids + [1, 2], history[:70] + [5] * 30, history[:64], [9, *history[1:]]]
        outputs = llm.generate(prompts, sampling)
    assert [output.cached_tokens for output in [first, *outputs]] == [0, 128, 64, 32, 0]
    assert_as_close_as_bf16(tiny_model, prompts, outputs)


@pytest.mark.parametrize("runs_ahead", [False, True], ids=["synchronous", "run_ahead"])
@recording()
def test_preempted_requests_give_the_right_answer(tiny_model, device, monkeypatch, runs_ahead):
    preempted, release = [], Scheduler._release
    monkeypatch.setattr(Scheduler, "_release", lambda self, r: (preempted.append(not r.finished), release(self, r)))
    monkeypatch.setattr(Engine, "_may_run_ahead", lambda self, pending: runs_ahead)
    prompts = random_prompts(30, 60, 20, 45)
    outputs = generate(tiny_model, prompts, scored(70), device=device, num_tokens=192, max_step_tokens=16)
    assert any(preempted)
    assert [len(output.prompt_logprobs + output.logprobs) for output in outputs] == [len(p) + 69 for p in prompts]
    assert_as_close_as_bf16(tiny_model, prompts, outputs)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["offload", "hybrid"])
def test_a_step_never_waits_for_the_gpu(tmp_path, monkeypatch, backend):
    replay, replays = ModelRunner._replay, []

    def forbidding_waits(method):
        def strict(*arguments):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return method(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return strict

    for holder, name in ((ModelRunner, "forward"), (Sampler, "sample"), (ModelRunner, "finish")):
        monkeypatch.setattr(holder, name, forbidding_waits(getattr(holder, name)))
    monkeypatch.setattr(ModelRunner, "_replay", lambda *arguments: (replays.append(1), replay(*arguments))[1])
    sampling = scored(50, temperature=0.8, top_k=40, top_p=0.9, min_p=0.01, presence_penalty=0.5)
    outputs = generate(
        **qwen3_30b(tmp_path, 2),
        prompts=random_prompts(90, 5),
        sampling=sampling,
        moe_backend=backend,
        moe_cache_rate=0.25,
    )
    assert [len(output.token_ids) for output in outputs] == [50, 50]
    assert len(replays) == 49
