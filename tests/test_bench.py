import numpy as np
import pytest

from stoker import StokerError
from stoker.bench.protocol import run_bench
from stoker.engine.options import Options


def bench(model, trace, **options):
    return run_bench(str(model), Options(device="cpu", moe_cache_policy="lru", **options), [1, 8], [40], trace, None, 1)


def saved(tmp_path, experts):
    np.savez(tmp_path / "trace.npz", experts=np.asarray(experts, np.int16))
    return tmp_path / "trace.npz"


def test_replay_follows_the_trace_with_each_sequence_at_its_own_place(tiny_model, tmp_path):
    """Each eighth of the trace alternates between two of four pairs, and the cache holds one pair per layer."""
    pairs = (np.arange(160) // 20 + np.arange(160) % 2) % 4
    trace = saved(tmp_path, np.broadcast_to(2 * pairs[:, None, None] + np.arange(2), (160, 3, 2)))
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
        bench(tiny_model, saved(tmp_path, experts))


def test_a_file_that_is_no_trace_is_refused(tiny_model):
    with pytest.raises(StokerError, match=r"config\.json cannot be read as a trace"):
        bench(tiny_model, tiny_model / "config.json")
