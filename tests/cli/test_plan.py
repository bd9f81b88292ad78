import json
import re
import shutil

import pytest

from stoker.options import Options
from stoker.startup.build import build_engine
from tests.support.models.checkpoints import QWEN3_8_FLASH_NEXT, QWEN3_30B, tiny_config
from tests.support.models.heads import save_tiny_with_head

GIB = 2**30
SMALL_PC = ("--random-format", "nvfp4", "--gpu-memory", "8GiB", "--host-memory", "32GiB")


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "Qwen3-30B.json"
    tiny_config("qwen3_moe", **QWEN3_30B, num_hidden_layers=48).to_json_file(path)
    return path


@pytest.fixture
def planned(stoker):
    return lambda *args: json.loads(stoker("plan", *args, "--json").stdout)


def test_a_config_is_planned_for_another_machine(planned, config):
    result = planned(config, *SMALL_PC, "--num-tokens", 32768)
    assert (result["fits"], result["sized_from"], result["num_tokens"]) == (True, "config", 32768)
    assert 8 < result["expert_slots"] < 1000
    assert 7.99 * GIB < result["gpu_bytes"] == sum(result["gpu"]["parts"].values()) <= 8 * GIB
    saved = result["host"]["parts"]["saved context"]
    assert 17 * GIB < result["host_bytes"] - saved < 18 * GIB
    assert 6 * GIB < result["kv_host_bytes"] < saved
    assert planned(config, "--gpu-memory", "24GiB", "--host-memory", "2TiB")["host"]["limit_bytes"] == 2**41


def test_a_named_card_and_ram_are_another_machine(stoker, planned, config, monkeypatch):
    monkeypatch.setattr("stoker.hardware.machine.Machine.here", None)
    flags = config, "--random-format", "nvfp4", "--card", "RTX 3060", "--ram", "ddr4-3200"
    result, printed = planned(*flags), stoker("plan", *flags).stdout
    estimate = result["estimate"]
    assert (result["device"], result["cpu_threads"], result["ram_slots"]) == ("RTX 3060 of 12 GiB", 8, 0)
    assert 10.8 * GIB < result["gpu_bytes"] < 11 * GIB  # start-up's default takes 90% of what is free
    assert [estimate["rates"][name] for name in ("gpu_gb_s", "link_gb_s", "cpu_gb_s")] == [324, 23.6, 41]
    assert estimate["full_context_tok_s"] < estimate["tok_s"] and estimate["prompt_tokens"] == 13000
    for name in ("tok_s", "full_context_tok_s", "first_token_s"):
        low, high = estimate[f"{name}_range"]
        assert low < estimate[name] < high
    assert re.search(r"At the full context of \d+ tokens: about [\d.]+ tok/s \([\d.]+ to [\d.]+\)", printed)
    assert re.search(r"First token of a 13000-token prompt: about [\d.]+ s \([\d.]+ to [\d.]+\)", printed)


def test_bandwidth_flags_describe_the_same_machine_as_its_names(planned, config):
    same = config, "--random-format", "nvfp4", "--gpu-memory", "10GiB"
    rates = "--gpu-bandwidth", "360GB/s", "--gpu-tflops", 25, "--link-bandwidth", 31.5, "--ram-bandwidth", 51.2
    named = planned(*same, "--card", "3060", "--ram", "DDR4 3200")
    assert planned(*same, *rates)["estimate"] == named["estimate"]


def test_a_limit_on_pinning_is_announced_with_its_speed(stoker, planned, config):
    flags = config, *SMALL_PC, "--pinned-memory", "9GiB"
    limited, whole = planned(*flags)["estimate"], planned(config, *SMALL_PC)["estimate"]
    assert (limited["pinned_share"], whole["pinned_share"]) == (25 / 48, 1)  # 8.2 of 15.2 GiB, after the embedding
    assert limited["tok_s"] < whole["tok_s"]
    assert "leave 48% of the experts unpinned" in stoker("plan", *flags).stdout


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (("--card", "RTX 4060 Ti"), '"RTX 4060 Ti 8GB" or "RTX 4060 Ti 16GB"'),
        (("--card", "Arc B580"), "--gpu-bandwidth"),
        (("--ram", "64GB"), "--host-memory"),
        (("--gpu-bandwidth", "0"), "above zero"),
        (("--link-bandwidth", "16 Gbit/s"), "such as 64 GB/s"),
        (("--card", "RTX 3060", "--device", "cpu"), "Leave out --device cpu"),
    ],
)
def test_a_machine_that_is_not_understood_is_refused_before_the_model_is_looked_for(stoker, flags, says):
    result = stoker("plan", "./nowhere", *flags)
    assert (result.exit_code, says in result.stderr) == (1, True), result.stderr


def test_freetokens_flags_fit_flash_next_on_a_workstation(planned, tmp_path):
    shape = QWEN3_8_FLASH_NEXT | {"num_hidden_layers": 48, "num_experts": 512, "ngram_vocab_size_base": 20_000_000}
    tiny_config("qwen4_exp", **shape | {"split_ngram_parts": 128}).save_pretrained(tmp_path)
    flags = """--moe-backend offload --ple-backend pinned --num-tokens 262144 --memory-ratio 0.94 --moe-prefill-hit-d2d
        --max-running-requests 8 --cuda-graph-max-bs 8 --gpu-memory 48GiB --host-memory 192GiB --random-format nvfp4"""
    wide, narrow = (planned("--model", tmp_path, *flags.split(), "--kv-cache-dtype", kind) for kind in ("auto", "fp8"))
    assert (wide["fits"], wide["max_model_len"], wide["ple_backend"]) == (True, 262144, "pinned")
    assert 47.7 * GIB < wide["host"]["parts"]["n-gram table"] < 49 * GIB
    assert narrow["gpu"]["parts"]["KV pool"] < 0.51 * wide["gpu"]["parts"]["KV pool"]
    assert narrow["expert_slots"] > wide["expert_slots"] > 8984


