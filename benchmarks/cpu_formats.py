"""The CPU's expert kernels in each format: GB/s for one token from DRAM, and GFLOP/s for many tokens."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import cycle

import torch
from torch import Tensor

from stoker.formats import FORMATS, ExpertLayout
from stoker.formats.noise import random_planes
from stoker.hardware.cores import default_threads
from stoker.hardware.memory import host_bytes
from stoker.kernels.cpu import CpuKernels, pick_isa
from stoker.kernels.ops import Routed, Slots

SECONDS = 0.25  # for each figure
LEAST_BATCH_BYTES = 8 << 20  # for each thread between two looks at the clock


def fill_bank(memory: Tensor, layout: ExpertLayout) -> Slots:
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


def call_seconds(kernels: CpuKernels, layout: ExpertLayout, bank: Slots, tokens: int, top_k: int, calls: int) -> float:
    """One call in which every token goes to the same experts. Calls take the bank's experts in turn."""
    x, weights = torch.randn(tokens, layout.hidden).bfloat16(), torch.rand(tokens, top_k)
    out = x.new_empty(tokens, top_k, layout.hidden)
    calls = min(calls, len(bank.offsets) // top_k)
    slots = torch.arange(len(bank.offsets) // (calls * top_k) * calls * top_k, dtype=torch.int32)

    def record(batch: Tensor) -> Callable[[], None]:
        def work() -> None:
            for routes in batch:
                kernels.experts(Routed(x, routes.repeat(tokens, 1), weights), layout, bank, None, out)

        return kernels.capture(work)

    return median_seconds([record(batch) for batch in slots.view(-1, calls, top_k)]) / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=default_threads(beside_gpu=True))
    parser.add_argument("--formats", default=",".join(FORMATS))
    parser.add_argument("--hidden", type=int, default=2048)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--top-k", type=int, default=8, help="experts in a call, for GB/s")
    parser.add_argument("--tokens", default="64", help="for each expert, for GFLOP/s; may be a list")
    parser.add_argument("--bank-mib", type=int, default=1024, help="far more than the caches hold")
    args = parser.parse_args()
    counts = [int(count) for count in args.tokens.split(",")]
    kernels, memory = CpuKernels(args.threads), host_bytes(args.bank_mib << 20)

    print(f"{pick_isa()}, {args.threads} threads, experts of {args.hidden} by {args.width}")
    memory.fill_(1)  # untouched pages are all one page of zeros
    print(
        f"{'format':10}{'GB/s':>8}{'plain read':>12}{'share':>7}{'µs for one':>12}",
        *(f"{f'GFLOP/s at {count}':>14}" for count in counts),
    )
    for name in args.formats.split(","):
        fmt = FORMATS[name]
        if args.hidden % fmt.col_multiple or args.width % fmt.col_multiple:
            continue
        layout = ExpertLayout(args.hidden, args.width, fmt, fmt, fmt)
        bank = fill_bank(memory, layout)
        experts = -(-args.threads * LEAST_BATCH_BYTES // layout.record_bytes)
        ceiling = len(memory) / median_seconds([lambda: kernels.read_memory(memory)])  # anew, since hosts drift
        streaming = call_seconds(kernels, layout, bank, 1, args.top_k, -(-experts // args.top_k))
        alone = call_seconds(kernels, layout, bank, 1, 1, experts)
        flops = 6 * args.hidden * args.width * args.threads
        rates = (flops * count / call_seconds(kernels, layout, bank, count, args.threads, 1) for count in counts)
        read = args.top_k * layout.record_bytes / streaming
        row = f"{name:10}{read / 1e9:8.1f}{ceiling / 1e9:12.1f}{read / ceiling:7.0%}{alone * 1e6:12.1f}"
        print(row, *(f"{rate / 1e9:14.0f}" for rate in rates), flush=True)


if __name__ == "__main__":
    main()
