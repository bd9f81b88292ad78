"""An executor over a small random bank, without a model around it."""

import functools

import torch

from stoker.experts.bank import ExpertBank
from stoker.experts.cache import ExpertCache
from stoker.experts.executor import HybridDecodeExecutor
from stoker.experts.host import HostExperts
from stoker.experts.ring import PinnedRing
from stoker.experts.schedule import DeviceExperts
from stoker.formats import BF16, NVFP4, ExpertLayout
from stoker.hardware.arena import Arena
from stoker.hardware.device import SideStream
from stoker.hardware.memory import host_bytes
from stoker.kernels import reference
from stoker.kernels.ops import Routed
from stoker.kernels.placement import COUNTERS
from tests.support.backends import pack_random_expert

HIDDEN, EXPERTS, TOP_K = 128, 8, 2
LAYOUTS = [ExpertLayout(HIDDEN, 384, fmt, fmt, fmt) for fmt in (BF16, NVFP4, BF16)]
BANK_BYTES = EXPERTS * sum(each.record_bytes for each in LAYOUTS)


@functools.cache
def _random_records():
    """Returns a random bank's bytes and torch's random state after them. Making them outlasts most tests."""
    torch.manual_seed(0)
    bank = ExpertBank(LAYOUTS, EXPERTS, memory := host_bytes(BANK_BYTES))
    for layer, layout in enumerate(LAYOUTS):
        for expert in range(EXPERTS):
            pack_random_expert(layout, bank.record(layer, expert))
    return memory.clone(), torch.get_rng_state()


class Rig:
    """Three layers of eight experts, with a cache of `size` slots and, unless `threads` is 0, CPU threads.

    With `ring_slots`, the bank has a ring, and only its first layer counts as pinned.
    """

    def __init__(
        self, kernels, device, rule, *, size=8, policy="frequency", threads=2, patience=3.0, ring_slots=0, **settings
    ):
        records, random_state = _random_records()
        torch.set_rng_state(random_state)
        self.kernels, self.device = kernels, device
        slot_bytes, memory = LAYOUTS[0].record_bytes, host_bytes(BANK_BYTES, device).copy_(records)
        ring = PinnedRing(kernels, device, ring_slots * slot_bytes, slot_bytes, EXPERTS) if ring_slots else None
        self.bank = ExpertBank(LAYOUTS, EXPERTS, memory, pinned_layers=1 if ring else None, ring=ring)
        self.arena = Arena(device, 2 * size * self.bank.slot_bytes)
        self.arena.memory.fill_(0xFF)  # NaN in BF16
        self.cache = ExpertCache(
            kernels, self.bank, self.arena.memory, self.arena.take(size, self.bank.slot_bytes), policy
        )
        self.host = HostExperts(device, self.bank, TOP_K, 8, threads, patience) if threads else None
        self.stager = (self.host or HostExperts(device, self.bank, TOP_K, 0, 2, patience)) if ring else None
        self.counters = torch.zeros(len(LAYOUTS), COUNTERS, dtype=torch.int64, device=device.torch)
        settings = {"counters": self.counters, "stager": self.stager} | settings
        self.executor = HybridDecodeExecutor(kernels, self.cache, SideStream(device), rule, self.host, **settings)

    def routed(self, ids, weight_on_input=False):
        """`ids` is a list of each token's experts, or a number of tokens that pick at random."""
        routes = torch.rand(ids, EXPERTS).argsort()[:, :TOP_K] if isinstance(ids, int) else torch.tensor(ids)
        tensors = torch.randn(len(routes), HIDDEN).bfloat16(), routes.int().contiguous(), torch.rand(routes.shape)
        return Routed(*(tensor.to(self.device.torch) for tensor in tensors), weight_on_input)

    def callback(self, layer):
        return DeviceExperts(
            lambda routed, slots, out: self.kernels.experts(routed, LAYOUTS[layer], slots, None, out), runs_slices=True
        )

    def run(self, layer, routed, callback=None):
        """Runs one layer as a whole step, and returns its output."""
        residual = torch.zeros(routed.x.shape, device=self.device.torch)
        self.executor.run(layer, routed, callback or self.callback(layer), residual, 1.0)
        self.executor.end_step()
        return residual.cpu()

    def expected(self, layer, routed):
        """The reference output in float32. Call it before `run` rewrites the routes."""
        on_cpu = Routed(routed.x.cpu(), routed.routes.cpu(), routed.weights.cpu(), routed.weight_on_input)
        return reference.experts(on_cpu, LAYOUTS[layer], self.bank.layer(layer)).sum(1)
