import shlex
from dataclasses import replace

import psutil
import pytest

from stoker import LLM, StokerError
from stoker.checkpoint.quantisation import Quantisation
from stoker.checkpoint.random import RandomSource
from stoker.checkpoint.weights import Weights
from stoker.hardware.device import Device
from stoker.hardware.machine import Gpu, Machine
from stoker.kernels.mailbox import Mailbox
from stoker.models import builder_for
from stoker.options import Options, parse_size
from stoker.planning.advice import FitAdvisor
from stoker.planning.planner import make_plan
from stoker.planning.sizes import ModelSizes
from stoker.planning.speed import estimate_decode
from tests.support.models.checkpoints import QWEN3_30B, tiny_config

GIB = 2**30


def machine(gpu_gib, host_gib=64, **fields):
    """Returns a machine with this much free memory. A `gpu_gib` of 0 means no GPU."""
    gpu = Gpu(int(gpu_gib * GIB), int(gpu_gib * GIB)) if gpu_gib else None
    return Machine("test", gpu, int(host_gib * GIB), cpu_threads=14, **fields)


@pytest.fixture(scope="module")
def sizes():
    """Qwen3-30B with NVFP4 experts."""
    weights = Weights(RandomSource(Quantisation(), "nvfp4"), Device("cpu"))
    model = builder_for("qwen3_moe")(tiny_config("qwen3_moe", **QWEN3_30B, num_hidden_layers=48), weights)
    return ModelSizes.of(model, weights)


@pytest.fixture
def plan(sizes):
    return lambda gpu_gib, host_gib=64, **options: make_plan(Options(**options), machine(gpu_gib, host_gib), sizes)


@pytest.fixture
def refusal(sizes):
    def explain(where, **options):
        plan = make_plan(Options(**options), where, sizes)
        assert not plan.fits
        return FitAdvisor(Options(**options), where, sizes).refusal(plan)

    return explain


def test_auto_is_resident_only_when_everything_fits(plan):
    assert (plan(80).backend, plan(80).expert_slots) == ("resident", 6144)
    assert (plan(80, moe_cache_rate=0.25).backend, plan(80, moe_cache_rate=0.25).expert_slots) == ("hybrid", 1536)
    assert plan(8).backend == plan(80, gpu_memory="8GB").backend == "hybrid"
    assert 2 * GIB < plan(8).arena_bytes < 4.5 * GIB


def test_a_larger_context_takes_its_memory_from_the_cache(plan):
    small, large = (plan(12, moe_cache_auto=True, num_tokens=tokens) for tokens in (8192, 40000))
    assert (small.num_tokens, large.num_tokens, large.max_model_len) == (8192, 40000, 40000)
    assert large.expert_slots < small.expert_slots - 1000
    assert abs(large.arena_bytes - small.arena_bytes) <= max(small.slot_classes)


def test_default_context_is_64k_or_what_model_and_memory_allow(plan, sizes):
    longer = replace(sizes, max_positions=262144)
    assert make_plan(Options(), machine(24), longer).max_model_len == 65536
    assert make_plan(Options(), machine(0), longer).max_model_len == 65536
    assert (plan(80).max_model_len, plan(80).num_tokens) == (40960, 65536)
    assert plan(16).num_tokens == 40960  # a pool beyond one sequence would cost experts
    assert plan(8).max_model_len == 24576
    assert plan(0, host_gib=20).max_model_len < 16384


def test_steps_shrink_before_the_context_is_too_short_for_an_agent(plan):
    assert [plan(80, gpu_memory=size).max_step_tokens for size in ("12GiB", "8GiB")] == [8192, 4096]
    assert plan(12, host_gib=17.3).max_step_tokens == 2048  # for a smaller mailbox
    small = plan(80, gpu_memory="5.8GiB")
    assert (small.max_step_tokens, small.max_model_len) == (2048, 24576)
    assert plan(80, gpu_memory="5.8GiB", max_step_tokens=4096).max_model_len < 24576


