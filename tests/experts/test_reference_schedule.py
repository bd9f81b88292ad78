"""The executor must give the same bits, routes and cache tables as a sequential reference in plain Python."""

import math
from dataclasses import replace

import pytest
import torch

from stoker.experts.idle import _PROMOTED_SHARE, IdleLink
from stoker.kernels.placement import SplitRule
from tests.support.backends import open_target, without_amx
from tests.support.oracles.reference_schedule import ReferenceSchedule
from tests.support.rig import HIDDEN, LAYOUTS, Rig


@without_amx()
def compare(
    kernels, device, batch, rule, *, overlap=True, weight_on_input=False, graph=False, steps=12, size=8, idle=0
):
    link = IdleLink(decode_bytes=math.ceil(idle / _PROMOTED_SHARE))  # so that promotion gets `idle` bytes a layer
    rig = Rig(kernels, device, rule, overlap=overlap, size=size, idle=link)
    reference = ReferenceSchedule(kernels, device.torch, rig.bank, size, "frequency", rule, idle)
    inputs = [rig.routed(batch, weight_on_input) for _ in LAYOUTS]
    outputs = torch.zeros(len(LAYOUTS), batch, HIDDEN, device=device.torch)

    def step():
        for layer, routed in enumerate(inputs):
            rig.executor.run(layer, routed, rig.callback(layer), outputs[layer], 1.0)
        rig.executor.end_step()

    for index in range(steps):
        expected = []
        for layer, routed in enumerate(inputs):
            fresh = rig.routed(batch)
            for name in ("x", "routes", "weights"):
                getattr(routed, name).copy_(getattr(fresh, name))
            expected.append(reference.run(layer, replace(fresh, weight_on_input=weight_on_input)))
        outputs.zero_()
        if graph and index == 1:  # the first step has compiled the kernels
            step = kernels.capture(step)
        step()
        for routed, output, (expected_output, expected_routes) in zip(inputs, outputs, expected, strict=True):
            assert torch.equal(output.cpu(), expected_output)
            assert torch.equal(routed.routes.cpu(), expected_routes)
        reference.cache.assert_matches(rig.cache.tables, rig.counters)
        for slot, key in enumerate(reference.cache.held):
            if key:
                record = rig.bank.record(*key)
                assert torch.equal(rig.arena.memory[slot * rig.bank.slot_bytes :][: len(record)].cpu(), record)
    rig.host.check()


@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("weight_on_input", [False, True], ids=["on_output", "on_input"])
@pytest.mark.parametrize("overlap", [True, False], ids=["overlap", "no_overlap"])
@pytest.mark.parametrize("cap", [0, 1, 8])
@pytest.mark.parametrize("batch", [1, 4, 8])
def test_the_executor_matches_the_reference_bitwise_with_a_fetch_cap(
    machine, batch, cap, overlap, weight_on_input, graph
):
    compare(
        *machine,
        batch,
        SplitRule(max_fetches=cap),
        overlap=overlap,
        weight_on_input=weight_on_input,
        graph=graph,
        steps=13 if graph else 12,
    )


@pytest.mark.parametrize("idle", [0, 40 * 1024, 1 << 20], ids=["no_promotion", "over_layers", "at_once"])
@pytest.mark.parametrize("shares", [False, True], ids=["whole", "shared"])
@pytest.mark.parametrize("size", [2, 8])
@pytest.mark.parametrize("batch", [1, 4])
def test_the_executor_matches_the_reference_bitwise_with_a_split_by_cost(machine, batch, size, shares, idle):
    rule = SplitRule(link_cost=5, cpu_cost=2, cpu_token_cost=1, shares=shares)
    compare(*machine, batch, rule, graph=True, steps=30, size=size, idle=idle)


def test_the_executor_matches_the_reference_bitwise_in_tritons_interpreter(monkeypatch):
    rule = SplitRule(link_cost=5, cpu_cost=2, shares=True)
    compare(*open_target("interpreter", monkeypatch), 2, rule, steps=3, idle=100 * 1024)
