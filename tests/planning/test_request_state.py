"""How the planner sizes KV pages, recurrent state and sliding windows."""

from stoker.checkpoint.quantisation import Quantisation
from stoker.checkpoint.random import RandomSource
from stoker.checkpoint.weights import Weights
from stoker.hardware.device import Device
from stoker.hardware.machine import Gpu, Machine
from stoker.models import builder_for
from stoker.options import Options
from stoker.planning.advice import FitAdvisor
from stoker.planning.planner import make_plan
from stoker.planning.sizes import ModelSizes
from tests.support.models.checkpoints import GPT_OSS_20B, QWEN3_5_35B, tiny_config

MACHINE = Machine("test", Gpu(80 << 30, 80 << 30), 64 << 30, cpu_threads=14)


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


def test_snapshots_are_dropped_to_make_a_model_fit_unless_a_store_was_asked_for():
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
