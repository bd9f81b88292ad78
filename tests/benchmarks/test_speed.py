"""The speed benchmarks run to their end on tiny models, which are saved under the real models' names."""

import json

import numpy as np
import pytest

from benchmarks.speed import engines, grammar, prompt_attention
from benchmarks.speed.cases import CASES
from benchmarks.workloads import inputs
from stoker.kernels._native import supported_isas
from tests.support.models.checkpoints import tiny_config
from tests.support.models.seeing import run_towers_as_on_a_gpu

pytestmark = pytest.mark.slow

LARGE_FAMILIES = {
    "Qwen3.8-Flash-Next": "qwen4_exp",
    "GLM-4.7-Flash": "glm4_moe_lite",
    "gemma-4-26B-A4B": "gemma4",
    "DeepSeek-V4-Flash": "deepseek_v4",
    "DeepSeek-V3": "deepseek_v3",
}
QUICKLY = "--device", "cpu", "--threads", 1, "--repeats", 1, "--shrink", 25
ON_GGUF_FILES = "g", "r", "f", "f-pinned", "turn", "lookup-g", "lookup-r", "lookup-f"
APART = "long", "images", *ON_GGUF_FILES


@pytest.fixture
def tiny_inputs(tmp_path):
    sizes = {"max_position_embeddings": 131072, "hidden_size": 256}
    for name in (inputs.A_CONFIG, inputs.QWEN_CONFIG):
        tiny_config("qwen3_5_moe_text", **sizes, moe_intermediate_size=256).to_json_file(tmp_path / name)
    tiny_config("gpt_oss", **sizes).to_json_file(tmp_path / inputs.B_CONFIG)
    for name, family in LARGE_FAMILIES.items():
        tiny_config(family, max_position_embeddings=131072).to_json_file(tmp_path / f"{name}.json")
    routes = np.random.default_rng(0).random((600, 3, 8)).argsort()[..., :2]
    for name in (inputs.A_TRACE, inputs.B_TRACE):
        np.savez(tmp_path / name, experts=routes)
    prompt, half_copied = [*range(40)], [*range(40, 80), *range(40)]
    (tmp_path / inputs.AGENT_TURNS).write_text(json.dumps([(prompt, half_copied)]))
    return tmp_path


@pytest.mark.skipif("avx2" not in supported_isas(), reason="the laptop case needs AVX2")
def test_every_speed_case_prints_its_figures(run_benchmark, tiny_inputs, monkeypatch):
    monkeypatch.chdir(tiny_inputs)
    lines = run_benchmark("speed", tiny_inputs, *(case for case in CASES if case not in APART), *QUICKLY)
    lines += run_benchmark("speed", tiny_inputs, "long", *QUICKLY, "--shrink", 250)
    cases_by_key = {
        "ttft_ms": {"a", "b", "saved", "flash-next", "glm", "gemma", "v4", "v3"},
        "of_limit": {"flash-next", "glm", "gemma", "v4", "v3"},
        "tok_s_after": {"long"},
        "plan": {"a", "b", "cached", "no-gpu", "laptop", "laptop-unpinned"},
        "of_short": {"context"},
        "of_best": {"split"},
        "gain": {"prefetch", "statistics"},
        "speed_up": {"mtp", "mtp-half", "mtp-all", "mtp-flash", "lookup", "lookup-b"},
        "longest_pause_s": {"crowded"},
        "times_sooner": {"saved"},
        "stored_mib_by_turn": {"saved"},
    }
    assert {key: {line["case"] for line in lines if key in line} for key in cases_by_key} == cases_by_key
    for case in ("rows", "rows-b", "rows-gemma", "rows-flash"):
        assert [line["batch"] for line in lines if line["case"] == case and line.get("breakdown")] == [1, 2, 4]
    assert [line["borrows"] for line in lines if line["case"] == "resize"] == [True, False]
    assert [line["miss_rate"] for line in lines if line["case"] == "cached" and "plan" in line] == [0]
    assert all(1 < line["tokens_per_step"] < 2 for line in lines if line["case"] == "lookup")
    slots = {line["case"]: line["slots_off_on"] for line in lines if "slots_off_on" in line}
    assert slots["mtp"][0] > slots["mtp"][1] and slots["mtp-all"] == [24, 32]