@pytest.mark.parametrize("backend", ["auto", "offload", "hybrid", "cpu"])
def test_more_memory_never_gives_a_shorter_context_or_passes_the_budget(plan, backend):
    budgets = range(9 * GIB // 2, 30 * GIB, GIB // 8)
    plans = [plan(80, gpu_memory=budget, moe_backend=backend) for budget in budgets]
    assert all(each.fits and each.gpu.used_bytes <= budget for each, budget in zip(plans, budgets, strict=True))
    contexts = [each.max_model_len for each in plans]
    assert contexts == sorted(contexts)


def test_the_host_holds_the_bank_unless_experts_are_resident(plan, sizes):
    assert plan(80, host_gib=4).fits
    assert plan(80, host_gib=4).ram_slots == plan(8, host_gib=17.3).ram_slots == 0
    short = plan(8, host_gib=16), plan(8, host_memory="16GiB"), plan(8, host_gib=16, host_memory="64GiB")
    assert short[0].ram_slots == short[1].ram_slots == short[2].ram_slots > 0
    assert set(plan(8, kv_host_memory=0).host.parts) == {"embedding table", "expert bank", "mailbox", "process"}
    assert plan(0).gpu is None
    assert plan(0).host.used_bytes > plan(0).weight_bytes + plan(0).arena_bytes


@pytest.mark.parametrize(("gpu_gib", "backend"), [(0, "cpu"), (8, "cpu"), (8, "hybrid"), (8, "offload")])
def test_experts_on_disk_get_a_cache_of_the_remaining_ram(sizes, gpu_gib, backend):
    mixed = replace(sizes, record_bytes=(4 << 20,) + (5 << 19,) * 47)
    wheres = [machine(gpu_gib, host_gib) for host_gib in (5, 8, 12, 16)]
    plans = [make_plan(Options(moe_backend=backend), where, mixed) for where in wheres]
    for each in plans:
        assert each.fits and "expert bank" not in each.host.parts
        assert 0.94 < each.host.used_bytes / each.host.limit_bytes <= 0.95
        assert each.ram_classes[4 << 20] >= 2 * sizes.top_k
        assert each.weight_bytes == sizes.dense_bytes + sizes.table_bytes
    speeds = [estimate_decode(each, where, mixed).tok_s for each, where in zip(plans, wheres, strict=True)]
    whole = make_plan(Options(moe_backend=backend), machine(gpu_gib), mixed)
    assert speeds == sorted(speeds) and speeds[-1] < estimate_decode(whole, machine(gpu_gib), mixed).tok_s


def test_experts_stay_on_disk_if_the_embedding_fits_only_in_ram(plan):
    tight = plan(3.7, host_gib=17.6)
    assert tight.fits and tight.host_table_bytes and tight.ram_slots


def test_saved_context_gets_half_of_the_spare_host_memory_beside_a_gpu(plan):
    spare = plan(8, 32, kv_host_memory=0).host.spare_bytes
    assert [plan(8, host).kv_host_bytes for host in (32, 128, 17.6)] == [spare // 2, 16 * GIB, 0]
    assert (plan(0).kv_host_bytes, plan(0, kv_host_memory="3 gb").kv_host_bytes) == (0, 3 * GIB)
    assert plan(8, kv_host_memory="0GiB").kv_host_bytes == 0
    assert plan(8, 32, kv_host_memory="20GiB").ram_slots > 0
    assert not plan(8, 32, kv_host_memory="30GiB").fits


@pytest.mark.parametrize(("gpu_gib", "backend"), [(8, "hybrid"), (8, "cpu"), (40, "resident")])
def test_saved_context_leaves_room_for_sleeping(plan, gpu_gib, backend):
    awake, sleeps = (plan(gpu_gib, 32, moe_backend=backend, sleep_idle_seconds=seconds) for seconds in (-1, 0))
    parts = sleeps.gpu.parts
    copied = parts["dense weights"] + parts["KV pool"] + (parts["expert slots"] if backend == "resident" else 0)
    assert sleeps.kv_host_bytes == pytest.approx(awake.kv_host_bytes - copied / 2, abs=1)


def test_the_embedding_table_leaves_the_gpu_unless_the_host_has_no_room(plan):
    roomy, tight = plan(12, num_tokens=8192), plan(12, host_gib=17.6, num_tokens=8192)
    assert (roomy.host_table_bytes, tight.host_table_bytes) == (151936 * 2048 * 2, 0)
    assert tight.fits and roomy.expert_slots - tight.expert_slots in (234, 235)


def test_a_cache_of_several_slot_sizes_fills_the_budget(sizes):
    mixed = replace(sizes, record_bytes=(3 << 20,) * 4 + (2 << 20,) * 44)
    plan = make_plan(Options(gpu_memory="10GiB"), machine(80), mixed)
    assert 0 <= plan.gpu.spare_bytes < 3 << 20
    assert plan.gpu.parts["expert slots"] / plan.expert_slots < 2.1 * 2**20


def test_the_mailbox_is_as_large_as_planned(sizes):
    box = Mailbox.allocate(Device("cpu"), 64, sizes.top_k, sizes.hidden_size, 1)
    assert sum(each.nbytes for each in (box.x, box.routes, box.weights, box.out)) == sizes.mailbox_bytes(64)


def test_an_unused_kv_pool_takes_no_memory_on_the_cpu(tiny_model):
    before = psutil.Process().memory_info().rss
    with LLM(tiny_model, device="cpu", num_tokens=400_000) as llm:  # 586 MiB
        llm.generate([[1] * 500])
        assert psutil.Process().memory_info().rss - before < 200 << 20


@pytest.mark.parametrize(
    ("where", "options", "expected"),
    [
        (machine(8), {"moe_backend": "resident"}, "--moe-backend hybrid"),
        (machine(8), {"num_tokens": 200_000}, "--num-tokens"),
        (machine(8), {"num_tokens": 10**30}, "--num-tokens"),
        (machine(6), {"max_model_len": 40960}, "--max-model-len"),
        (machine(8), {"moe_cache_rate": 0.5}, "--moe-cache-rate 0."),
        (machine(8), {"moe_cache_size": 3000}, "--moe-cache-size"),
        (machine(6), {"max_step_tokens": 32768, "num_tokens": 24576}, "--max-step-tokens 512"),
        (machine(8), {"moe_backend": "resident", "num_tokens": 200_000}, "--moe-backend hybrid --num-tokens"),
        (machine(3.0), {}, "--memory-ratio 0.98"),
        (machine(8), {"gpu_memory": "3GiB", "host_memory": "2GiB"}, "--gpu-memory 5GiB --host-memory 3GiB"),
        (machine(23, host_gib=2.1), {}, "--moe-backend resident"),
        (machine(0, host_gib=8), {"num_tokens": 65536}, "--num-tokens"),
    ],
)
def test_every_flag_that_a_refusal_suggests_fits(refusal, sizes, where, options, expected):
    remedies = [line for line in refusal(where, **options).splitlines() if line.startswith("  --")]
    assert any(expected in line for line in remedies)
    for words in map(shlex.split, remedies):
        values = [int(word) if word.isdecimal() else float(word) if "." in word else word for word in words[1::2]]
        changes = {name[2:].replace("-", "_"): value for name, value in zip(words[::2], values, strict=True)}
        changed_sizes = sizes.with_q8_0_dense() if "dense_format" in changes else sizes
        assert make_plan(Options(**options | changes), where, changed_sizes).fits


def test_a_refusal_gives_the_sizes_and_what_limits_host_memory(refusal):
    assert "may use 7.79 GiB" in refusal(machine(8), moe_backend="resident")
    assert "expert slots 15.2" in refusal(machine(8), moe_backend="resident")
    assert "expert cache 0.04" in refusal(machine(8, 2))
    assert ".wslconfig" in refusal(machine(8, 2, is_wsl=True))
    assert ".wslconfig" not in refusal(machine(8, 64, is_wsl=True), host_memory="2GiB")
    assert "container" in refusal(machine(8, 2, in_container=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"moe_cache_size": 7}, "7 slots cannot hold the 8 experts"),
        ({"moe_cache_rate": 0.0001}, "cannot hold the 8 experts"),
        ({"max_model_len": 50_000}, "at most 40960"),
        ({"max_model_len": 4096, "num_tokens": 1000}, "does not fit in --num-tokens"),
    ],
)
def test_contradictory_options_are_refused_with_the_numbers(plan, options, message):
    with pytest.raises(StokerError, match=message):
        plan(8, **options)


