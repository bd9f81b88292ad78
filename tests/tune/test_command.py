"""`stoker tune`, run end to end on the CPU's kernels."""

import json
import logging
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from stoker import LLM
from stoker.kernels.cpu import CpuKernels
from stoker.kernels.tables import Blocking
from stoker.tune.evaluator import DeviceEvaluator
from stoker.tune.shapes import bare_shape
from stoker.tune.worker import TuneWorker
from stoker.tune.workload import draw_routes
from tests.support.oracles.transformers_oracle import random_prompts, scored

SHAPE = "--experts", 8, "--top-k", 2, "--hidden", 64, "--width", 128, "--threads", 2


def sizes_in(report):
    return [int(key) for key in json.loads(Path(report["table"]).read_text()) if key != "stoker"]


def test_the_engine_uses_a_tuned_table_and_stops_suggesting_tune(tiny_model, tune, caplog):
    def serve():
        caplog.clear()
        with LLM(tiny_model, device="cpu") as llm:
            [out] = llm.generate(random_prompts(40), scored(1))
            tables = llm._loop._engine.model_runner.ranks.kernels.tables
        return [each.logprob for each in out.prompt_logprobs], tables, caplog.text

    caplog.set_level(logging.INFO, "stoker")
    before, tables, log = serve()
    assert log.count(f"stoker tune {tiny_model} --device cpu") == 1 and not tables
    result = tune("--model", tiny_model, "--batch", "1, 40", "--tune", "--no-ray", "--threads", 1)
    assert all(words in result.stdout for words in ("Default, µs", "Tuned, µs", "Speed-up", "Geometric mean"))
    assert "[2/2] 40 tokens" in result.stderr
    after, tables, log = serve()
    assert "stoker tune" not in log and log.count(result.stdout.split("Saved ")[1].strip()) == 1
    assert [list(table.entries) for table in tables.values()] == [[1, 40]]
    assert after == pytest.approx(before, abs=0.05)


def test_a_config_is_enough_and_tp_size_divides_the_width(tiny_model, tuned, tmp_path):
    (tmp_path / "any.json").write_bytes((tiny_model / "config.json").read_bytes())
    report = tuned(
        tmp_path / "any.json", "--tp-size", 2, "--batch", 2, "--format", "NVFP4", "--save-dir", tmp_path / "to"
    )
    [path], [result] = (tmp_path / "to").iterdir(), report["results"]
    assert path.name.startswith("E=8,N=64,device_name=") and path.name.endswith(",dtype=nvfp4.json")
    assert 0 < result["error"] < 1e-2 and result["tried"] > 1 and not result["skipped"]


def test_a_second_search_adds_to_the_table_and_no_search_only_times_it(tuned):
    assert tuned(*SHAPE, "--batch", 1, "--no-search")["table"] is None
    tuned(*SHAPE, "--batch", 4)
    report = tuned(*SHAPE, "--batch", 1)
    path = Path(report["table"])
    assert sizes_in(report) == [1, 4]
    content = json.loads(path.read_text())
    content["4"]["BLOCK_SIZE_M"] = 3
    path.write_text(json.dumps(content))
    timed = tuned(*SHAPE, "--batch", 5, "--no-search")
    assert (timed["table"], timed["results"][0]["choice"]["BLOCK_SIZE_M"]) == (str(path), 3)
    assert json.loads(path.read_text()) == content


def test_a_broken_table_is_replaced_but_another_programs_is_kept(tune, tuned):
    path = Path(tuned(*SHAPE, "--batch", 1)["table"])
    foreign = json.dumps({"1": json.loads(path.read_text())["1"]})
    path.write_text("{")
    assert "will be replaced" in tune(*SHAPE, "--batch", 1).stderr and "stoker" in json.loads(path.read_text())
    path.write_text(foreign)
    assert "--save-dir" in tune(*SHAPE, "--batch", 1).stderr and path.read_text() == foreign


@pytest.mark.parametrize("about", [{"version": 2}, {"hidden_size": 128}], ids=["later_version", "another_model"])
def test_a_table_that_cannot_be_added_to_is_not_replaced(tune, tuned, about):
    path = Path(tuned(*SHAPE, "--batch", 1)["table"])
    content = json.loads(path.read_text())
    content["stoker"] |= about
    path.write_text(json.dumps(content))
    assert "would be lost" in tune(*SHAPE, "--batch", 1).stderr and json.loads(path.read_text()) == content


def test_candidates_that_are_wrong_or_fail_are_skipped(tuned, monkeypatch):
    def faulty(self, routed, layout, slots, groups, out):
        [blocking] = self.tables[layout].at(len(out))
        if blocking.task_weights > Blocking().task_weights:
            raise MemoryError
        if blocking.task_weights < Blocking().task_weights:
            raise RuntimeError("no such kernel")
        experts(self, routed, layout, slots, groups, out)
        if blocking.threads:
            out[-1, -1] *= 1.1

    experts = CpuKernels.experts
    monkeypatch.setattr(CpuKernels, "experts", faulty)
    [result] = tuned(*SHAPE, "--batch", 16)["results"]
    assert result["choice"] == {"BLOCK_SIZE_M": 96, "task_weights": 256 * 1024, "threads": 0}
    assert {reason.split(":")[0] for reason in result["skipped"]} == {"wrong result", "out of memory", "does not run"}


