"""Correcting the CPU's calibrated costs during decode, against a simulated CPU whose true costs are known."""

from dataclasses import astuple, replace

import pytest

from stoker.experts.calibration.correction import PROBE_STEPS, WINDOW_STEPS, Corrector
from stoker.experts.calibration.costs import Calibration
from stoker.experts.host import CpuWork

BYTES = 1_000_000
TRUE = Calibration(
    BYTES, link_bytes_per_s=4e10, cpu_start_seconds=15e-6, cpu_expert_seconds=2e-5, cpu_token_seconds=4e-6
)


def slower(times, of=TRUE):
    names = "cpu_start_seconds", "cpu_expert_seconds", "cpu_token_seconds"
    return replace(of, **{name: times * getattr(of, name) for name in names})


class SimulatedDecode:
    """A CPU with the costs of `truth`. It gets work while the applied costs are within ten times the link's."""

    def __init__(self, initial, truth=TRUE, sizes=(0.5, 1, 2, 3), tokens=1):
        self.truth, self.sizes, self.tokens = truth, sizes, tokens
        self.applied, self.work, self.steps_with_work = initial, CpuWork(), 0
        self.corrector = Corrector(initial, lambda: self.work, self.apply)

    def apply(self, for_decode, for_prefill):
        assert for_prefill == self.corrector.calibration  # a probe never reaches a prompt
        self.applied = for_decode

    def post(self, experts, stall=0.0):
        each = max(self.truth.cpu_expert_seconds, self.tokens * self.truth.cpu_token_seconds)
        size, seconds = experts * BYTES, self.truth.cpu_start_seconds + experts * each + stall
        sums = seconds, size, 1, seconds, size, size**2, size * seconds, size * self.tokens
        self.work = CpuWork(*map(sum, zip(astuple(self.work), sums, strict=True)))

    def run(self, windows):
        for _ in range(windows * WINDOW_STEPS):
            if self.applied.cpu_expert_seconds < 10 * self.applied.link_seconds:
                self.steps_with_work += 1
                for experts in self.sizes:
                    self.post(experts)
            self.corrector.step()
        return astuple(self.corrector.calibration)


@pytest.mark.parametrize("start", [2e-6, 90e-6])
def test_both_costs_are_found_from_posts_of_several_sizes(start):
    decode = SimulatedDecode(replace(slower(3), cpu_start_seconds=start))
    assert decode.run(16)[:-1] == pytest.approx(astuple(TRUE)[:-1], rel=0.01)
    assert decode.applied == decode.corrector.calibration


def test_a_small_correction_does_not_change_the_cost_per_token():
    assert SimulatedDecode(slower(1.3)).run(16) == pytest.approx(
        (*astuple(TRUE)[:-1], 1.3 * TRUE.cpu_token_seconds), rel=0.01
    )


def test_posts_of_one_size_scale_both_costs_alike():
    assert SimulatedDecode(slower(0.25), sizes=(1,)).run(16) == pytest.approx(astuple(TRUE), rel=0.01)


def test_experts_with_many_tokens_do_not_raise_the_cost_of_one_with_few():
    assert SimulatedDecode(TRUE, tokens=20).run(16) == pytest.approx(astuple(TRUE))


def test_one_stall_changes_nothing_but_a_lasting_change_does():
    decode = SimulatedDecode(TRUE)
    decode.post(3, stall=2.0)
    assert [decode.run(1) for _ in range(4)] == [pytest.approx(astuple(TRUE))] * 4
    decode.truth = slower(2)
    assert decode.run(12) == pytest.approx(astuple(slower(2)), rel=0.01)


def test_a_cpu_that_was_wrongly_measured_as_slow_gets_work_again():
    decode = SimulatedDecode(slower(100))
    assert decode.run(2) == pytest.approx(astuple(TRUE), rel=0.01)


def test_a_cpu_that_is_slow_is_probed_ever_more_rarely():
    decode = SimulatedDecode(slower(100), truth=slower(101))
    assert decode.run(100) == astuple(slower(100))
    assert decode.steps_with_work == 4 * PROBE_STEPS
    assert decode.applied == slower(100)


def test_the_costs_do_not_change_if_the_cache_never_misses():
    decode = SimulatedDecode(TRUE, sizes=())
    assert decode.run(12) == astuple(TRUE) == astuple(decode.applied)
