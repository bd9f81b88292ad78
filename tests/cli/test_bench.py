import json
import re
from pathlib import Path

import numpy as np
import pytest

from stoker.experts.stats.totals import WINDOW_STEPS
from stoker.options import Options

FLAGS = ("--device", "cpu", "--batch", "1,2", "--prompt-tokens", "16, 48", "--decode-tokens", 4, "--repeats", 1)


def test_json_is_alone_on_stdout(stoker, tiny_chat_model):
    result = json.loads(stoker("bench", tiny_chat_model, *FLAGS, "--json").stdout)
    assert [row["batch"] for row in result["decode"]] == [1, 2]
    assert [row["tokens"] for row in result["prefill"]] == [16, 48]


def test_tables_show_decode_prefill_and_memory(stoker, tiny_chat_model):
    printed = stoker("bench", tiny_chat_model, *FLAGS).stdout
    assert all(
        words in printed for words in ["Decode batch", "device work", "Prompt tokens", " 48 ", "Peak host memory"]
    )


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--no-moe-overlap --random-weights", {"moe_overlap": False, "random_weights": True}),
        ("--moe-cache-rate 0.25 --gpu-memory 8GiB", {"moe_cache_rate": 0.25, "gpu_memory": 8 * 2**30}),
        ("--moe-backend hybrid --cuda-graph-max-bs 0", {"moe_backend": "hybrid", "cuda_graph_max_bs": 0}),
    ],
)
def test_flags_become_options(stoker, monkeypatch, flags, options):
    seen = {}
    monkeypatch.setattr("stoker.bench.protocol.run_bench", seen.update)
    stoker("bench", "--model", "name", "--replay", "trace.npz", "--json", *flags.split())
    assert seen == {
        "model": "name",
        "options": Options(**options),
        "batches": [1],
        "prompt_tokens": [128, 1024],
        "replay": Path("trace.npz"),
        "decode_tokens": None,
        "accept": [],
        "repeats": 3,
        "context_tokens": 128,
    }


@pytest.mark.parametrize(
    "command", [("bench", *FLAGS, "--json"), ("run", "Hello", "--max-tokens", 6, "--device", "cpu")]
)
def test_statistics_go_to_standard_error(stoker, tiny_chat_model, tmp_path, command):
    flags = "--moe-cache-size", 4, "--moe-collect-stats", "--moe-record-trace", tmp_path / "run.npz"
    result = stoker(command[0], tiny_chat_model, *command[1:], *flags)
    reported = re.findall(r"MoE cache \((\d+) decode steps", result.stderr)
    assert sum(map(int, reported)) == np.load(tmp_path / "run.npz")["step"][-1] + 1
    assert "MoE" not in result.stdout


def test_help_says_how_often_statistics_are_logged(stoker):
    assert f"every {WINDOW_STEPS} decode steps" in " ".join(stoker("bench", "--help").stdout.split())
