"""Calibration at start-up, its correction while running, and saving it. Without a GPU, the CPU poses as one."""

import copy
from dataclasses import replace

import pytest

from stoker import LLM, Sampling
from stoker.experts.calibration.correction import WINDOW_STEPS
from stoker.experts.calibration.file import load, save
from stoker.kernels.placement import FETCHED, MISSING
from stoker.startup import backends, calibrate


@pytest.fixture
def start(tiny_model, device, cache_folder, monkeypatch):
    def as_on_a_gpu(plan, real, *rest):
        posing = copy.copy(real)
        posing.is_gpu, posing.record_event = True, real.record_event
        return calibrate.calibrate(plan, posing, *rest)

    monkeypatch.setattr(backends, "calibrate", as_on_a_gpu)
    monkeypatch.setattr(calibrate, "LEAST_SAMPLE_BYTES", 0)
    options = {"moe_backend": "hybrid", "moe_cache_size": 4, "moe_cpu_threads": 1, "num_tokens": 512}
    return lambda **more: LLM(tiny_model, device=device, **options | more)


def decode(llm, windows):
    llm.generate([[1, 2, 3]], Sampling(max_tokens=windows * WINDOW_STEPS + 2, ignore_eos=True, seed=0))


def test_a_saved_calibration_is_loaded_corrected_and_saved_again(start):
    with start() as llm:
        first = llm._loop._engine.backend.calibrated
    assert load(first.setup) == first.initial
    far_too_slow = replace(first.initial, cpu_start_seconds=50.0, cpu_expert_seconds=50.0, cpu_token_seconds=10.0)
    save(first.setup, far_too_slow)
    with start() as llm:
        second = llm._loop._engine.backend.calibrated
        assert second.initial == far_too_slow
        decode(llm, 2)
    assert load(first.setup) == second.latest
    assert second.latest.cpu_expert_seconds < 25


def test_calibration_does_not_override_max_fetch(start):
    with start(moe_hybrid_max_fetch=0, moe_collect_stats=True) as llm:
        decode(llm, 3)
        totals = llm._loop._engine.counters.sum(0)
        assert totals[FETCHED] == 0 < totals[MISSING]


def test_offload_is_calibrated_without_the_cpu(start):
    with start(moe_backend="offload") as llm:
        found = llm._loop._engine.backend.calibrated.latest
    assert found.link_bytes_per_s > 0 and found.gpu_flops > 0 and found.cpu_expert_seconds == 0


def test_the_cpu_device_is_not_calibrated(tiny_model, cache_folder):
    with LLM(tiny_model, device="cpu", moe_backend="hybrid") as llm:
        decode(llm, 2)
        assert llm._loop._engine.backend.calibrated is None
    assert not cache_folder.exists()