def test_the_engines_with_and_without_a_head_replay_the_same_synthetic_trace(run_benchmark, tiny_inputs, monkeypatch):
    fits, fit = [], engines.trace_with_miss_rate
    monkeypatch.setattr(engines, "trace_with_miss_rate", lambda *arguments: fits.append(arguments) or fit(*arguments))
    run_benchmark("speed", tiny_inputs, "mtp-flash", *QUICKLY)
    assert len(fits) == 2 and fits[0] == fits[1]


def test_the_images_case_compares_screenshots_with_as_much_text(run_benchmark, tiny_inputs, monkeypatch):
    run_towers_as_on_a_gpu(monkeypatch)
    config = tiny_config("qwen3_5_moe", max_position_embeddings=32768, vocab_size=1024)
    config.to_json_file(tiny_inputs / inputs.A_CONFIG)
    new, repeated, decode, memory = run_benchmark("speed", tiny_inputs, "images", *QUICKLY)
    assert new["image_tokens"] == 12 * 7 + 2 and "added_ms" in new and "peak_mib" in memory
    images, text = repeated["image_turn"], repeated["text_turn"]
    assert images["prompt_tokens"] == text["prompt_tokens"] and images["cached_tokens"] > 10 * new["image_tokens"]
    assert decode["decode_before"]["expert_slots"] == decode["decode_after"]["expert_slots"]


def test_a_missing_trace_names_the_command_that_writes_it(run_benchmark, tiny_inputs):
    (tiny_inputs / inputs.B_TRACE).unlink()
    with pytest.raises(SystemExit, match="python -m benchmarks recorded-trace"):
        run_benchmark("speed", tiny_inputs, "b", *QUICKLY)


def test_every_grammar_case_decodes_its_tokens_on_workload_g(run_benchmark, tmp_path):
    run_benchmark("random-gguf", tmp_path / "g.gguf", "--tiny", "--layers", 4)
    server_flags = "--device", "cpu", "--moe-cpu-threads", 1, "--moe-collect-stats"
    lines = run_benchmark("grammar", tmp_path / "g.gguf", "--tokens", 24, "--repeats", 1, *server_flags)
    assert [line["case"] for line in lines] == list(grammar.CASES)
    assert all(0 < line["miss_rate"] < 1 for line in lines)


@pytest.mark.skipif("avx2" not in supported_isas(), reason="workload F needs AVX2")
def test_the_cases_on_gguf_files_print_their_figures(run_benchmark, tiny_inputs):
    for workload, name in (("G", inputs.G_FILE), ("F", inputs.F_FILE)):
        run_benchmark("random-gguf", tiny_inputs / name, "--workload", workload, "--tiny", "--layers", 4)
    lines = run_benchmark("speed", tiny_inputs, *ON_GGUF_FILES, *QUICKLY)
    assert {line["case"] for line in lines if "ttft_ms" in line or "speed_up" in line} == set(ON_GGUF_FILES)
    assert [line["batch"] for line in lines if line["case"] == "r" and "batch" in line] == [1, 2, 4, 8]
    [turn] = (line for line in lines if line["case"] == "turn")
    assert 60 <= turn["computed_tokens"] <= 60 + 2 * 128


def test_prompt_attention_is_timed_for_each_kind_of_head(run_benchmark):
    lines = run_benchmark("prompt-attention", "--device", "cpu", "--tokens", 70)
    assert [line["heads"] for line in lines] == list(prompt_attention.SHAPES) and all(line["ms"] for line in lines)
