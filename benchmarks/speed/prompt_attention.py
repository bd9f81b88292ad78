"""Times one layer's attention over a prompt, for ordinary, 512-wide and latent heads. The KV pages hold noise.

A rate counts the multiplications and additions of the keys that each token sees, so it compares heads of any width.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.common import positive
from stoker.hardware.cores import default_threads
from stoker.hardware.device import Device
from stoker.kernels import kernels_for
from stoker.kernels.latent.ops import KeySet
from stoker.kernels.ops import PAGE_TOKENS, PAGE_UNIT, Batch, KvPages
from stoker.state.layout import pages_for

# Query heads, KV heads, and the columns of a key and of a value. A latent key is longer than its value.
SHAPES = {
    "qwen3": (32, 4, 128, 128),
    "qwen3.6": (16, 2, 256, 256),
    "gemma4": (16, 2, 512, 512),
    "glm-4.7-flash": (20, 1, 576, 512),
}
_REPEATS = 5


def _one_prompt(tokens: int, device: Device) -> Batch:
    positions = torch.arange(tokens, dtype=torch.int32, device=device.torch)
    zeros = torch.zeros_like(positions)
    return Batch(zeros, positions, positions, zeros, positions.new_tensor([0, tokens]), zeros - 1, 0, 0, tokens)


def _scattered_pages(tokens: int, heads: int, dim: int, is_latent: bool, device: Device) -> KvPages:
    pages, units = pages_for(tokens), -(-(1 if is_latent else 2) * heads * PAGE_TOKENS * dim // PAGE_UNIT)
    memory = torch.randn(pages * units * PAGE_UNIT, device=device.torch).half()
    table = (torch.randperm(pages, device=device.torch) * units).int()[None]
    return KvPages(memory, table, heads, dim, latent=is_latent)


def _median_seconds(work: Callable[[], object], device: Device) -> float:
    seconds = []
    for _ in range(1 + _REPEATS):
        began = time.perf_counter()
        work()
        device.synchronize()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:])


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tokens", type=positive, default=8000)
    args = parser.parse_args(argv)
    device = Device(args.device)
    kernels, batch = kernels_for(device, default_threads(beside_gpu=False)), _one_prompt(args.tokens, device)
    for name, (heads, kv_heads, dim, value_dim) in SHAPES.items():
        kv = _scattered_pages(args.tokens, kv_heads, dim, dim > value_dim, device)
        queries = torch.randn(args.tokens, heads, dim, device=device.torch).half()
        if kv.latent:
            work = partial(kernels.latent.attend, queries, batch, [KeySet(kv)], dim**-0.5, value_dim)
        else:
            work = partial(kernels.attention, queries, batch, kv, dim**-0.5)
        seconds, flop = _median_seconds(work, device), args.tokens**2 * heads * (dim + value_dim)
        print(json.dumps({"heads": name, "ms": round(1000 * seconds, 3), "tflop_s": round(flop / seconds / 1e12, 3)}))
