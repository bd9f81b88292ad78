"""The commands on a model that has no experts."""

import json

import numpy as np
import pytest

from tests.support.models.checkpoints import LLAMA_8B, tiny_config


@pytest.fixture
def large(tmp_path):
    tiny_config("llama", **LLAMA_8B).to_json_file(tmp_path / "8B.json")
    return tmp_path / "8B.json"


@pytest.fixture
def tiny(tmp_path):
    tiny_config("llama").save_pretrained(tmp_path)
    return tmp_path


def test_a_plan_puts_the_weights_on_the_card_and_ignores_the_flags_for_experts(stoker, large):
    flags = large, "--card", "RTX 4090", "--ram", "ddr5-5200"
    result = json.loads(stoker("plan", *flags, "--json").stdout)
    assert (result["fits"], result["backend"], result["experts"], result["expert_slots"]) == (True, "resident", 0, 0)
    weights = result["gpu"]["parts"]["dense weights"] + result["host"]["parts"]["embedding table"]
    assert weights == pytest.approx(2 * 8_030_261_248, rel=1e-4)  # norms are not counted
    assert 45 < result["estimate"]["tok_s"] < 1008 / 15  # the card's bandwidth over what a token reads
    tuned = stoker("plan", *flags, "--moe-backend", "cpu", "--moe-cache-size", 5, "--json")
    assert json.loads(tuned.stdout) == result and "ignores --moe-backend, --moe-cache-size." in tuned.stderr
    assert "dense model" in stoker("plan", *flags).stdout


def test_a_plan_for_a_card_counts_the_mtp_head(stoker, tmp_path):
    tiny_config("qwen3_5_text").save_pretrained(tmp_path)
    result = json.loads(stoker("plan", tmp_path, "--card", "RTX 3060", "--speculate", "mtp", "--json").stdout)
    assert result["fits"] and result["mtp"]["dense weights"] > 0 == result["mtp"]["experts"]


@pytest.mark.parametrize("machine", [("--gpu-memory", "12GiB"), ("--device", "cpu", "--host-memory", "12GiB")])
def test_a_model_that_does_not_fit_is_refused_with_its_size(stoker, large, machine):
    result = json.loads(stoker("plan", large, "--host-memory", "64GiB", *machine, "--json").stdout)
    assert not result["fits"] and not result["ram_slots"]
    assert "weights take 14.96 GiB" in result["refusal"] and "smaller quantisation" in result["refusal"]
    assert "--dense-format q8_0" in result["remedies"] and "--moe" not in result["refusal"]


def test_bench_compares_a_step_with_the_speed_of_memory(stoker, tiny, device):
    flags = "--random-weights", "--device", device, "--repeats", 1, "--decode-tokens", 8, "--prompt-tokens", 16
    result = json.loads(stoker("bench", tiny, *flags, "--json").stdout)
    [decode] = result["decode"]
    assert (result["routing"], decode["miss_rate"], list(decode["breakdown"])) == ("none", None, ["device"])
    part = decode["breakdown"]["device"]
    assert part["bytes"] > result["weight_bytes"] and part["ceiling_gb_s"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tune --device cpu", "needs no tuning"),
        ("plan --random-format q4_k", "sets the format of experts"),
        ("run --random-weights --moe-record-trace new.npz", "no routing to record"),
        ("bench --random-weights --replay old.npz", "no routing that a trace could replace"),
    ],
)
def test_what_needs_experts_is_refused(stoker, tiny, monkeypatch, arguments, message):
    monkeypatch.chdir(tiny)
    np.savez("old.npz", experts=np.zeros((4, 3, 1), np.uint8))
    command, *flags = arguments.split()
    result = stoker(command, tiny, *flags, input="Hi")
    assert result.exit_code and message in " ".join(result.stderr.split())
    assert not (tiny / "new.npz").exists()
