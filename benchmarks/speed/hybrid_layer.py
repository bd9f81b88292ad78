"""Times one hybrid MoE layer in a CUDA graph, with and without overlap between the CPU's experts and the GPU's.

There are three BF16 layers of 8 random experts (hidden size 1024, width 512, top-2) with uniform routing. The cache has
8 slots, at most one miss is fetched in each layer, and 4 CPU threads run the others.
"""

import argparse
import statistics
import time
from dataclasses import replace

import torch
from torch import Tensor

from benchmarks.common import positive
from stoker.experts.bank import ExpertBank
from stoker.experts.cache import ExpertCache
from stoker.experts.executor import HybridDecodeExecutor
from stoker.experts.host import HostExperts
from stoker.experts.schedule import DeviceExperts
from stoker.formats import BF16, ExpertLayout
from stoker.hardware.arena import Arena
from stoker.hardware.device import Device, SideStream
from stoker.hardware.memory import host_bytes
from stoker.kernels import kernels_for
from stoker.kernels.ops import Routed, Slots
from stoker.kernels.placement import SplitRule

LAYERS, EXPERTS, TOP_K, SLOTS, THREADS = 3, 8, 2, 8, 4
LAYOUT = ExpertLayout(1024, 512, BF16, BF16, BF16)


def measure(device: Device, batch: int, overlap: bool, steps: int) -> str:
    kernels, arena = kernels_for(device, THREADS), Arena(device, SLOTS * LAYOUT.record_bytes)
    bank = ExpertBank([LAYOUT] * LAYERS, EXPERTS, host_bytes(LAYERS * EXPERTS * LAYOUT.record_bytes, device))
    bank.records.memory.view(torch.bfloat16).normal_(0, 0.03)
    cache = ExpertCache(kernels, bank, arena.memory, arena.take(SLOTS, LAYOUT.record_bytes), "frequency")
    host = HostExperts(device, bank, TOP_K, batch, THREADS)
    counters = torch.zeros(LAYERS, 4, dtype=torch.int64, device=device.torch)
    rule = SplitRule(max_fetches=1)
    executor = HybridDecodeExecutor(kernels, cache, SideStream(device), rule, host, overlap=overlap, counters=counters)

    choices = torch.rand(steps, LAYERS, batch, EXPERTS).argsort()[..., :TOP_K].int().contiguous().to(device.torch)
    routes, residual = choices[0].clone(), torch.zeros(batch, LAYOUT.hidden, device=device.torch)
    routed = Routed(torch.randn_like(residual).bfloat16(), routes[0], residual.new_full((batch, TOP_K), 1 / TOP_K))

    def run_experts(placed: Routed, slots: Slots, out: Tensor) -> None:
        kernels.experts(placed, LAYOUT, slots, None, out)

    def step() -> None:
        for layer in range(LAYERS):
            executor.run(layer, replace(routed, routes=routes[layer]), DeviceExperts(run_experts), residual, 1.0)
        executor.end_step()

    step()
    replay = kernels.capture(step)
    seconds = []
    for _ in range(3):
        counters.zero_()
        host.wake()
        device.synchronize()
        began = time.perf_counter()
        for choice in choices:
            routes.copy_(choice)
            replay()
        device.synchronize()
        seconds.append(time.perf_counter() - began)
    host.check()
    _, missing, fetched, _ = (counters.sum(0) / (steps * LAYERS)).tolist()
    micros = statistics.median(seconds) / (steps * LAYERS) * 1e6
    return f"{micros:6.1f} µs per layer ({fetched:.2f} experts fetched, {missing - fetched:.2f} on the CPU)"


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive, default=1000, help="in each of three timed runs")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    device = Device()
    print(device.name)
    for batch in (1, 4):
        for overlap in (True, False):
            print(f"batch {batch}  overlap {overlap!s:5}  {measure(device, batch, overlap, args.steps)}")
