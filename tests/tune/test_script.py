"""benchmarks/tuning.py, on tiny models that bear the real ones' names."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.models.checkpoints import tiny_config

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "tuning.py"
pytestmark = pytest.mark.slow


@pytest.fixture
def configs(tmp_path):
    families = {
        "OLMoE-1B-7B-0924": "olmoe",
        "Mixtral-8x7B-v0.1": "mixtral",
        "Qwen3.6-35B-A3B-NVFP4": "qwen3_5_moe_text",
        "gpt-oss-120b": "gpt_oss",
    }
    for name, family in families.items():
        tiny_config(family).to_json_file(tmp_path / f"{name}.json")
    return tmp_path


def test_every_case_gives_its_figures(configs, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    from tuning import CASES
    from tuning_cases import run_case

    tables = configs / "tables"
    arguments = SimpleNamespace(configs=configs, tables=tables, device="cpu", threads=1, time_limit=90, shrink=1024)
    lines = [{"case": name, **line} for name in CASES for line in run_case(name, arguments)]
    figures = {
        "search_s": {"olmoe", "a", "b", "flash-next", "olmoe-tp2", "granite", "mixtral"},
        "grouped_mm_us": {"rivals"},
        "mean_gain_over": {"rivals"},
        "behind": {"exhaustive"},
        "gain_over": {"end-to-end"},
    }
    assert {key: {line["case"] for line in lines if key in line} for key in figures} == figures
    assert len(list(tables.iterdir())) == 7
    assert max(line["logprob_change"]["largest"] for line in lines if "tiles" in line) < 0.01


def test_a_case_that_fails_or_runs_out_of_time_does_not_stop_the_next(configs):
    def run(*words):
        command = sys.executable, SCRIPT, configs, configs, "--device", "cpu", "--threads", 1, "--shrink", 4096, *words
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
        return done.returncode, [json.loads(line) for line in done.stdout.splitlines()]

    status, lines = run("rivals", "granite", "--patience", 10)
    assert status == 1 and "made by the case olmoe" in lines[0]["error"] and "search_s" in lines[-1]
    status, lines = run("a", "b", "--patience", 0)
    assert [line["case"] for line in lines if "out of time" in line["error"]] == ["a", "b"]
