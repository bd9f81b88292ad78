"""benchmarks/speed.py, on tiny models that bear the real ones' names."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from stoker.kernels._native import supported_isas
from tests.support.models.checkpoints import tiny_config

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "speed.py"
pytestmark = pytest.mark.slow

LARGE = {
    "Qwen3.8-Flash-Next": "qwen4_exp",
    "GLM-4.7-Flash": "glm4_moe_lite",
    "gemma-4-26B-A4B": "gemma4",
    "DeepSeek-V4-Flash": "deepseek_v4",
    "DeepSeek-V3": "deepseek_v3",
}


@pytest.fixture
def speed(tmp_path):
    sizes = {"max_position_embeddings": 131072, "hidden_size": 256}
    for name in ("Qwen3.6-35B-A3B-NVFP4", "Ornith-1.5-35B-A3B"):
        tiny_config("qwen3_5_moe_text", **sizes, moe_intermediate_size=256).to_json_file(tmp_path / f"{name}.json")
    tiny_config("gpt_oss", **sizes).to_json_file(tmp_path / "gpt-oss-120b.json")
    for name, family in LARGE.items():
        tiny_config(family, max_position_embeddings=131072).to_json_file(tmp_path / f"{name}.json")
    routes = np.random.default_rng(0).random((600, 3, 8)).argsort()[..., :2]
    for name in ("qwen3.6-35b-a3b.synthetic", "gpt-oss-120b"):
        np.savez(tmp_path / f"{name}.npz", experts=routes)

    def run(*words):
        flags = "--device", "cpu", "--threads", 1, "--repeats", 1, "--shrink", 25
        command = map(str, (sys.executable, SCRIPT, tmp_path, tmp_path, *flags, *words))
        done = subprocess.run(list(command), stdout=subprocess.PIPE, text=True, timeout=900)
        print(done.stdout)
        return done.returncode, [json.loads(line) for line in done.stdout.splitlines()]

    return run


@pytest.mark.skipif("avx2" not in supported_isas(), reason="the laptop cases need AVX2")
def test_every_case_gives_its_figures(speed):
    status, lines = speed("--patience", 10)
    figures = {
        "ttft_ms": {"a", "b", "saved", "flash-next", "glm", "gemma", "v4", "v3"},
        "of_in_turn": {"flash-next", "glm", "gemma", "v4", "v3"},
        "tok_s_after": {"long"},
        "plan": {"a", "b", "resident", "cached", "no-gpu", "laptop", "laptop-unpinned"},
        "of_short": {"context"},
        "of_memcpy": {"link"},
        "of_best": {"split", "split-4", "split-2"},
        "recall": {"prefetch", "prefetch-75"},
        "of_bench": {"serving"},
        "longest_pause_s": {"serving"},
        "times_sooner": {"saved"},
        "stored_mib_by_turn": {"saved"},
        "saving_costs": {"saved"},
        "error": set(),
    }
    assert {key: {line["case"] for line in lines if key in line} for key in figures} == figures
    assert status == 0
    assert sum(line["case"] == "resize" and "tok_s" in line for line in lines) == 2
    assert [line["miss_rate"] for line in lines if line["case"] == "cached" and "plan" in line] == [0]


def test_a_case_that_fails_or_runs_out_of_time_does_not_stop_the_next(speed, tmp_path):
    (tmp_path / "gpt-oss-120b.json").unlink()
    status, lines = speed("b", "link", "--patience", 10)
    assert (status, [(line["case"], "error" in line) for line in lines]) == (1, [("b", True), ("link", False)])
    status, lines = speed("a", "link", "--patience", 0)
    assert [line["case"] for line in lines if "out of time" in line.get("error", "")] == ["a", "link"]
