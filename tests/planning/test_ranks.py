import json
import random
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from stoker import LLM, StokerError
from stoker.checkpoint.quantisation import Quantisation
from stoker.checkpoint.random import RandomSource
from stoker.checkpoint.shard import Shard
from stoker.checkpoint.weights import Weights
from stoker.cli.app import app
from stoker.hardware.device import Device
from stoker.hardware.machine import Gpu, Machine
from stoker.kernels.tables import Shape
from stoker.layers.moe import separate_experts
from stoker.models import builder_for
from stoker.options import Options
from stoker.planning.ranks import plan_ranks
from stoker.planning.sizes import ModelSizes
from stoker.tune.shapes import rank_shapes
from tests.support.models.checkpoints import QWEN3_5_35B, QWEN3_8_FLASH_NEXT, QWEN3_30B, tiny_config

GIB = 2**30


def shares(family, shape, ranks, fmt="nvfp4", layers=8):
    config = tiny_config(family, **shape, num_hidden_layers=layers)
    weights = [Weights(RandomSource(Quantisation(), fmt), Device("cpu"), Shard(rank, ranks)) for rank in range(ranks)]
    return weights, [ModelSizes.of(builder_for(family)(config, each), each) for each in weights]


def machines(*cards_gib, host_gib=128):
    return [Machine("test", Gpu(int(gib * GIB), int(gib * GIB)), int(host_gib * GIB), 14) for gib in cards_gib]


def plan_of(folder, *flags):
    return json.loads(CliRunner().invoke(app, ["plan", str(folder), *map(str, flags), "--json"]).stdout)


@pytest.fixture(scope="module")
def halves():
    return shares("qwen3_5_moe_text", QWEN3_5_35B, 2, layers=40)[1]


def test_flash_next_with_eight_full_contexts_fits_two_cards_of_48_gib(tmp_path):
    published = {"num_hidden_layers": 48, "num_experts": 512, "ngram_vocab_size_base": 20_000_000}
    tiny_config("qwen4_exp_text", **QWEN3_8_FLASH_NEXT | published | {"split_ngram_parts": 128}).save_pretrained(
        tmp_path
    )
    flags = "--random-format", "nvfp4", "--kv-cache-dtype", "fp8", "--gpu-memory", "48GiB", "--host-memory", "192GiB"
    one, two = (plan_of(tmp_path, *flags, "--num-tokens", 8 * 262144, "--tp-size", ranks) for ranks in (1, 2))
    assert two["fits"] and (two["num_tokens"], two["max_model_len"], two["max_running_requests"]) == (
        8 << 18,
        1 << 18,
        8,
    )
    assert two["gpu_bytes"] <= 48 * GIB and two["expert_slots"] > 3 * one["expert_slots"]
    for part in ("expert bank", "n-gram table", "embedding table"):
        assert sum(rank["host"]["parts"][part] for rank in two["ranks"]) == pytest.approx(
            one["host"]["parts"][part], 0.01
        )


def test_unequal_cards_share_a_pool_and_the_larger_caches_more(halves):
    small, large = plan_ranks(Options(tp_size=2), machines(4.5, 24), halves).plans
    [alone, _] = plan_ranks(Options(tp_size=2), machines(24, 24), halves).plans
    assert alone.backend == "resident" and small.backend == large.backend == "hybrid"
    assert small.num_tokens == large.num_tokens < alone.num_tokens
    assert small.expert_slots < 2000 and large.expert_slots == halves[1].experts
    assert small.cpu_threads == large.cpu_threads == 7


def test_ranks_agree_on_step_settings_for_any_pair_of_cards(halves):
    draw, fitted = random.Random(0), 0
    for _ in range(60):
        where = machines(draw.uniform(3.5, 9), draw.uniform(3.5, 30), host_gib=draw.uniform(8, 40))
        where[1] = replace(where[1], distrusted=draw.random() < 0.2)
        planned = plan_ranks(Options(tp_size=2), where, halves)
        if not planned.refusal:
            own = dict.fromkeys(
                ["expert_slots", "spare_slots", "slot_classes", "arena_bytes", "weight_bytes", "host_table_bytes"]
            )
            first, second = (replace(plan, **own, gpu=None, host=None, ram_classes=None) for plan in planned.plans)
            assert first == second and sum(plan.host.used_bytes for plan in planned.plans) <= where[0].host_bytes
            fitted += 1
    assert fitted > 30


def test_a_card_that_is_too_small_is_named(halves):
    assert "for rank 1" in plan_ranks(Options(tp_size=2), machines(24, 2), halves).refusal


def test_advised_host_memory_covers_all_ranks(halves):
    options = Options(tp_size=2, host_memory="3GiB")
    planned = plan_ranks(options, machines(8, 8), halves)
    [advised] = (each for each in planned.advisors[0].remedies(planned.plans[0]) if each.startswith("--host-memory"))
    assert not plan_ranks(replace(options, host_memory=advised.split()[1]), machines(8, 8), halves).refusal


@pytest.mark.parametrize(
    ("fmt", "ranks", "widths", "experts"),
    [("nvfp4", 4, {192}, 128), ("q4_k", 2, {256, 512}, 128), ("q4_k", 4, {256, 512}, 64)],
)
def test_ranks_hold_each_weight_once_and_the_tuner_knows_their_shapes(fmt, ranks, widths, experts):
    [whole], _ = shares("qwen3_moe", QWEN3_30B, 1, fmt, layers=2)
    weights, sizes = shares("qwen3_moe", QWEN3_30B, ranks, fmt, layers=2)
    shapes = {layer.shape for each in weights for layer in each.expert_layers}
    assert {(shape.layout.width, shape.experts) for shape in shapes} == {(width, experts) for width in widths}
    assert set(rank_shapes([Shape(whole.expert_layers[0].layout, 128, 8)], ranks)) == shapes
    assert [each.expert_bytes for each in sizes] == pytest.approx([whole.expert_bytes / ranks] * ranks, 0.01)
    assert sum(each.dense_bytes for each in weights) == pytest.approx(whole.dense_bytes, 0.01)


@pytest.mark.parametrize(
    ("family", "ranks", "message"),
    [("qwen3_moe", 3, "4 attention heads .* These can: 1, 2, 4[.]"), ("deepseek_v4", 4, "2 output groups .*: 1, 2[.]")],
)
def test_an_impossible_tp_size_is_refused_with_the_possible_ones(tmp_path, monkeypatch, family, ranks, message):
    tiny_config(family).save_pretrained(tmp_path)
    monkeypatch.delattr("stoker.parallel.leader._start")
    with pytest.raises(StokerError, match=message):
        LLM(tmp_path, device="cpu", random_weights=True, tp_size=ranks)


def test_layers_in_different_formats_deal_their_experts_out_alike():
    def counts(*formats):
        weights = Weights(None, Device("cpu"), Shard(0, 4))
        for fmt in formats:
            weights.source = RandomSource(Quantisation(), fmt)
            weights.experts(separate_experts("experts", 8, 256, 512), 2)
        return [len(layer.experts) for layer in weights.expert_layers]

    assert (counts("q8_0"), counts("q4_k", "q8_0")) == ([8], [4, 4])
    with pytest.raises(StokerError, match="fewer than 4 parts of 256"):
        counts("q8_0", "q4_k")
