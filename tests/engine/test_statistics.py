"""The statistics report, checked against NumPy on the trace that the same run recorded."""

import logging
import threading

import numpy as np
import pytest
import torch

from stoker import LLM, Sampling, StokerError
from stoker.engine.model_runner import ModelRunner
from stoker.experts.simulator import Simulator, miss_rate
from stoker.experts.stats import recorder, worker
from stoker.experts.stats.report import report_lines
from stoker.experts.stats.totals import DecodeTotals
from stoker.experts.trace import read_trace
from stoker.options import Options
from tests.support.oracles.reference_report import expected_reports, parse_reports


def tokens(count, seed=0):
    return Sampling(max_tokens=count, temperature=1, seed=seed, ignore_eos=True)


@pytest.fixture
def reports(caplog):
    caplog.set_level(logging.INFO, "stoker")
    return lambda: parse_reports(caplog.messages)


def check_every_figure(reports, tmp_path, model, lengths, max_fetches=None, **options):
    """The prompts have one token, which runs as a decode step, so the trace holds every route that the cache saw."""
    options |= {"moe_collect_stats": True, "moe_record_trace": tmp_path / "run.npz", "moe_cache_policy": "lru"}
    options |= {"moe_prefetch": False, "speculate": "off"}
    backend = "offload" if max_fetches is None else "hybrid"
    with LLM(model, moe_backend=backend, moe_hybrid_max_fetch=max_fetches, **options) as llm:
        for batch in lengths:
            llm.generate([[7 + n] for n in range(len(batch))], [tokens(n, seed) for seed, n in enumerate(batch)])
        plan = llm._loop._engine.plan
    with np.load(tmp_path / "run.npz") as trace:
        assert np.bincount(trace["sequence"]).tolist() == [count for batch in lengths for count in batch]
        expected = expected_reports(trace, plan.expert_slots, max(plan.slot_classes), max_fetches)
    assert len(reports()) == len(expected) > 1
    for found, figures in zip(reports(), expected, strict=True):
        tok_s, wait_ms = float(found.pop("decode_tok/s")), float(found.pop("miss_wait_ms/token"))
        assert found == figures
        assert 0 < wait_ms < 8 * 1000 / tok_s  # one step in eight is timed


@pytest.mark.parametrize("max_fetches", [None, 1], ids=["offload", "hybrid"])
def test_every_figure_matches_numpy(reports, tmp_path, tiny_model, device, max_fetches):
    lengths = [[200], [90, 30, 60], [250, 3]]
    check_every_figure(reports, tmp_path, tiny_model, lengths, max_fetches, device=device, moe_cache_size=13)


@pytest.mark.slow
def test_every_figure_matches_numpy_on_granite(reports, tmp_path, granite):
    check_every_figure(reports, tmp_path, granite, [[250], [20, 20]], device="cpu", moe_cache_rate=0.4)


def test_statistics_are_off_by_default(reports, tiny_model):
    assert Options().moe_collect_stats is False
    with LLM(tiny_model, device="cpu", moe_cache_size=8) as llm:
        llm.generate([[1]], tokens(300))
        assert llm._loop._engine.counters is None
        with pytest.raises(StokerError, match="moe_collect_stats=True"):
            llm.decode_miss_stats()
    assert reports() == []


def test_collecting_changes_no_answer(tiny_model, device, tmp_path):
    answers = []
    for options in {}, {"moe_collect_stats": True, "moe_record_trace": tmp_path / "run.npz"}:
        with LLM(tiny_model, device=device, moe_backend="offload", moe_cache_size=3, **options) as llm:
            answers.append(llm.generate([[1, 2, 3], [4] * 40], tokens(30)))
    assert answers[0] == answers[1]


