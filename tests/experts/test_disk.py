"""The RAM cache over experts on disk, tested without a model around it."""

import threading
import time

import numpy as np
import pytest
import torch

from stoker import EngineError
from stoker.checkpoint.quantisation import Quantisation
from stoker.checkpoint.random import RandomSource
from stoker.checkpoint.weights import Weights
from stoker.experts.cache import ExpertCache
from stoker.experts.calibration.rates import measure
from stoker.experts.disk.bank import DiskBank, ram_cache_bytes
from stoker.experts.disk.reads import DiskReads
from stoker.experts.disk.worker import DiskExperts
from stoker.experts.executor import HybridDecodeExecutor
from stoker.experts.read_back import read_back
from stoker.experts.schedule import DeviceExperts, HostSchedule, ResidentSchedule
from stoker.experts.simulator import Simulator
from stoker.hardware.arena import Arena
from stoker.hardware.device import Device, SideStream
from stoker.hardware.memory import host_bytes
from stoker.kernels import kernels_for
from stoker.kernels.ops import Routed
from stoker.kernels.placement import SplitRule
from stoker.layers.moe import separate_experts
from tests.support.backends import open_target
from tests.support.models.loading import load_bank
from tests.support.traces import random_trace

LAYERS, EXPERTS, HIDDEN, TOP_K = 2, 80, 64, 2
REFS = [separate_experts(f"model.layers.{layer}.experts", EXPERTS, HIDDEN, 128) for layer in range(LAYERS)]


class Source(RandomSource):
    def __init__(self):
        super().__init__(Quantisation(), None)
        self.before_read = lambda: None

    def read(self, *pieces):
        self.before_read()
        return super().read(*pieces)


class Rig:
    def __init__(self, slots, machine=None, policy="frequency", stall_seconds=60.0, patience=3.0):
        torch.manual_seed(0)
        self.kernels, self.device = machine or (kernels_for(Device("cpu"), 1), Device("cpu"))
        self.source = Source()
        weights = Weights(self.source, self.device)
        layers = [weights.experts(refs, TOP_K, biased=True) for refs in REFS]
        self.layout, classes = layers[0].layout, {layers[0].layout.record_bytes: slots}
        memory = host_bytes(ram_cache_bytes(classes), self.device)
        self.bank = DiskBank(self.kernels, self.device, [self.layout] * LAYERS, EXPERTS, classes, memory, True)
        reads = DiskReads(self.bank, layers, self.source, 4, stall_seconds)
        self.disk = DiskExperts(self.device, self.bank, reads, policy, TOP_K, 300, 2, patience)
        self.on_host = HostSchedule(self.kernels, self.disk, self.device)

    def routed(self, ids):
        routes = torch.as_tensor(ids, dtype=torch.int32)
        tensors = torch.randn(len(routes), HIDDEN).bfloat16(), routes, torch.rand(routes.shape)
        return Routed(*(tensor.to(self.device.torch) for tensor in tensors))

    def run(self, layer, routed, schedule=None):
        experts = DeviceExperts(lambda placed, slots, out: self.kernels.experts(placed, self.layout, slots, None, out))
        residual = torch.zeros(routed.x.shape, device=self.device.torch)
        (schedule or self.on_host).run(layer, routed, experts, residual, 1.0)
        return residual.cpu()

    def expected(self, layer, routed):
        bank = load_bank(Source(), *REFS, biased=True, device=self.device.torch.type)
        return self.run(layer, routed, ResidentSchedule(self.kernels, bank))


@pytest.mark.parametrize("policy", ["frequency", "lru"])
def test_the_ram_cache_misses_on_the_same_experts_as_the_simulator(policy):
    trace = random_trace(120, layers=LAYERS, experts=EXPERTS, top_k=TOP_K, batches=(1, 3))
    rig, missing = Rig(40, policy=policy), []
    missed, expected = Simulator(LAYERS, EXPERTS, 40, policy).run(trace), []
    for step in np.unique(trace.step):
        for layer in range(LAYERS):
            ids = trace.experts[trace.step == step, layer]
            rig.run(layer, rig.routed(ids))
            missing.append(rig.disk.counts().missing)
            expected.append(len(set(ids[missed[trace.step == step, layer]])))
    assert np.diff([0, *missing]).tolist() == expected
    assert 40 < missing[-1] < rig.disk.counts().active