def test_the_estimate_agrees_with_the_runs_that_it_was_fitted_to(plan, sizes):
    def tok_s(**options):
        return estimate_decode(plan(80, **options), machine(80), sizes).tok_s

    assert tok_s() == pytest.approx(322, rel=0.05)
    assert tok_s(moe_cache_rate=0.25) == pytest.approx(189, rel=0.05)
    assert tok_s(moe_backend="cpu") < tok_s(moe_cache_rate=0.25, moe_backend="offload") < tok_s(moe_cache_rate=0.25)


def test_graph_sizes_follow_the_batch_limits(plan):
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
        ({"host_memory": "0GiB"}, "--host-memory needs a size"),
        ({"moe_backend": "gpu"}, "must be one of"),
        ({"moe_cache_rate": 25}, "such as 0.25"),
        ({"moe_cache_rate": 0.5, "moe_cache_size": 9}, "only one of"),
        ({"moe_cpu_threads": 0}, "1 or more"),
        ({"max_step_tokens": 10**6}, "at most 32768"),
        ({"moe_cache_rat": 0.5}, "Did you mean 'moe_cache_rate'"),
        ({"random_format": "nvfp4"}, "needs --random-weights"),
        ({"device": "xpu"}, "finds no xpu device"),
    ],
)
def test_a_bad_option_is_named(tiny_model, options, message):
    with pytest.raises(StokerError, match=message):
        LLM(tiny_model, **options)
