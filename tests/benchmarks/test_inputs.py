"""What `python -m benchmarks inputs` writes is workload A as docs/benchmarks.md describes it."""

import pytest

from benchmarks.workloads import inputs
from stoker.experts.simulator import Simulator, miss_rate
from stoker.experts.trace import read_trace
from stoker.options import Options
from stoker.planning.preview import preview


def test_workload_a_has_its_documented_slots_and_miss_rate(run_benchmark, tmp_path):
    run_benchmark("inputs", tmp_path)
    options = Options(device="cpu", random_weights=True, moe_cache_rate=0.2214, host_memory="64GiB")
    plan = preview(str(tmp_path / inputs.A_CONFIG), options).plan
    assert (plan.expert_slots, round(plan.weight_bytes / 2**30, 1)) == (2267, 19.4)
    trace = read_trace(tmp_path / inputs.A_TRACE)[:768]
    missed = Simulator(40, 256, plan.expert_slots, "frequency").run(trace)
    assert miss_rate(trace, missed, len(trace) // 4) == pytest.approx(0.207, abs=0.005)
