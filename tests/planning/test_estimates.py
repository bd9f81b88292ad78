"""The estimates against the measurements in docs/performance.md, which were taken on an H200."""

import json
from dataclasses import replace

import pytest

from benchmarks.speed import cases
from benchmarks.workloads import inputs
from stoker.experts.calibration.costs import Calibration
from stoker.hardware.device import Device
from stoker.hardware.machine import Gpu, Machine
from stoker.hardware.specifications import Specification
from stoker.planning.describe import describe
from stoker.planning.planner import make_plan
from stoker.planning.sizes import ModelSizes
from stoker.planning.speed import DECODE_RANGE, FIRST_TOKEN_RANGE, estimate_decode, estimate_first_token

pytestmark = pytest.mark.slow

H100 = Machine("H100", Gpu(80 << 30, 79 << 30), 125 << 30, 14)


@pytest.fixture(scope="module")
def planned(tmp_path_factory, pytestconfig):
    (config_of_a := tmp_path_factory.mktemp("a") / inputs.A_CONFIG).write_text(json.dumps(inputs.config_of_a()))
    known = {}

    def plan(workload, machine=H100):
        """Returns the arguments of an estimate."""
        if (key := (workload.config, workload.options.random_format)) not in known:
            config = pytestconfig.rootpath / "benchmarks/workloads/configs" / workload.config
            config = config_of_a if workload.config == inputs.A_CONFIG else config
            built = describe(str(config), workload.options, Device("cpu"))
            known[key] = ModelSizes.of(built.model, built.weights, workload.options.kv_cache_dtype)
        return make_plan(workload.options, machine, known[key]), machine, known[key]

    return plan


@pytest.mark.parametrize(
    ("workload", "tok_s_by_context", "seconds_by_prompt"),
    [
        pytest.param(cases.A, {0: 317, 32000: 272}, {8000: 0.306, 32000: 1.358}, id="a"),
        pytest.param(cases.B, {0: 126}, {8000: 0.697}, id="b"),
        pytest.param(cases._CACHED, {0: 464}, {}, id="cached"),
        pytest.param(cases._LAPTOP, {0: 182}, {}, id="laptop"),
        pytest.param(cases._GLM, {0: 95}, {8000: 0.686}, id="glm"),
        pytest.param(cases._GEMMA, {0: 209}, {8000: 0.264}, id="gemma"),
        pytest.param(cases._FLASH_NEXT, {0: 152, 262000: 93}, {8000: 0.873, 262000: 38.55}, id="flash-next"),
    ],
)
def test_what_was_measured_is_within_the_range(planned, workload, tok_s_by_context, seconds_by_prompt):
    for context, measured in tok_s_by_context.items():
        expected = estimate_decode(*planned(workload), context=context).tok_s
        print(f"decode after {context} tokens: measured {measured}, expected {expected:.0f} tok/s")
        assert DECODE_RANGE[0] < measured / expected < DECODE_RANGE[1]
    for tokens, measured in seconds_by_prompt.items():
        expected = estimate_first_token(*planned(workload), tokens)
        print(f"first token of {tokens}: measured {measured}, expected {expected:.3g} s")
        assert FIRST_TOKEN_RANGE[0] < measured / expected < FIRST_TOKEN_RANGE[1]


def test_a_long_context_slows_decode_as_much_as_was_measured(planned):
    short, long = (estimate_decode(*planned(cases.A), context=context).tok_s for context in (0, 32000))
    assert long / short == pytest.approx(0.95, abs=0.05)


def test_the_less_is_pinned_the_lower_the_estimate(planned):
    machines = [replace(H100, pinnable_bytes=gib << 30) for gib in (0, 8, 64)]
    none, half, whole = (estimate_decode(*planned(cases._LAPTOP, machine)) for machine in machines)
    assert (none.pinned_share, none.miss_rate, whole.pinned_share) == (0, whole.miss_rate, 1)
    assert whole.tok_s / 2 < none.tok_s < half.tok_s < whole.tok_s
    assert estimate_decode(*planned(cases._LAPTOP.with_options(moe_pinned_memory=0))) == none
    unpinned, _, pinned = (estimate_first_token(*planned(cases._LAPTOP, machine), 8000) for machine in machines)
    assert unpinned > pinned


def test_the_link_and_the_cpu_share_the_bandwidth_of_ram(planned):
    def tok_s(link_gb_s, ram_gb_s):
        machine = replace(H100, specification=Specification(link_gb_s=link_gb_s, ram_gb_s=ram_gb_s))
        return estimate_decode(*planned(cases.B, machine)).tok_s

    assert tok_s(16, 51.2) == tok_s(64, 51.2) < tok_s(16, 96)


def test_a_prompts_estimate_follows_the_calibrated_link_and_arithmetic(planned):
    def seconds(gpu_flops, link_bytes_per_s):
        return estimate_first_token(*planned(cases.A), 8000, Calibration(1, 1e12, gpu_flops, link_bytes_per_s))

    assert seconds(20e12, 50e9) == pytest.approx(2 * seconds(40e12, 50e9))
    assert seconds(300e12, 2e9) == pytest.approx(2 * seconds(300e12, 4e9))
