"""The host memory of all ranks together, against that of one.

    python benchmarks/ranks_memory.py MODEL [--random-weights] [--device cuda] [--moe-cache-rate 0.2] [--tp-size 2]

Each size runs in a process of its own. The figure is the sum of the processes' peak resident memory, so what they
share, such as torch's libraries, counts once for each.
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
        reports = (Path(f"/proc/{each.pid}/status") for each in (psutil.Process(), *psutil.Process().children()))
        return sum(1024 * int(re.findall(r"VmHWM:\s+(\d+)", each.read_text())[0]) for each in reports)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tp-size", type=int, default=2)
    parser.add_argument("--moe-cache-rate", type=float)
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--random-format")
    options = vars(parser.parse_args())
    model, peaks = options.pop("model"), []
    for ranks in (1, options.pop("tp_size")):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks.append(pool.submit(peak_bytes, model, options | {"tp_size": ranks}).result())
        print(f"{ranks} rank(s): {gib(peaks[-1])}", flush=True)
    print(f"One rank's, plus 10% and 2 GiB, is {gib(int(1.1 * peaks[0]) + 2 * 2**30)}")


if __name__ == "__main__":
    main()
