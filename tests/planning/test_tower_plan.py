"""A vision tower changes a plan only where it cannot borrow its memory."""

from dataclasses import replace

import pytest

from stoker.checkpoint.shard import Shard
from stoker.hardware.device import Device
from stoker.options import Options
from stoker.planning.advice import FitAdvisor
from stoker.planning.describe import describe
from stoker.planning.planner import make_plan
from tests.planning.test_planner import GIB, machine, sizes

__all__ = ["sizes"]

TOWER_BYTES = 5 * GIB // 4


def plans(sizes, where, **options):
    """Returns the plan without a tower, and with one."""
    return [make_plan(Options(**options), where, replace(sizes, tower_bytes=nbytes)) for nbytes in (0, TOWER_BYTES)]


def missing_bytes(sizes, plan):
    return TOWER_BYTES - plan.max_step_tokens * sizes.activation_bytes


@pytest.mark.parametrize("gpu_gib", [0, 8, 12, 16])
def test_with_a_cache_to_borrow_from_or_no_gpu_text_pays_nothing(sizes, gpu_gib):
    text, seeing = plans(sizes, machine(gpu_gib))
    assert seeing == text


@pytest.mark.parametrize("backend", ["resident", "cpu"])
def test_without_a_cache_the_plan_reserves_what_the_activations_lack(sizes, backend):
    _, plan = plans(sizes, machine(40), moe_backend=backend)
    assert plan.fits and plan.gpu.parts["vision tower"] == missing_bytes(sizes, plan)


def test_a_small_cache_lends_all_but_one_layer(sizes):
    _, plan = plans(sizes, machine(12), moe_cache_size=sizes.experts_per_layer + 10)
    assert plan.gpu.parts["vision tower"] == missing_bytes(sizes, plan) - 10 * sizes.record_bytes[0]


def test_a_cache_that_cannot_shrink_is_made_smaller(sizes):
    where = machine(12)
    text, plan = plans(sizes, replace(where, gpu=replace(where.gpu, can_shrink_cache=False)))
    assert plan.fits and plan.expert_slots < text.expert_slots
    assert plan.gpu.parts["vision tower"] == missing_bytes(sizes, plan)


def test_experts_that_are_resident_only_without_the_tower_are_all_cached(sizes):
    options = {"num_tokens": 32768, "max_step_tokens": 4096}
    needed = plans(sizes, machine(40), **options)[0].gpu.used_bytes
    text, plan = plans(sizes, machine(40), gpu_memory=needed, **options)
    assert (text.backend, plan.backend, plan.expert_slots) == ("resident", "hybrid", sizes.experts) and plan.fits


def test_a_refusal_says_how_to_do_without_the_tower(sizes):
    options = {"moe_backend": "resident", "num_tokens": 4096, "max_step_tokens": 512}
    options["gpu_memory"] = plans(sizes, machine(40), **options)[0].gpu.used_bytes
    advisor = FitAdvisor(Options(**options), machine(40), replace(sizes, tower_bytes=TOWER_BYTES))
    assert "--no-vision" in advisor.refusal(plans(sizes, machine(40), **options)[1])


@pytest.mark.parametrize("random_weights", [False, True])
def test_only_the_first_rank_counts_the_tower(seeing_models, random_weights):
    options, model = Options(tp_size=2, random_weights=random_weights), str(seeing_models("qwen3_5_moe"))
    first, second = (describe(model, options, Device("cpu"), Shard(rank, 2)).sizes(options) for rank in range(2))
    assert first.tower_bytes > second.tower_bytes == 0
