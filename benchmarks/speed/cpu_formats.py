"""Times the CPU's expert kernels in each format for one token, against a plain read of DRAM by the same threads.

The last columns are the time of several rows that share their experts, as a multiple of one row's.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import cycle

import torch
from torch import Tensor

from benchmarks.common import positive
from stoker.formats import FORMATS, ExpertLayout
from stoker.formats.noise import random_planes
from stoker.hardware.cores import default_threads
from stoker.hardware.memory import host_bytes
from stoker.kernels.cpu import CpuKernels, pick_isa
from stoker.kernels.ops import Routed, Slots

HIDDEN, WIDTH, TOP_K = 2048, 512, 8  # as in workload A
SECONDS = 0.25  # each figure is the median over this long
MIN_TIMED_BYTES = 8 << 20  # each thread reads at least this much between two readings of the clock


def fill_bank(memory: Tensor, layout: ExpertLayout) -> Slots:
    """Fills the memory with copies of one random expert, and returns their offsets in a random order."""
    records = memory[: len(memory) // layout.record_bytes * layout.record_bytes].view(-1, layout.record_bytes)
    shapes = (layout.width, layout.hidden), (layout.width, layout.hidden), (layout.hidden, layout.width)
    gate, up, down = (random_planes(layout.gate, *shape, 0.02, seed) for seed, shape in enumerate(shapes))
    layout.pack(records[0], gate, up, down)
    records[1:] = records[0]
    return Slots(memory, torch.randperm(len(records)) * layout.record_bytes)


def median_seconds(replays: Sequence[Callable[[], None]]) -> float:
    times: list[float] = []
    for replay in cycle(replays):
        start = time.perf_counter()
        replay()
        times.append(time.perf_counter() - start)
        if sum(times) > SECONDS and len(times) > 2:
            break
    return statistics.median(times)


def expert_bytes_per_s(kernels: CpuKernels, layout: ExpertLayout, bank: Slots, threads: int, rows: int) -> float:
    """Runs the rows through TOP_K experts at a time. The calls cycle through the bank, so that every read is cold."""
    x, weights = torch.randn(rows, layout.hidden).bfloat16(), torch.rand(rows, TOP_K)
    out, call_bytes = x.new_empty(rows, TOP_K, layout.hidden), TOP_K * layout.record_bytes
    calls = min(-(-threads * MIN_TIMED_BYTES // call_bytes), len(bank.offsets) // TOP_K)  # in one timing
    slots = torch.arange(len(bank.offsets) // (calls * TOP_K) * calls * TOP_K, dtype=torch.int32)

    def capture(routes_by_call: Tensor) -> Callable[[], None]:
        def run() -> None:
            for routes in routes_by_call:
                kernels.experts(Routed(x, routes, weights), layout, bank, None, out)

        return kernels.capture(run)

    all_routes = slots.view(-1, calls, 1, TOP_K).repeat(1, 1, rows, 1)
    return calls * call_bytes / median_seconds([capture(routes) for routes in all_routes])


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=positive, default=default_threads(beside_gpu=True))
    parser.add_argument("--format", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--rows", nargs="*", type=positive, default=[2, 4, 8], help="row counts to compare with one")
    parser.add_argument("--bank-mib", type=positive, default=2048, help="far more than the CPU's caches hold")
    args = parser.parse_args(argv)
    kernels, memory = CpuKernels(args.threads), host_bytes(args.bank_mib << 20)
    memory.fill_(1)  # pages that were never written all map to one page of zeros

    print(f"{pick_isa()}, {args.threads} threads, experts of {HIDDEN} by {WIDTH}")
    print(f"{'format':10}{'GB/s':>8}{'plain read':>12}{'share':>7}" + "".join(f"{rows:4} rows" for rows in args.rows))
    for name in args.format:
        layout = ExpertLayout(HIDDEN, WIDTH, FORMATS[name], FORMATS[name], FORMATS[name])
        if len(memory) < TOP_K * layout.record_bytes:
            parser.error(f"--bank-mib is too small for {TOP_K} experts in {name}")
        bank = fill_bank(memory, layout)
        # The plain read is timed again for each format, since a shared host's speed drifts.
        plain = len(memory) / median_seconds([lambda: kernels.read_memory(memory)])
        rate, *others = (expert_bytes_per_s(kernels, layout, bank, args.threads, rows) for rows in (1, *args.rows))
        multiples = "".join(f"{rate / other:8.2f}x" for other in others)
        print(f"{name:10}{rate / 1e9:8.1f}{plain / 1e9:12.1f}{rate / plain:7.0%}{multiples}", flush=True)
