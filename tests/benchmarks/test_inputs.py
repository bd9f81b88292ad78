"""The inputs that the benchmarks build are what docs/benchmarks.md says, and Stoker accepts them."""

import os
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.workloads import inputs, noise_checkpoint, random_gguf
from stoker import LLM, Sampling
from stoker.experts.simulator import Simulator, miss_rate
from stoker.experts.trace import read_trace
from stoker.options import Options
from stoker.planning.preview import preview

pytestmark = pytest.mark.slow


def test_workload_a_has_its_documented_slots_and_miss_rate(run_benchmark, tmp_path):
    run_benchmark("inputs", tmp_path)
    options = Options(device="cpu", random_weights=True, moe_cache_rate=0.2214, host_memory="64GiB")
    plan = preview(str(tmp_path / inputs.A_CONFIG), options).plan
    assert (plan.expert_slots, round(plan.weight_bytes / 2**30, 1)) == (2267, 19.4)
    trace = read_trace(tmp_path / inputs.A_TRACE)[:768]
    missed = Simulator(40, 256, plan.expert_slots, "frequency").run(trace)
    assert miss_rate(trace, missed, len(trace) // 4) == pytest.approx(0.207, abs=0.005)


@pytest.mark.parametrize("fmt", ["nvfp4", "q4_k"])
def test_the_loading_benchmarks_checkpoint_has_a_valid_header(tmp_path, fmt):
    is_gguf = fmt not in noise_checkpoint.SAFETENSORS
    write_header = noise_checkpoint.write_gguf_header if is_gguf else noise_checkpoint.write_safetensors_header
    path, size = write_header(tmp_path, 2, fmt)
    os.truncate(path, size)
    sizes = preview(str(path if is_gguf else tmp_path), Options(device="cpu", host_memory="64GiB")).sizes
    assert sizes.experts == 2 * noise_checkpoint.EXPERTS


def test_workload_f_leaves_3_gib_of_11_to_experts_beside_a_full_context(tmp_path):
    random_gguf.main([str(tmp_path / "f.gguf"), "--workload", "F", "--header-only"])
    options = Options(gpu_memory="11GiB", host_memory="60GiB", num_tokens=32768, ple_backend="disk")
    result = preview(str(tmp_path / "f.gguf"), options)
    assert (result.sizes.experts, round(result.sizes.ngram_bytes / 2**30, 1)) == (48 * 512, 2.0)
    assert result.plan.fits and result.plan.max_model_len == 32768
    assert result.sizes.cache_bytes(result.plan.expert_slots) >= 3 << 30


def test_workload_fs_routes_are_skewed(tmp_path):
    random_gguf.write_gguf(tmp_path / "f.gguf", replace(random_gguf.WORKLOADS["F"].tiny(), layers=4, experts=512))
    with LLM(tmp_path / "f.gguf", device="cpu", ple_backend="disk", moe_record_trace=tmp_path / "routes.npz") as llm:
        llm.generate([[5]], Sampling(max_tokens=200, temperature=1, seed=0, ignore_eos=True))
    by_layer = read_trace(tmp_path / "routes.npz").experts.swapaxes(0, 1).reshape(4, -1)
    shares = [np.sort(np.bincount(routes))[-113:].sum() / len(routes) for routes in by_layer]  # the busiest 22%
    assert 0.7 < np.mean(shares) < 0.9
