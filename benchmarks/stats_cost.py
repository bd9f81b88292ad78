"""What --moe-collect-stats costs decode at batch 1: two engines with random weights take turns on one trace.

python benchmarks/stats_cost.py CONFIG TRACE --rate 0.2214 --backend hybrid

They share one bank and start from one calibration, so that nothing else differs between them.
"""

import argparse
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from stoker.bench.protocol import Bench
from stoker.experts.trace import read_trace
from stoker.options import Options
from stoker.startup.backends import empty_bank

TOKENS = 342  # of which a window's worth is timed


def once(function: Callable[..., Any]) -> Callable[..., Any]:
    results: list[Any] = []

    def first_result(*arguments: Any) -> Any:
        if not results:
            results.append(function(*arguments))
        return results[0]

    return first_result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("trace", type=Path)
    parser.add_argument("--rate", type=float, required=True)
    parser.add_argument("--backend", default="hybrid")
    parser.add_argument("--pairs", type=int, default=20)
    arguments = parser.parse_args()

    common = {"random_weights": True, "moe_backend": arguments.backend, "moe_cache_rate": arguments.rate}
    with ExitStack() as stack:
        stack.enter_context(patch("stoker.startup.load.empty_bank", once(empty_bank)))
        benches, speeds = [], np.zeros((2, arguments.pairs))
        for on in (False, True):
            options = Options(**common, num_tokens=32768, max_running_requests=1, moe_collect_stats=on)
            bench = Bench(arguments.config, options, read_trace(arguments.trace), count_misses=False)
            benches.append(stack.enter_context(closing(bench)))
        for pair in range(arguments.pairs):
            for turn in (pair % 2, 1 - pair % 2):
                speeds[turn, pair], _ = benches[turn].decode(1, TOKENS)
                if recorder := benches[turn].engine.recorder:
                    recorder.statistics.wait_for_totals()
    costs = np.sort(100 * (speeds[0] / speeds[1] - 1))
    print(f"Median tok/s: {np.median(speeds[0]):.1f} without, {np.median(speeds[1]):.1f} with")
    print(
        f"Cost: median {np.median(costs):+.2f}%, mean {costs.mean():+.2f} ± {costs.std(ddof=1) / len(costs) ** 0.5:.2f}"
    )
    print(*(f"{cost:+.1f}" for cost in costs))


if __name__ == "__main__":
    main()
