"""When the plan keeps an MTP head, and what it counts for it."""

from dataclasses import replace

import pytest

from stoker.hardware.device import Device
from stoker.hardware.machine import Gpu, Machine
from stoker.options import Options
from stoker.planning.describe import describe
from stoker.planning.planner import make_plan
from stoker.planning.ranks import plan_ranks
from stoker.planning.sizes import ModelSizes
from stoker.planning.speed import estimate_decode
from tests.support.models.checkpoints import QWEN3_5_35B, tiny_config

GIB = 2**30
CPU = Machine("test", None, 64 * GIB, cpu_threads=8)
FIXED = Options(num_tokens=4096, max_step_tokens=512, max_running_requests=1, kv_host_memory=0)


@pytest.fixture(scope="module")
def sizes(tmp_path_factory):
    """The sizes of a shallow Qwen3.5 with its head, and of the same model described without one."""
    folder = tmp_path_factory.mktemp("config")
    tiny_config("qwen3_5_moe_text", **QWEN3_5_35B, num_hidden_layers=4).save_pretrained(folder)
    options = (Options(random_weights=True, speculate=speculate) for speculate in ("mtp", "off"))
    described = (describe(str(folder), each, Device("cpu")) for each in options)
    return [ModelSizes.of(each.model, each.weights) for each in described]


def test_the_plan_counts_the_head_and_the_estimate_does_not(sizes):
    both, own = sizes
    assert both.without_mtp() == own and both.with_q8_0_dense().without_mtp() == own.with_q8_0_dense()
    assert (both.layers, both.bank_layers) == (4, 5)
    plan, plain = (make_plan(FIXED, CPU, each) for each in sizes)
    added = {name: nbytes - plain.host.parts[name] for name, nbytes in plan.host.parts.items()}
    assert plan.has_mtp and not plain.has_mtp
    assert added["expert bank"] + added["dense weights"] == pytest.approx(2 * 845e6, rel=0.001)  # as published
    assert added["KV pool"] == plain.host.parts["KV pool"]  # the model too has one attention layer
    assert estimate_decode(plan, CPU, both) == estimate_decode(plain, CPU, own)


def test_by_default_a_head_never_sends_experts_to_disk(sizes):
    both, own = sizes
    roomy = make_plan(FIXED, CPU, both).host.used_bytes
    for nbytes, has_mtp in ((roomy, True), (roomy - 1, False), (roomy // 2, False)):
        options = replace(FIXED, host_memory=nbytes)
        plan, required = (make_plan(replace(options, speculate=each), CPU, both) for each in ("auto", "mtp"))
        assert plan.fits and plan.has_mtp == has_mtp and required.has_mtp
        assert has_mtp or plan == make_plan(options, CPU, own)


def test_a_gpu_gets_a_head_unless_it_is_turned_down(sizes):
    gpu = replace(CPU, gpu=Gpu(24 * GIB, 24 * GIB))
    options = Options(), Options(speculate="mtp"), Options(speculate="lookup"), Options(speculate="off")
    assert [make_plan(each, gpu, sizes[0]).has_mtp for each in options] == [True, True, False, False]


def test_ranks_keep_a_head_only_if_all_can(sizes):
    planned = plan_ranks(replace(FIXED, tp_size=2), [CPU, CPU], sizes)
    assert [(plan.fits, plan.has_mtp) for plan in planned.plans] == [(True, False)] * 2
