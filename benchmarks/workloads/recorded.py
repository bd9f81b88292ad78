"""Converts a routing trace that another project recorded and published, from a clone of that project's repository.

Only decode tokens are kept. The data stays under its project's licence, which is in the clone.
"""

import argparse
import csv
import json
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.workloads.synthetic import save_trace, trace_of

ReadLines = Callable[[str], list[str]]  # returns the lines of a file in the repository


def _nvmoe_routes(lines: list[str], top_k: int) -> np.ndarray:
    """Each line lists one token's [layer, expert] pairs, in the order of the layers."""
    return np.array([json.loads(line) for line in lines])[..., 1].reshape(len(lines), -1, top_k)


def _gpt_oss_120b(read: ReadLines) -> list[np.ndarray]:
    """Keeps the code and summary sequences. The other two repeat a few routes, as a degenerate generation does."""
    _, code, _, summary = np.split(_nvmoe_routes(read("traces/gptoss-all.tokens.jsonl"), 4), [399, 798, 1197])
    return [code, summary]


def _olmoe(read: ReadLines) -> list[np.ndarray]:
    return np.split(_nvmoe_routes(read("traces/olmoe-all.tokens.jsonl"), 8), 3)


def _gpt_oss_20b(read: ReadLines) -> list[np.ndarray]:
    folder = "bench/cold-engine/wall-real-routing-2026-08-21"
    files = [read(f"{folder}/gptoss_{prompt}.jsonl") for prompt in ("prose", "code", "math", "dialogue")]
    return [np.array([[*json.loads(line)["routed"].values()] for line in lines[1:]]) for lines in files]


def _qwen3_top6(read: ReadLines) -> list[np.ndarray]:
    lines = read("docs/bench-data/2026-07-15-route-trace/qwen.route.csv")
    rows = csv.DictReader(line for line in lines if not line.startswith("#"))
    return [np.array([int(row["expert"]) for row in rows if row["phase"] == "1"]).reshape(-1, 48, 6)]


class Source(NamedTuple):
    repository: str  # on GitHub
    commit: str
    experts: int
    sequences: Callable[[ReadLines], list[np.ndarray]]


_NVMOE = "BrianBoitano/nvmoe", "f895ad371f7ca403e43bf12c338fbb68cb020b72"
_GROUPED_NF4_GEMM = "pjordanandrsn/grouped-nf4-gemm", "36b8cca430855b16d321cfc8b951927a240adc64"
_BIG_MOE_ON_EDGE = "Helldez/BigMoeOnEdge", "2d4f2b11db128cbe32da738ce114c0479542f458"
SOURCES = {
    "gpt-oss-120b": Source(*_NVMOE, 128, _gpt_oss_120b),
    "olmoe-1b-7b": Source(*_NVMOE, 64, _olmoe),
    "gpt-oss-20b": Source(*_GROUPED_NF4_GEMM, 32, _gpt_oss_20b),
    "qwen3-30b-a3b-top6": Source(*_BIG_MOE_ON_EDGE, 128, _qwen3_top6),
}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SOURCES)
    parser.add_argument("clone", type=Path, help="a git clone of the trace's repository")
    parser.add_argument("folder", type=Path, help="where NAME.npz is written")
    args = parser.parse_args(argv)
    source = SOURCES[args.name]

    def read(path: str) -> list[str]:
        command = ["git", "-C", args.clone, "show", f"{source.commit}:{path}"]
        shown = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if shown.returncode:
            parser.error(f"{args.clone} must be a full clone of https://github.com/{source.repository}")
        return shown.stdout.splitlines()

    trace = trace_of(source.sequences(read), source.experts)
    args.folder.mkdir(parents=True, exist_ok=True)
    save_trace(args.folder / f"{args.name}.npz", trace)
