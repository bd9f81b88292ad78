"""Compares the host memory of several tensor-parallel ranks together with that of one rank.

Each engine starts in a new process. The figure is the sum of the processes' peak resident memory, so memory that they
share, such as torch's libraries, counts once for each process.
"""

import argparse
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from stoker import LLM, Sampling
from stoker.planning.budget import gib


def peak_bytes(model: str, options: dict[str, Any]) -> int:
    with LLM(model, kv_host_memory=0, num_tokens=4096, **options) as llm:
        llm.generate([list(range(1024))], Sampling(max_tokens=16, ignore_eos=True))
        processes = psutil.Process(), *psutil.Process().children()
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
        return sum(1024 * int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) for status in statuses)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tp-size", type=int, default=2)
    parser.add_argument("--moe-cache-rate", type=float)
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--random-format")
    options = vars(parser.parse_args(argv))
    model = options.pop("model")
    for ranks in (1, options.pop("tp_size")):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peak = pool.submit(peak_bytes, model, options | {"tp_size": ranks}).result()
        print(f"{ranks} rank(s): {gib(peak)}", flush=True)
