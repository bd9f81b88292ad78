"""The ring, through which the executor fetches the experts of layers that are not pinned."""

from functools import partial

import pytest
import torch

from stoker import EngineError
from stoker.experts.bank import ExpertBank
from stoker.experts.calibration.costs import Calibration, split_rule
from stoker.experts.calibration.rates import measure
from stoker.experts.ring import ring_bytes
from stoker.experts.schedule import ResidentSchedule
from stoker.experts.staging import rule_for_ring
from stoker.formats import BF16, ExpertLayout
from stoker.kernels.mailbox import POSTED
from stoker.kernels.placement import FETCHED, SplitRule
from tests.support.backends import assert_close, open_target
from tests.support.rig import EXPERTS, HIDDEN, LAYOUTS, Rig

ALL_EIGHT = [[0, 1], [2, 3], [4, 5], [6, 7]]


def ring_rig(machine, rule, slots, calibration=None, **settings):
    """Only the first of the three layers is pinned."""
    for_ring = partial(rule_for_ring, slots=slots, calibration=calibration)
    return Rig(*machine, rule, ring_slots=slots, for_unpinned=for_ring, **settings)


@pytest.mark.parametrize("slots", [1, 3, 8])
def test_a_graph_of_offload_through_the_ring_is_bitwise_resident(machine, slots):
    """Each layer and wave overwrites the ring, so a fetch that read a stale copy would run the wrong expert."""
    rig = ring_rig(machine, SplitRule(), slots, size=5, threads=0)
    device = rig.device.torch
    resident = ResidentSchedule(rig.kernels, ExpertBank(LAYOUTS, EXPERTS, rig.bank.records.memory.to(device)))
    inputs, outputs = [rig.routed(2) for _ in LAYOUTS], torch.zeros(2, len(LAYOUTS), 2, HIDDEN, device=device)

    def step():
        for schedule, residuals in zip((resident, rig.executor), outputs, strict=True):
            for layer, routed in enumerate(inputs):
                schedule.run(layer, routed, rig.callback(layer), residuals[layer], 1.0)
            schedule.end_step()

    step()  # compiles
    replay = rig.kernels.capture(step)
    for _ in range(20):
        for routed in inputs:
            routed.routes.copy_(rig.routed(2).routes)
        outputs.zero_()
        replay()
        assert outputs[0].any() and torch.equal(*outputs)
    rig.stager.check()


@pytest.mark.parametrize("target", ["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_hybrid_fetches_what_the_ring_holds_and_has_hits_next_time(target, monkeypatch):
    rig = ring_rig(open_target(target, monkeypatch), SplitRule(), 1, patience=60.0)
    for counts in ([2, 2, 1], [4, 3, 2], [6, 3, 2]):  # the sums of experts that were used, missed and fetched
        routed = rig.routed([[5, 2]])
        expected = rig.expected(1, routed)
        assert_close(rig.run(1, routed), expected, 5e-3)
        assert rig.counters[1].tolist()[:3] == counts
    assert rig.host.mailbox.control[POSTED] == 3, "a layer posts only if it has something to stage or to run"


def test_a_pinned_layer_stages_nothing_and_a_new_rule_reaches_the_other_layers(machine):
    rig = ring_rig(machine, SplitRule(), 3)
    rig.run(0, rig.routed(ALL_EIGHT))
    assert rig.host.mailbox.control[POSTED] == 0
    for layer, cap in ((1, 2), (2, 8)):
        rig.executor.set_rule(SplitRule(max_fetches=cap))
        rig.run(layer, rig.routed(ALL_EIGHT))
    assert rig.counters[:, FETCHED].tolist() == [8, 2, 3]


@pytest.mark.parametrize(
    ("link_us", "copy_us", "cpu_us", "fetches"),
    [
        pytest.param(35, 29, 70, [1, 1, 2, 3], id="slow CPU"),
        pytest.param(200, 10, 30, [1, 1, 1, 1], id="slow link"),
        pytest.param(10, 45, 30, [1, 1, 1, 1], id="copying is slower than running"),
    ],
)
def test_the_rule_fetches_the_best_miss_and_more_only_if_that_saves_time(
    monkeypatch, link_us, copy_us, cpu_us, fetches
):
    rates = {"link_bytes_per_s": 1e6 / link_us, "dram_bytes_per_s": 1.5e6 / copy_us, "cpu_expert_seconds": cpu_us / 1e6}
    calibration, found = Calibration(1, **rates), []
    for misses in range(1, 5):
        rig = ring_rig(open_target("cpu", monkeypatch), split_rule(calibration), 8, calibration)
        rig.run(1, rig.routed([[expert, -1] for expert in range(misses)]))
        found.append(int(rig.counters[1, FETCHED]))
    assert found == fetches


def test_the_link_is_timed_on_the_ring(machine):
    rig = ring_rig(machine, SplitRule(), 2, threads=0)
    rig.bank.pinned_layers = 0
    rig.bank.ring.memory.fill_(7)
    assert measure(rig.device, rig.kernels, rig.bank, rig.cache, None, 0).link_bytes_per_s > 0
    assert (rig.arena.memory[: rig.bank.slot_bytes] == 7).all()


def test_a_dead_stager_is_an_error_not_a_hang(machine):
    rig = ring_rig(machine, SplitRule(), 2, threads=0, patience=0.2)
    rig.stager.stop()
    rig.run(2, rig.routed(ALL_EIGHT))
    with pytest.raises(EngineError, match="stopped answering"):
        rig.stager.check()


@pytest.mark.parametrize(("width", "experts", "slots"), [(256, 256, 42), (256, 16, 16), (8192, 256, 8)])
def test_the_ring_holds_one_tokens_experts_at_least_and_a_layers_at_most(width, experts, slots):
    layout = ExpertLayout(1024, width, BF16, BF16, BF16)
    assert ring_bytes([layout], experts, 8) == slots * layout.record_bytes
