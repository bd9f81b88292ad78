"""Times loading from a cold file cache against a plain parallel read of the same file, and reports peak host memory.

The checkpoint is a Qwen3-MoE full of noise, with Qwen3.6's experts: 256 in a layer, each 512 by 2048. It is written to
FOLDER, which should be on the disk to measure, and removed afterwards. A new process loads it as start-up does, but
compiles no kernel. If the plain read is no slower cold than cached, the file system kept the file in memory.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from transformers import AutoConfig

from benchmarks.common import drop_from_file_cache
from benchmarks.workloads.noise_checkpoint import CHUNK_BYTES, EXPERTS, FORMAT_NAMES, write_checkpoint
from stoker.experts.bank import ExpertBank
from stoker.hardware.device import Device
from stoker.hardware.memory import host_bytes, peak_host_bytes
from stoker.options import Options
from stoker.planning.budget import gib
from stoker.planning.describe import describe


def plain_read_seconds(path: Path, readers: int) -> float:
    share = -(-path.stat().st_size // readers)

    def read(first: int) -> None:
        buffer = np.empty(CHUNK_BYTES, np.uint8).data
        with path.open("rb", buffering=0) as file:
            for done in range(0, share, CHUNK_BYTES):
                os.preadv(file.fileno(), [buffer[: share - done]], first + done)

    start = time.perf_counter()
    with ThreadPoolExecutor(readers) as pool:
        list(pool.map(read, range(0, readers * share, share)))
    return time.perf_counter() - start


def warm_up(device_name: str) -> None:
    """Does the imports and creates the driver's context, so that `load` does not time them."""
    Device(device_name).synchronize()
    AutoConfig.for_model("qwen3_moe")


def load(model: Path, device_name: str) -> tuple[list[float], int, int]:
    """Returns the seconds for headers, allocation and reading, the weights' bytes in RAM, and the process's peak."""
    device, times = Device(device_name), [time.perf_counter()]
    weights = describe(str(model), Options(), device).weights
    layers = weights.expert_layers
    times.append(time.perf_counter())
    weights.allocate_dense()
    bank = ExpertBank([layer.layout for layer in layers], EXPERTS, host_bytes(weights.expert_bytes, device))
    times.append(time.perf_counter())
    weights.load_dense(lambda nbytes: None)
    bank.load(layers, weights.source, lambda nbytes: None)
    held = weights.expert_bytes + (0 if device.is_gpu else weights.dense_bytes)
    return np.diff([*times, time.perf_counter()]).tolist(), held, peak_host_bytes()


def measure(folder: Path, fmt: str, args: argparse.Namespace) -> None:
    path = write_checkpoint(folder, fmt, args.gigabytes)
    model, gigabytes = path if path.suffix == ".gguf" else folder, path.stat().st_size / 1e9
    drop_from_file_cache([path])
    cold, cached = (plain_read_seconds(path, args.readers) for _ in range(2))
    drop_from_file_cache([path])
    with ProcessPoolExecutor(1, get_context("spawn"), warm_up, (args.device,)) as loader:
        (headers, allocating, reading), held, peak = loader.submit(load, model, args.device).result()
    print(
        f"{fmt}, {gigabytes:.1f} GB. Plain read: {gigabytes / cold:.2f} GB/s cold, {gigabytes / cached:.2f} cached.\n"
        f"  Load: {gigabytes / (allocating + reading):.2f} GB/s, {cold / (allocating + reading):.0%} of the cold read. "
        f"It took {allocating:.2f} s to allocate and {reading:.2f} s to read, after {headers:.2f} s on headers.\n"
        f"  Peak host memory: {gib(peak)}, for {gib(held)} of weights there.",
        flush=True,
    )


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--format", nargs="+", choices=FORMAT_NAMES, default=["nvfp4", "q4_k"])
    parser.add_argument("--gigabytes", type=float, default=6, help="the size of the experts")
    parser.add_argument("--readers", type=int, default=8, help="threads for the plain read")
    parser.add_argument("--device", default="cpu", help="with a GPU, dense weights go there and the bank is pinned")
    args = parser.parse_args(argv)
    args.folder.mkdir(parents=True, exist_ok=True)
    for fmt in args.format:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            measure(Path(folder), fmt, args)