@pytest.mark.parametrize("slots", [4, 50])
def test_a_prompt_with_more_experts_than_slots_reads_each_once(slots, monkeypatch):
    monkeypatch.setattr("stoker.experts.disk.reads._PART_BYTES", 10_000)  # so that threads share an expert
    rig = Rig(slots)
    routed = rig.routed(torch.arange(600).view(-1, TOP_K) % (EXPERTS + 1) - 1)
    assert torch.equal(rig.run(1, routed), rig.expected(1, routed))
    assert rig.disk.counts().missing == EXPERTS


def test_a_long_prompt_does_not_evict_the_experts_that_decode_uses():
    rig, favourites = Rig(72), [[70, 71], [72, 73]]
    for layer in [0, 1] * 3:
        rig.run(layer, rig.routed(favourites))
    for layer in range(LAYERS):
        rig.run(layer, rig.routed(torch.arange(600).view(-1, TOP_K) % 70))
    before = rig.disk.counts().missing
    rig.run(0, rig.routed(favourites))
    assert rig.disk.counts().missing == before


@pytest.mark.parametrize("target", ["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_staged_experts_reach_the_devices_cache(target, monkeypatch):
    rig = Rig(4, open_target(target, monkeypatch), patience=60.0)
    arena = Arena(rig.device, 6 * rig.bank.slot_bytes)
    cache = ExpertCache(rig.kernels, rig.bank, arena.memory, arena.take(6, rig.bank.slot_bytes), "lru")
    executor = HybridDecodeExecutor(rig.kernels, cache, SideStream(rig.device), SplitRule(), stager=rig.disk)
    for layer, ids in [(0, [[79, 3]]), (1, [[3, 4]]), (1, [[5, 4]]), (0, [[3, 79]])]:
        routed = rig.routed(ids)
        expected = rig.expected(layer, routed)
        assert torch.equal(rig.run(layer, routed, executor), expected)
    assert rig.disk.counts().active == 5, "the device's hits ask RAM for nothing"


def test_reading_back_an_empty_ram_cache_reads_nothing_and_spoils_no_expert(machine):
    rig = Rig(4, machine)
    arena = Arena(rig.device, rig.bank.slot_bytes)
    read_back(ExpertCache(rig.kernels, rig.bank, arena.memory, [0], "lru"))
    assert rig.disk.counts().active == 0 and rig.bank.slot(0, 0).any()
    assert not rig.bank.records.memory[rig.bank.blank_offset :].any()


def test_calibration_reads_nothing_from_disk(machine):
    rig = Rig(4, machine)
    arena = Arena(rig.device, rig.bank.slot_bytes)
    cache = ExpertCache(rig.kernels, rig.bank, arena.memory, [0], "lru")
    found = measure(rig.device, rig.kernels, rig.bank, cache, None, 1)
    assert found.link_bytes_per_s > 0 and found.cpu_expert_seconds > 0
    assert rig.disk.counts().active == 0


def test_reads_run_in_parallel_and_a_slow_disk_does_not_trip_the_watchdog(machine):
    rig, together = Rig(8, machine, patience=0.3), threading.Barrier(4, timeout=30)
    rig.run(0, rig.routed([[-1, -1]] * 2))  # compiles
    rig.source.before_read = lambda: (together.wait(), time.sleep(1))
    answer = rig.run(0, rig.routed([[0, 1], [2, 3]]))
    rig.disk.check()
    assert answer.abs().min() > 0


def test_a_read_that_never_ends_is_an_error(machine):
    rig, released = Rig(8, machine, stall_seconds=0.1), threading.Event()
    rig.source.before_read = released.wait
    for layer in range(LAYERS):
        rig.run(layer, rig.routed([[0, 1]]))
    released.set()
    with pytest.raises(EngineError, match=r"No read of the checkpoint has ended for 0\.1 s"):
        rig.disk.check()
