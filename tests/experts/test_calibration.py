"""Measuring a machine, storing the result, and the rule for splitting misses that follows from it."""

import json
import math
from dataclasses import asdict, replace

import pytest
import torch

from stoker.experts.calibration.costs import Calibration, split_rule
from stoker.experts.calibration.file import VERSION, Setup, load, save
from stoker.experts.calibration.rates import measure
from stoker.kernels.placement import FETCHED, SplitRule
from tests.support.rig import LAYOUTS, Rig

FOUND = Calibration(1_000_000, 2e12, 5e14, 4e10, 1e11, 15e-6, 20e-6, 4e-6)


def setup_of(gpu="A card", backend="hybrid", threads=4, layouts=LAYOUTS):
    return Setup.here(gpu, backend, threads, layouts)


def test_a_stored_calibration_is_loaded_only_for_the_same_setup(cache_folder):
    assert load(setup_of()) is None
    save(setup_of(), FOUND)
    assert load(setup_of()) == FOUND
    assert list(cache_folder.glob("*/*")) == [setup_of().path]
    others = [setup_of(gpu="Another"), setup_of(backend="offload"), setup_of(threads=5), setup_of(layouts=LAYOUTS[1:2])]
    others += [replace(setup_of(), isa="another"), replace(setup_of(), cpu="Another")]
    assert [load(other) for other in others] == [None] * 6


def test_an_offload_calibration_has_no_cpu_figures_and_ignores_the_thread_count(cache_folder):
    save(setup_of(backend="offload"), FOUND)
    assert load(setup_of(backend="offload", threads=9)) == Calibration(1_000_000, 2e12, 5e14, 4e10)


@pytest.mark.parametrize(
    "damage",
    [
        lambda stored: b"",
        lambda stored: b"\xff\xfe\x00garbage",
        lambda stored: b"[" * 100_000,
        lambda stored: [stored],
        lambda stored: stored | {"version": str(VERSION)},
        lambda stored: stored | {"setup": stored["setup"] | {"threads": 1}},
        lambda stored: stored | {"figures": {}},
        *(
            lambda stored, value=value: stored | {"figures": stored["figures"] | {"link_bytes_per_s": value}}
            for value in (0, -1, math.nan, math.inf, "fast", None)
        ),
    ],
)
def test_a_damaged_file_is_ignored_and_replaced(cache_folder, damage):
    save(setup_of(), FOUND)
    damaged = damage(json.loads(setup_of().path.read_text()))
    setup_of().path.write_bytes(damaged if isinstance(damaged, bytes) else json.dumps(damaged).encode())
    assert load(setup_of()) is None
    save(setup_of(), FOUND)
    assert load(setup_of()) == FOUND


def test_a_folder_that_cannot_be_written_only_warns(cache_folder, caplog):
    cache_folder.write_text("a file in its place")
    save(setup_of(), FOUND)
    assert "STOKER_CACHE_DIR" in caplog.text
    assert load(setup_of()) is None


def test_the_split_rule_keeps_the_cost_ratios_and_does_not_overflow_int32():
    rule = split_rule(FOUND)
    assert (rule.cpu_cost / rule.link_cost, rule.cpu_token_cost / rule.link_cost) == (20 / 25, 4 / 25)
    assert split_rule(replace(FOUND, cpu_expert_seconds=1e6)).tensor(torch.device("cpu")).min() >= 0


@pytest.mark.parametrize("backend", ["hybrid", "offload", "cpu", "resident"])
def test_measuring_gives_the_figures_that_the_backend_uses_and_leaves_the_bank_unchanged(machine, backend):
    kernels, device = machine
    rig, setup = Rig(kernels, device, SplitRule(), threads=0), setup_of(backend=backend, threads=2)
    before = rig.bank.records.memory.clone()
    found = measure(device, kernels, rig.bank, rig.cache if setup.has_link else None, rig.arena.memory, setup.threads)
    assert {name for name, value in asdict(found).items() if value > 0} ^ setup.figures <= {"cpu_start_seconds"}
    assert torch.equal(rig.bank.records.memory, before)


def test_a_bank_that_is_not_pinned_is_timed_through_the_drivers_copy(machine):
    kernels, device = machine
    rig = Rig(kernels, device, SplitRule(), threads=0)
    rig.bank.pinned_layers, rig.cache.fetch = 0, None
    assert measure(device, kernels, rig.bank, rig.cache, None, 0).link_bytes_per_s > 0
    assert torch.equal(rig.arena.memory[: rig.bank.slot_bytes].cpu()[-256:], rig.bank.record(0, 7)[-256:])


def test_the_worker_counts_distinct_experts_shared_slices_and_tokens(machine):
    layout = LAYOUTS[0]
    rig = Rig(*machine, SplitRule(max_fetches=0))
    rig.run(0, rig.routed([[0, 1], [1, 2], [1, 0]]))
    rig.host.stop()
    work = rig.host.work()
    assert (work.posts, work.bytes, work.token_bytes) == (1, 3 * layout.record_bytes, 6 * layout.record_bytes)
    assert work.bytes_squared == work.bytes**2
    assert work.byte_seconds == pytest.approx(work.bytes * work.seconds) and work.seconds > 0

    rig = Rig(*machine, SplitRule(link_cost=20, cpu_cost=10, shares=True))
    rig.run(0, rig.routed([[0, 1]]))
    rig.host.stop()
    assert rig.host.work().bytes == 4 * layout.slice_bytes  # four of the six slices, as the link is half as fast


def test_a_new_rule_reaches_a_graph_that_was_captured_before(machine):
    kernels, device = machine
    rig = Rig(kernels, device, SplitRule(max_fetches=0))
    rig.run(0, rig.routed([[6, 7]]))  # compiles
    routed, residual = rig.routed([[0, 1]]), torch.zeros(1, LAYOUTS[0].hidden, device=device.torch)

    def step():
        rig.executor.run(0, routed, rig.callback(0), residual, 1.0)
        rig.executor.end_step()

    replay = kernels.capture(step)
    rig.executor.set_rule(SplitRule(max_fetches=1))
    replay()
    assert rig.counters[0, FETCHED] == 1
