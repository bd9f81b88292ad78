"""`stoker bench`: replaying traces, which steps are timed, and the breakdown of a step."""

from contextlib import closing

import numpy as np
import pytest

from benchmarks.speed.engines import Answer
from stoker import StokerError
from stoker.bench.breakdown import StepMeans, breakdown
from stoker.bench.protocol import Bench, run_bench
from stoker.experts.calibration.costs import Calibration
from stoker.experts.trace import read_trace
from stoker.kernels.placement import WAITED_NS
from stoker.options import Options
from stoker.planning.sizes import ModelSizes
from stoker.state.layout import KvSpec, StateLayout
from tests.support.drafting import run_ahead
from tests.support.models.checkpoints import tiny_config


def bench(model, trace, **options):
    return run_bench(str(model), Options(device="cpu", moe_cache_policy="lru", **options), [1, 8], [40], trace, None, 1)


def save_trace(tmp_path, experts):
    np.savez(tmp_path / "trace.npz", experts=np.asarray(experts, np.int16))
    return tmp_path / "trace.npz"


def test_replay_follows_the_trace_with_each_sequence_at_its_own_offset(tiny_model, tmp_path):
    """Each eighth of the trace alternates between two of four pairs, and the cache holds one pair per layer."""
    pairs = (np.arange(160) // 20 + np.arange(160) % 2) % 4
    trace = save_trace(tmp_path, np.broadcast_to(2 * pairs[:, None, None] + np.arange(2), (160, 3, 2)))
    result = bench(tiny_model, trace, moe_cache_size=6)
    steps = np.arange(37, 151)  # the decode steps that make tokens 39 to 152
    assert result["decode"][0]["miss_rate"] == round((pairs[steps] != pairs[steps - 1]).mean(), 4)
    assert result["decode"][1]["miss_rate"] == 1
    assert (result["routing"], result["backend"], result["expert_slots"]) == ("replayed", "offload", 6)
    assert bench(tiny_model, trace, moe_cache_size=24)["decode"][1]["miss_rate"] == 0


@pytest.mark.parametrize(
    ("experts", "message"),
    [
        ([[[0, 1]] * 4], "has 4 layers"),
        ([[[0, 8]] * 3], "ids up to 8"),
        ([[[1, 1]] * 3], "same expert twice"),
        ([[0, 1]], "tokens, layers, top-k"),
    ],
)
def test_a_trace_of_another_model_is_refused(tiny_model, tmp_path, experts, message):
    with pytest.raises(StokerError, match=message):
        bench(tiny_model, save_trace(tmp_path, experts))


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_imposed_acceptance_has_its_rates_and_accepted_rows_follow_the_trace(tmp_path, monkeypatch, runs_ahead):
    if runs_ahead:
        run_ahead(monkeypatch)
    tiny_config("qwen3_next", layer_types=["full_attention"] * 3).save_pretrained(tmp_path)
    routes = np.random.default_rng(0).random((500, 3, 8)).argsort()[..., :2]
    options = Options(device="cpu", random_weights=True, moe_record_trace=tmp_path / "recorded.npz")
    trace = read_trace(save_trace(tmp_path, routes))
    with closing(Bench(str(tmp_path), options, trace, accept=[0.9, 0.8, 0.7])) as running:
        running.decode(1, 400, prompt_tokens=4)
        counts = running.engine.scheduler.controller.counts
    assert np.array_equal(read_trace(tmp_path / "recorded.npz").experts[:399], routes[:399])
    assert counts.accepted_by_depth[0] / counts.steps == pytest.approx(0.9, abs=0.08)
    assert 2 < running.tokens_per_step < 3.6  # 3.4 if the controller always chose the full depth


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_script_is_repeated_with_lookup_and_accepted_rows_follow_the_trace(tmp_path, monkeypatch, runs_ahead):
    if runs_ahead:
        run_ahead(monkeypatch)
    tiny_config("qwen3_next").save_pretrained(tmp_path)
    rng = np.random.default_rng(0)
    routes, prompt = rng.random((500, 3, 8)).argsort()[..., :2], rng.integers(100, size=200)
    edited = np.where(rng.random(200) < 0.05, 100, prompt).tolist()
    options = Options(device="cpu", random_weights=True, speculate="lookup", moe_record_trace=tmp_path / "recorded.npz")
    with closing(Bench(str(tmp_path), options, read_trace(save_trace(tmp_path, routes)), is_scripted=True)) as running:
        output = Answer(running, prompt.tolist(), 200, script=edited).wait()
    assert output.token_ids == edited
    assert 100 < output.accepted_tokens < output.drafted_tokens
    assert np.array_equal(read_trace(tmp_path / "recorded.npz").experts[:199], routes[200:399])


def test_acceptance_is_imposed_with_no_trace_and_no_expert_cache(tmp_path):
    tiny_config("qwen3_next", layer_types=["full_attention"] * 3).save_pretrained(tmp_path)
    options, copied = Options(device="cpu", random_weights=True, moe_backend="resident"), [*range(40)]
    with closing(Bench(str(tmp_path), options, accept=[1.0])) as running:
        running.decode(1, 40, prompt_tokens=4)
    assert running.tokens_per_step > 1.5
    with closing(Bench(str(tmp_path), options, is_scripted=True)) as running:
        output = Answer(running, copied, 40, script=copied).wait()
    assert output.token_ids == copied and output.accepted_tokens > 20


def test_a_file_that_is_not_a_trace_is_refused(tiny_model):
    with pytest.raises(StokerError, match=r"config\.json cannot be read as a trace"):
        bench(tiny_model, tiny_model / "config.json")


def test_the_breakdown_counts_the_bytes_that_the_trace_moves(tiny_model, tmp_path):
    """Every route misses, and each layer fetches one of its two experts."""
    trace = save_trace(tmp_path, np.broadcast_to(2 * (np.arange(40) % 4)[:, None, None] + np.arange(2), (40, 3, 2)))
    options = Options(device="cpu", moe_cache_size=2, moe_hybrid_max_fetch=1, moe_cpu_threads=1)
    [row] = run_bench(str(tiny_model), options, [1], [], trace, None, 1, context_tokens=200)["decode"]
    parts = row["breakdown"]
    assert (row["miss_rate"], row["context_tokens"]) == (1, 200)
    assert parts["misses"]["bytes"] == 2 * parts["link"]["bytes"] == pytest.approx(2 * parts["cpu"]["bytes"], rel=0.05)
    assert parts["misses"]["ms"] > 0 and parts["cpu"]["ms"] > 0


def test_only_a_clocked_run_times_the_waits_for_misses(tiny_model):
    with closing(Bench(str(tiny_model), Options(device="cpu", moe_cache_size=2))) as running:
        assert running.decode_step(1, 24).waited_seconds is None
        running.prefill(16)
        assert not running.engine.counters[:, WAITED_NS].any()
        step = running.decode_step(1, 24, clocked=True)
        assert 0 < step.waited_seconds < step.seconds


def test_with_long_prompts_only_the_steps_of_the_whole_batch_are_timed(tiny_model):
    """The second prompt takes four more steps, in which the first sequence gets ahead."""
    with closing(Bench(str(tiny_model), Options(device="cpu", max_step_tokens=32))) as running:
        assert running.decode_step(2, 16, 128).context_tokens == 128 + (9 + 4 + 16 + 11) / 4
        with pytest.raises(StokerError, match="Raise --decode-tokens"):
            running.decode_step(2, 4, 128)


def test_each_part_is_compared_with_its_own_ceiling():
    sizes = ModelSizes(10**9, 0, (10**6, 2 * 10**6), StateLayout((KvSpec(1, 250),)), 0, 8, 2, 0, 0, 0, None)
    ceilings = Calibration(10**6, 2e12, 0, 4e10, 1e11, cpu_expert_seconds=1e-6)
    step = StepMeans(2, 1000, 9.0, np.array([[4, 2, 1, 0, 4000], [3, 1, 0, 0, 0]]), 1e-4, 6e-5, 3e6)
    parts = breakdown(1.1e-3, step, sizes, ceilings)
    assert {name: (part["ms"], part["bytes"], part["ceiling_gb_s"]) for name, part in parts.items()} == {
        "device": (1.0, 10**9 + 2 * 10**6 + 6 * 10**6, 2000),
        "misses": (0.1, 4 * 10**6, 140),
        "link": (1.1, 4000 * 256, 40),
        "cpu": (0.06, 3 * 10**6, 100),
    }
    assert parts["cpu"]["of_ceiling"] == 0.5
    alone = breakdown(0.1, StepMeans(1, 0, 0.1, None, None, None, 0), sizes, Calibration(1, dram_bytes_per_s=2e10))
    assert alone == {"device": {"ms": 100, "bytes": 1006e6, "gb_s": 10.06, "ceiling_gb_s": 20, "of_ceiling": 0.503}}
