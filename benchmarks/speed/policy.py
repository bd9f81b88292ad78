"""Simulates the default cache policy against LRU on recorded traces, and prints a Markdown table.

It also checks the policy's half-life, by giving each trace the value that is best on all the other traces.
"""

import argparse
from pathlib import Path

import numpy as np

from stoker.experts.policy import HALF_LIFE_TOKENS
from stoker.experts.simulator import Simulator, miss_rate
from stoker.experts.trace import Trace, read_trace

SHARES = 0.1, 0.25, 0.5
HALF_LIVES = sorted({4, 6, 8, 12, 16, 24, 32, 48, 64, HALF_LIFE_TOKENS})


def miss_rates(traces: list[Trace], policy: str, half_life: int = HALF_LIFE_TOKENS) -> np.ndarray:
    """Returns the miss rates after each trace's first quarter, with shape [traces, shares]."""

    def simulate(trace: Trace, share: float) -> float:
        layers, experts = trace.experts.shape[1], trace.num_experts
        missed = Simulator(layers, experts, round(share * layers * experts), policy, half_life).run(trace)
        return miss_rate(trace, missed, len(trace) // 4)

    return np.array([[simulate(trace, share) for share in SHARES] for trace in traces])


def geometric_mean(ratios: np.ndarray) -> float:
    return float(np.exp(np.log(ratios).mean()))


def summary(ratios: np.ndarray) -> str:
    return f"geometric mean {geometric_mean(ratios):.3f}, worst {ratios.max():.3f}"


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help='a folder of .npz files; those named "synthetic" are left out')
    paths = sorted(path for path in parser.parse_args(argv).traces.glob("*.npz") if "synthetic" not in path.name)
    if len(paths) < 2:
        parser.error("the folder needs two recorded traces or more, since each is checked against the others")
    traces = [read_trace(path) for path in paths]
    lru = miss_rates(traces, "lru")
    if not lru.all():
        parser.error(f"LRU never misses on {paths[lru.min(1).argmin()].name}, so there is no ratio")
    ratios = {half_life: miss_rates(traces, "frequency", half_life) / lru for half_life in HALF_LIVES}
    default, held_out = ratios[HALF_LIFE_TOKENS], np.empty_like(lru)

    shares = " | ".join(f"{share:.0%} cached" for share in SHARES)
    print(f"| Trace | Tokens | {shares} | Half-life that the others choose |\n|" + "---|" * (len(SHARES) + 3))
    for index, (path, trace) in enumerate(zip(paths, traces, strict=True)):
        chosen = min(HALF_LIVES, key=lambda half_life: geometric_mean(np.delete(ratios[half_life], index, 0)))
        held_out[index] = ratios[chosen][index]
        cells = " | ".join(f"{ratio:.3f} of {rate:.1%}" for ratio, rate in zip(default[index], lru[index], strict=True))
        print(f"| {path.stem} | {len(trace):,} | {cells} | {chosen} |")
    print(f"\nWith the default half-life of {HALF_LIFE_TOKENS} tokens: {summary(default)}")
    print(f"With the half-life that the other traces choose: {summary(held_out)}")
    if (lru < 1).any():
        print(f"Default, without the cells where LRU misses everything: {summary(default[lru < 1])}")