def test_an_interrupted_search_resumes(tune, tuned, monkeypatch, cache_folder):
    def interrupted_once(self, tokens, *rest):
        asked.append(tokens)
        if len(asked) == 2:
            raise KeyboardInterrupt
        return search(self, tokens, *rest)

    asked, search = [], TuneWorker.search
    monkeypatch.setattr(TuneWorker, "search", interrupted_once)
    assert tune(*SHAPE, "--batch", "1,2,3").exit_code == 130
    report = tuned(*SHAPE, "--batch", "1,2,3")
    assert asked == [1, 2, 2, 3]
    assert [each["tokens"] for each in report["results"]] == sizes_in(report) == [1, 2, 3]
    assert not list((cache_folder / "tuning").iterdir())


def test_the_time_limit_leaves_sizes_for_the_next_run(tuned, cache_folder):
    flags = *SHAPE, "--batch", "1,2,3", "--time-limit", "0.000001s"
    assert [tuned(*flags)["left"] for _ in range(2)] == [[2, 3], [3]]
    [state] = (cache_folder / "tuning").iterdir()
    state.write_text(json.dumps(json.loads(state.read_text()) | {"version": 2}))
    assert tuned(*flags)["left"] == [2, 3]


def test_a_candidate_that_breaks_the_device_is_left_out_of_the_next_run(tune, tuned, monkeypatch):
    def fatal(self, choice):
        if choice == (Blocking(threads=1),):
            raise RuntimeError("illegal memory access")
        return is_right(self, choice)

    def lost(self):
        raise RuntimeError("illegal memory access")

    is_right = DeviceEvaluator._is_right
    monkeypatch.setattr(DeviceEvaluator, "_is_right", fatal)
    monkeypatch.setattr("stoker.hardware.device.Device.synchronize", lost)
    result = tune(*SHAPE, "--batch", 1)
    assert result.exit_code == 1 and '"threads": 1' in result.stderr
    assert tuned(*SHAPE, "--batch", 1)["results"][0]["skipped"] == {"it broke the device before": 1}


def test_routing_is_skewed_or_follows_a_trace(tune, tuned, tmp_path):
    shape = bare_shape(64, 8, 64, 64, "bf16")
    routes = draw_routes(shape, 512, 0)
    assert routes.flatten().bincount().max() > 2 * 64 and all(len(set(row)) == 8 for row in routes.tolist())
    assert routes[:24].equal(draw_routes(shape, 24, 0))
    trace = np.tile([[[5, 2]]], (3, 2, 1))
    assert draw_routes(shape, 7, 0, trace).tolist() == [[5, 2]] * 7
    np.savez(tmp_path / "trace.npz", experts=trace)
    assert math.isfinite(tuned(*SHAPE, "--batch", 7, "--trace", tmp_path / "trace.npz")["mean_speedup"])
    assert "trace of this model" in tune(*SHAPE, "--top-k", 3, "--trace", tmp_path / "trace.npz").stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ((), "Name a model"),
        (SHAPE[:6], "lacks --width"),
        ((*SHAPE, "model"), "not both"),
        (("missing.json",), "no folder or file"),
        ((*SHAPE, "--batch", "1,0"), "--batch"),
        ((*SHAPE, "--batch", "1e9"), "--batch"),
        ((*SHAPE, "--time-limit", "soon"), "--time-limit"),
        ((*SHAPE, "--width", 32, "--tp-size", 7), "--tp-size 7"),
        ((*SHAPE, "--top-k", 9), "only 8 experts"),
        ((*SHAPE, "--format", "q4_k"), "multiple of 256"),
        ((*SHAPE, "--format", "fp5"), "--format must be"),
        ((*SHAPE, "--device", "tpu"), "--device must be"),
        ((*SHAPE, "--save-dir", Path(__file__) / "below"), "--save-dir"),
        ((*SHAPE, "--hidden", 65536, "--width", 65536, "--experts", 512), "free"),
        ((*SHAPE, "--ray"), ".[ray]"),
    ],
)
def test_a_mistake_gets_one_message(tune, monkeypatch, words, cause):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    result = tune(*words)
    assert result.exit_code == 1 and cause in result.stderr.split("Error: ")[1]


@pytest.mark.slow
def test_tuning_runs_under_ray(tmp_path, device):
    pytest.importorskip("ray")
    command = sys.executable, "-m", "stoker", "tune", *SHAPE, "--device", device, "--batch", "1,20", "--ray", "--json"
    environment = os.environ | {"HOME": str(tmp_path)}  # Ray keeps a file there
    done = subprocess.run(
        [*map(str, command), "--time-limit", "150"], env=environment, capture_output=True, timeout=400
    )
    assert done.returncode == 0, done.stderr
    [report] = json.loads(done.stdout)["shapes"]
    assert [each["tokens"] for each in report["results"]] == sizes_in(report) == [1, 20]
    assert all(each["error"] < 5e-3 and each["tried"] > 1 for each in report["results"])
