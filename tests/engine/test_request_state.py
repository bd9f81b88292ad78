"""Models that keep more than KV pages: Gated DeltaNet's recurrent state, and sliding windows."""

import random

import pytest

from stoker import LLM
from stoker.checkpoint.quantisation import Quantisation
from stoker.checkpoint.random import RandomSource
from stoker.checkpoint.weights import Weights
from stoker.engine.core import Engine
from stoker.engine.scheduler import Scheduler
from stoker.hardware.device import Device
from stoker.hardware.machine import Gpu, Machine
from stoker.kernels.ops import PAGE_TOKENS
from stoker.models import builder_for
from stoker.options import Options
from stoker.planning.advice import FitAdvisor
from stoker.planning.planner import make_plan
from stoker.planning.sizes import ModelSizes
from stoker.state.layout import KvSpec, StateLayout
from stoker.state.windows import WindowPages
from tests.support.models.checkpoints import GPT_OSS_20B, QWEN3_5_35B, save_tiny, tiny_config
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16, random_prompts, scored

MACHINE = Machine("test", Gpu(80 << 30, 80 << 30), 64 << 30, cpu_threads=14)


@pytest.fixture(scope="module", params=["qwen3_next", "gpt_oss"])
def model(request, tmp_path_factory):
    """Tokens use every expert, so no near-tie in a router hides a small error."""
    experts = {"num_local_experts" if request.param == "gpt_oss" else "num_experts": 2}
    return save_tiny(tmp_path_factory.mktemp(request.param), request.param, **experts)


def test_preempted_requests_give_the_right_answer(model, device, monkeypatch):
    preempted, release = [], Scheduler._release
    monkeypatch.setattr(Scheduler, "_release", lambda self, r: (preempted.append(not r.finished), release(self, r)))
    monkeypatch.setattr(Engine, "_may_run_ahead", lambda self, pending: True)
    prompts = random_prompts(30, 60, 20, 45)
    with LLM(model, device=device, num_tokens=192, max_step_tokens=16) as llm:
        outputs = llm.generate(prompts, scored(70))
    assert any(preempted)
    assert_as_close_as_bf16(model, prompts, outputs)


def test_a_request_finds_nothing_of_the_last_one_in_its_row(model, device):
    prompts, sampling = random_prompts(100), scored(10, prompt_logprobs=None)
    with LLM(model, device=device, max_running_requests=1) as llm:
        [first], [second] = llm.generate(prompts, sampling), llm.generate(prompts, sampling)
    assert second == first
    assert second.cached_tokens == 0


def test_graphs_change_no_bit(model, device):
    answers = []
    for largest in (2, 0):
        with LLM(model, device=device, cuda_graph_max_bs=largest) as llm:
            answers.append(llm.generate(random_prompts(70, 7), scored(20)))
    assert answers[0] == answers[1]


@pytest.mark.parametrize("window", [1, 32, 40, 128])
def test_window_pages_never_run_out_or_hold_two_parts_of_sequences(window):
    rng, rows, step_tokens = random.Random(window), 4, 200
    pages = WindowPages(range(StateLayout((KvSpec(1, 64, window),)).window_pages(rows, step_tokens)), window)
    lengths, table, holds = [0] * rows, {}, {}
    for _ in range(500):
        chunks, budget = [], step_tokens
        for row in rng.sample(range(rows), rng.randint(1, rows)):
            start, count = lengths[row] * (rng.random() > 0.05), min(budget, rng.choice([1, 2, 33, 97, 200]))
            if count:
                chunks.append((row, start, start + count))
                lengths[row], budget = start + count, budget - count
        for row, start, end in chunks:
            first, added = pages.extend(row, start, end) or (0, [])
            for index, page in enumerate(added, first):
                table[row, index], holds[page] = page, (row, index)
        for row, start, end in chunks:
            pages.slide(row, end, {})
            for index in {position // PAGE_TOKENS for position in range(max(0, start - window + 1), end)}:
                assert holds[table[row, index]] == (row, index)


def sizes_of(family, **shape):
    weights = Weights(RandomSource(Quantisation(), "nvfp4"), Device("cpu"))
    return ModelSizes.of(builder_for(family)(tiny_config(family, **shape), weights), weights)


def test_large_state_lowers_the_default_number_of_requests_but_not_one_that_is_asked_for():
    sizes = sizes_of("qwen3_5_moe_text", **QWEN3_5_35B, num_hidden_layers=40)
    small, large, asked, too_many = (
        Options(gpu_memory=memory, max_running_requests=requests)
        for memory, requests in (("8GiB", None), ("16GiB", None), ("8GiB", 12), ("8GiB", 100))
    )
    for options, requests in ((small, 4), (large, 8), (asked, 12)):
        plan = make_plan(options, MACHINE, sizes)
        assert (plan.fits, plan.max_running_requests, plan.graph_sizes[0]) == (True, requests, requests)
        assert plan.gpu.parts["request state"] == (requests + 2) * 30 * 4 * (32 * 128 * 128 + 3 * 8192)
        assert plan.gpu.parts["KV pool"] == plan.num_tokens * 10 * 2 * 2 * 256 * 2
    remedies = FitAdvisor(too_many, MACHINE, sizes).remedies(make_plan(too_many, MACHINE, sizes))
    assert "--max-running-requests 1" in remedies


def test_snapshots_are_given_up_before_the_model_is_unless_a_tier_was_asked_for():
    sizes = sizes_of("qwen3_5_moe_text", **QWEN3_5_35B, num_hidden_layers=40)
    fixed = {"num_tokens": 4096, "max_step_tokens": 512, "max_running_requests": 1, "moe_cache_size": 8}
    needed = make_plan(Options(**fixed), MACHINE, sizes).gpu.used_bytes
    plans = [
        make_plan(Options(**fixed, gpu_memory=memory, kv_store=store), MACHINE, sizes)
        for memory, store in ((needed, None), (needed - 1, None), (needed - 1, "folder"))
    ]
    assert [(plan.fits, plan.spare_rows, plan.kv_host_bytes > 0) for plan in plans] == [
        (True, 2, True),
        (True, 0, False),
        (False, 2, True),
    ]


def test_fp8_nearly_halves_the_pool():
    weights = Weights(RandomSource(Quantisation(), "nvfp4"), Device("cpu"))
    model = builder_for("gpt_oss")(tiny_config("gpt_oss", **GPT_OSS_20B, num_hidden_layers=2), weights)
    full, half = (ModelSizes.of(model, weights, dtype).state for dtype in ("auto", "fp8"))
    assert half.page_bytes / full.page_bytes == half.window_page_bytes / full.window_page_bytes == 66 / 128


def test_windows_take_no_more_memory_in_a_longer_context():
    sizes = sizes_of("gpt_oss", **GPT_OSS_20B, num_hidden_layers=24)
    short, long = (make_plan(Options(num_tokens=tokens), MACHINE, sizes).gpu.parts for tokens in (8192, 131072))
    assert short["request state"] == long["request state"] < 150 << 20
    assert long["KV pool"] == 131072 * 12 * 2 * 8 * 64 * 2