def test_misses_cover_the_latest_window_and_routing_covers_the_whole_run(reports, tiny_model, device):
    with LLM(tiny_model, device=device, moe_cache_size=24, moe_backend="offload", moe_collect_stats=True) as llm:
        assert llm.decode_miss_stats()["steps"] == llm.decode_routing_stats()["working_set_max"] == 0
        llm.generate([[1]], tokens(256))
        first = llm.decode_miss_stats()
        llm.generate([[1]], tokens(10))
        second, layers, routing = llm.decode_miss_stats(), llm.decode_miss_stats_per_layer(), llm.decode_routing_stats()
        assert len(reports()) == 1
    assert (first["steps"], second["steps"], routing["totals"]["steps"]) == (256, 10, 266)
    assert first["miss_rate"] > second["miss_rate"] == second["wait_ms_per_token"] == 0  # every expert fits
    assert [(each["layer"], each["steps"]) for each in layers["per_layer"]] == [(0, 10), (1, 10), (2, 10)]
    assert np.sum(routing["routes"], 1).tolist() == [2 * 266] * 3
    assert [report["steps"] for report in reports()] == ["256", "10"]


def test_the_miss_curve_matches_the_simulator_on_the_recorded_trace(tiny_model, tmp_path):
    with LLM(tiny_model, device="cpu", moe_collect_stats=True, moe_record_trace=tmp_path / "run.npz") as llm:
        for seed in range(19):  # nobody asks for the curve meanwhile
            llm.generate([[1], [2]], [tokens(6, seed), tokens(11, seed)])
        routing = llm.decode_routing_stats()
        assert 24 * routing["expert_bytes"] == llm.status()["memory"]["host"]["parts"]["expert bank"]
    curve = routing["miss_curve"]
    trace = read_trace(tmp_path / "run.npz")
    assert [point["slots"] for point in curve] == [2, 5, 8, 12, 18, 24]
    for slots, rate in map(dict.values, curve):
        assert rate == miss_rate(trace, Simulator(3, 8, slots, "frequency").run(trace))


def test_an_idle_window_prints_nothing_and_leaves_the_counters(reports, tiny_model):
    with LLM(tiny_model, device="cpu", moe_cache_size=8, moe_collect_stats=True) as llm:
        llm.generate([[1]], tokens(256))
        before = llm.decode_miss_stats()
        llm.generate([[1, 2, 3]], tokens(1))  # a prompt is no decode step
    assert len(reports()) == 1
    assert llm.decode_miss_stats() == before and before["miss_rate"] > 0
    LLM(tiny_model, device="cpu", moe_cache_size=8, moe_collect_stats=True).close()
    assert len(reports()) == 1


def test_a_request_that_is_running_at_exit_is_reported(reports, tiny_model):
    with LLM(tiny_model, device="cpu", moe_cache_size=8, moe_collect_stats=True) as llm:
        stream = llm.stream([1], tokens(500))
        for _ in range(5):
            next(stream)
    assert sum(int(report["steps"]) for report in reports()) == llm.decode_routing_stats()["totals"]["steps"] >= 5


def test_a_batch_counts_distinct_experts(tiny_model, device):
    with LLM(tiny_model, device=device, moe_cache_size=8, moe_collect_stats=True, moe_backend="offload") as llm:
        llm.generate([[1]] * 3, Sampling(max_tokens=20, temperature=0, ignore_eos=True))
        figures = llm.decode_miss_stats()
    assert (figures["tokens"], figures["active_per_layer"]) == (60, 2)


@pytest.mark.parametrize("backend", ["resident", "cpu"])
def test_with_no_cache_every_expert_hits_or_none_does(reports, tiny_model, device, backend):
    with LLM(tiny_model, device=device, moe_backend=backend, moe_collect_stats=True) as llm:
        llm.generate([[1], [1]], Sampling(max_tokens=9, temperature=0, ignore_eos=True))
    [report], has_slots = reports(), backend == "resident" or device == "cpu"
    assert (report["miss_rate"], report["active/layer"]) == ("0.000" if has_slots else "1.000", "2.0")
    assert ("belady_hit" in report) == has_slots and "miss_wait_ms/token" not in report


