from types import SimpleNamespace

import pytest

from stoker import LLM, StokerError
from stoker.checkpoint.config import Quantisation
from stoker.checkpoint.random import RandomSource
from stoker.checkpoint.weights import Weights
from stoker.engine.options import Options, parse_size
from stoker.engine.plan import make_plan
from stoker.hardware.device import Device
from stoker.models import builder_for
from tests.support.checkpoints import QWEN3_30B, tiny_config

GIB = 2**30


@pytest.fixture(scope="module")
def plan():
    """Plans Qwen3-30B in NVFP4 for a card with this much free."""
    weights = Weights(RandomSource(Quantisation(), "nvfp4"), Device("cpu"))
    model = builder_for("qwen3_moe")(tiny_config("qwen3_moe", **QWEN3_30B, num_hidden_layers=48), weights)

    def make(free_gib, **options):
        card = SimpleNamespace(is_gpu=True, has_graphs=True, free_bytes=lambda: free_gib * GIB)
        return make_plan(Options(**options), card, model, weights)

    return make


def test_auto_is_resident_only_when_everything_fits(plan):
    assert (plan(80).backend, plan(80).expert_slots) == ("resident", 6144)
    assert (plan(80, moe_cache_rate=0.25).backend, plan(80, moe_cache_rate=0.25).expert_slots) == ("hybrid", 1536)
    assert plan(8).backend == plan(80, gpu_memory="8GB").backend == "hybrid"
    assert 2 * GIB < plan(8).arena_bytes < 4.2 * GIB


def test_a_larger_context_takes_its_memory_from_the_cache(plan):
    small, large = plan(12, num_tokens=4096), plan(12, num_tokens=40000)
    assert large.max_model_len == 40000
    assert large.expert_slots < small.expert_slots - 1000
    assert abs(large.arena_bytes - small.arena_bytes) <= small.slot_bytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"moe_backend": "resident"}, r"6144 experts 15\.\d\d GiB"),
        ({"num_tokens": 200_000}, "Lower --num-tokens"),
        ({"moe_cache_size": 7}, "7 slots cannot hold the 8 experts"),
        ({"moe_cache_rate": 0.0001}, "cannot hold the 8 experts"),
        ({"max_model_len": 50_000}, "at most 40960"),
        ({"max_model_len": 4096, "num_tokens": 1000}, "does not fit in --num-tokens"),
    ],
)
def test_what_cannot_work_is_refused_with_the_numbers(plan, options, message):
    with pytest.raises(StokerError, match=message):
        plan(8, **options)


def test_graph_sizes(plan):
    assert plan(80, max_running_requests=20).graph_sizes == (20, 16, 8, 4, 2, 1)
    assert plan(80, cuda_graph_max_bs=3).graph_sizes == (3, 2, 1)
    assert plan(80, cuda_graph_max_bs=0).graph_sizes == ()


@pytest.mark.parametrize("size", ["8GB", "8 GiB", " 8g ", "8192 mb", "8.0G", 8 * GIB])
def test_sizes_as_people_type_them(size):
    assert parse_size("gpu_memory", size) == 8 * GIB


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu_memory": "8"}, "with its unit"),
        ({"moe_backend": "gpu"}, "must be one of"),
        ({"moe_cache_rate": 25}, "such as 0.25"),
        ({"moe_cache_rate": 0.5, "moe_cache_size": 9}, "only one of"),
        ({"moe_cpu_threads": 0}, "1 or more"),
        ({"moe_cache_rat": 0.5}, "Did you mean 'moe_cache_rate'"),
        ({"random_format": "nvfp4"}, "needs --random-weights"),
        ({"device": "xpu"}, "finds no xpu device"),
    ],
)
def test_a_bad_option_is_named(tiny_model, options, message):
    with pytest.raises(StokerError, match=message):
        LLM(tiny_model, **options)