def test_the_table_says_what_goes_where_and_what_is_assumed(stoker, config):
    printed = stoker("plan", config, *SMALL_PC).stdout
    parts = ["driver context", "dense weights", "KV pool", "working memory", "expert slots", "expert bank", "mailbox"]
    words = ["hybrid backend", "Context: 24576", "from the config", "Estimated", "link 20 GB/s"]
    assert [each for each in parts + words if each not in printed] == []


def test_experts_that_stay_on_disk_are_announced_with_their_speed(stoker, planned, config):
    flags = (config, *SMALL_PC, "--host-memory", "6GiB")
    result, whole, printed = planned(*flags), planned(config, *SMALL_PC), stoker("plan", *flags).stdout
    assert result["fits"] and result["host_bytes"] <= 6 * GIB
    assert result["estimate"]["tok_s"] < whole["estimate"]["tok_s"]
    assert (whole["ram_slots"], whole["estimate"]["disk_miss_rate"]) == (0, None)
    words = [f"keeps {result['ram_slots']} of 6144", "read from disk", "Estimated", "disk 2 GB/s", "expert cache"]
    assert [each for each in words if each not in printed] == []


def test_a_plan_that_does_not_fit_exits_zero_with_remedies_that_do(stoker, planned, config):
    flags = (config, *SMALL_PC, "--num-tokens", 200_000)
    result, printed = planned(*flags), stoker("plan", *flags)
    assert (result["fits"], result["estimate"], printed.exit_code) == (False, None, 0)
    assert result["refusal"] in printed.stdout
    assert [planned(*flags, *remedy.split())["fits"] for remedy in result["remedies"]] == [True, True, True]
    assert "--dense-format q8_0" in result["remedies"][1]


def test_start_up_follows_the_plan(planned, tiny_model):
    result = planned(tiny_model, "--device", "cpu", "--moe-cache-rate", 0.5)
    built = build_engine(str(tiny_model), Options(device="cpu", moe_cache_rate=0.5)).plan
    assert (result["sized_from"], result["gpu_bytes"], result["host_bytes"]) == ("checkpoint", 0, built.host.used_bytes)
    assert (result["expert_slots"], result["num_tokens"]) == (built.expert_slots, built.num_tokens)


def test_start_up_refuses_with_the_same_message_as_plan(stoker, planned, tiny_model):
    flags = ("--device", "cpu", "--host-memory", "256MiB")
    assert stoker("run", tiny_model, "Hi", *flags).stderr == f"Error: {planned(tiny_model, *flags)['refusal']}\n"


def test_a_folder_that_lacks_a_shard_is_refused(stoker, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    shards = {"a": "model.safetensors", "b": "second.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    result = stoker("plan", folder, "--device", "cpu")
    assert result.exit_code == 1
    assert "second.safetensors is missing" in result.stderr


def test_the_estimate_follows_what_a_benchmark_measured_here(stoker, planned, tiny_model, cache_folder, monkeypatch):
    monkeypatch.setattr("stoker.startup.calibrate.LEAST_SAMPLE_BYTES", 0)
    flags = tiny_model, "--device", "cpu", "--moe-cpu-threads", 1
    assumed = planned(*flags)["estimate"]
    stoker("bench", *flags, "--prompt-tokens", 4, "--decode-tokens", 4, "--repeats", 1)
    [path] = cache_folder.glob("*/*.json")
    stored = json.loads(path.read_text())
    stored["figures"] |= {"dram_bytes_per_s": 5e9, "cpu_expert_seconds": stored["figures"]["expert_bytes"] / 3e9}
    path.write_text(json.dumps(stored))
    measured = planned(*flags)["estimate"]
    assert (assumed["calibrated"], measured["calibrated"], measured["rates"]["cpu_gb_s"]) == (False, True, 3)
    assert measured["tok_s"] == pytest.approx(assumed["tok_s"] * 3 / assumed["rates"]["cpu_gb_s"])
    assert "Measured on this machine: CPU 3 GB/s." in stoker("plan", *flags).stdout
    assert not planned(tiny_model, "--device", "cpu", "--moe-cpu-threads", 2)["estimate"]["calibrated"]


def test_an_mtp_heads_memory_is_shown(stoker, planned, tmp_path):
    folder = save_tiny_with_head(tmp_path, "glm4_moe_lite")
    both, own = (planned(folder, "--device", "cpu", "--speculate", each) for each in ("auto", "off"))
    added = {name: nbytes - own["host"]["parts"][name] for name, nbytes in both["host"]["parts"].items()}
    assert own["mtp"] is None and all(both["mtp"].values())
    assert list(both["mtp"].values()) == [added[name] for name in ("dense weights", "expert bank", "KV pool")]
    assert "That includes the MTP head: dense weights" in stoker("plan", folder, "--device", "cpu").stdout
    assert "That includes the MTP head" in stoker("plan", folder, "--gpu-memory", "8GiB").stdout