def test_report_lines_have_their_format_and_rank_only_layers_that_ran():
    misses = {"steps": 256, "miss_rate": 0.2594, "active_per_layer": 8, "missing_per_layer": 2.075}
    misses |= {"fetched_per_layer": 1.5, "cpu_per_layer": 0.575, "tok_s": 1, "link_mb_per_token": 1}
    layers = [{"layer": n, "steps": 256 * (n != 1), "miss_rate": rate} for n, rate in enumerate([0.1, 0.9, 0.498])]
    routing = {"oracle_hit_at_slots": 0.764, "slots_per_layer": 56.675, "working_set_mean": 173.1, "slots": 0}
    routing |= {"working_set_max": 243, "experts_for_90pct": 92.3, "norm_entropy": 0.813}
    figures = misses | {"wait_ms_per_token": None}, {"per_layer": layers}, routing
    assert list(report_lines(*figures, is_hybrid=False))[:3] == [
        "MoE cache (256 decode steps): miss_rate=0.259, active/layer=8.0, missing/layer=2.1",
        "MoE cache worst layers: L2=0.498, L0=0.100",
        "MoE routing: oracle_hit=0.764 (realized 0.741), slots/layer=56.7, working_set=173.1/243, "
        "experts_for_90pct=92.3, norm_entropy=0.813",
    ]
    assert next(report_lines(*figures, is_hybrid=True)).endswith("=2.1, fetched/layer=1.5, cpu/layer=0.6")


def test_decode_does_not_wait_for_statistics_and_still_uses_graphs(tiny_model, device, monkeypatch):
    go, add, send, threads = threading.Event(), DecodeTotals.add, recorder.Recorder.send, set()

    def held_add(*arguments):
        threads.add(threading.current_thread().name)
        assert go.wait(60)
        return add(*arguments)

    def strict_send(self):
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error")
        send(self)
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(DecodeTotals, "add", held_add)
    monkeypatch.setattr(recorder.Recorder, "send", strict_send)
    monkeypatch.delattr(ModelRunner, "_run_eagerly")
    with LLM(tiny_model, device=device, moe_cache_size=8, moe_collect_stats=True) as llm:
        llm.generate([[1]], tokens(300))
        go.set()
        assert llm.decode_routing_stats()["totals"]["steps"] == 300
    assert threads == {"stoker-statistics"}


def test_a_batch_that_fills_the_route_buffer_early_is_still_reported_by_window(reports, tiny_model):
    with LLM(tiny_model, device="cpu", moe_cache_size=8, moe_collect_stats=True, max_running_requests=20) as llm:
        llm.generate([[n] for n in range(20)], tokens(260))
        assert llm.decode_routing_stats()["totals"]["tokens"] == 20 * 260
    assert [report["steps"] for report in reports()] == ["256", "4"]


def test_a_full_disk_ends_the_trace_and_nothing_else(tiny_model, tmp_path, monkeypatch, caplog):
    def full(*arguments):
        raise OSError("No space left on device")

    with LLM(tiny_model, device="cpu", moe_record_trace=tmp_path / "run.npz", moe_collect_stats=True) as llm:
        llm.generate([[1]], tokens(5))
        llm.decode_miss_stats()
        monkeypatch.setattr(worker.TraceWriter, "add", full)
        llm.generate([[1], [2]], [tokens(5), tokens(9)])
        assert llm.decode_miss_stats()["tokens"] == 19
    assert caplog.text.count("No space left") == 1
    assert np.load(tmp_path / "run.npz")["experts"].shape == (5, 3, 2)


@pytest.mark.parametrize("path", ["", 5, "/no/such/folder/run.npz"])
def test_a_bad_trace_file_is_refused(tiny_model, path):
    with pytest.raises(StokerError, match=r"moe-record-trace|/no/such/folder"):
        LLM(tiny_model, device="cpu", moe_record_trace=path)
