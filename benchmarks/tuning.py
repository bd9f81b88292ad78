"""Every figure of docs/tuning.md, as one JSON line each, and the tables to ship.

    python benchmarks/tuning.py CONFIGS TABLES [CASE ...]

CONFIGS holds OLMoE-1B-7B-0924.json, Mixtral-8x7B-v0.1.json, Qwen3.6-35B-A3B-NVFP4.json (A) and gpt-oss-120b.json (B).
Tables are written to TABLES, from where they can be copied to src/stoker/kernels/tuned/. The three cases after olmoe
read its table there. Each case has a process of its own. One that fails or runs out of time gives a line with "error",
and the others still run.
"""

import argparse
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress

from case_parser import CaseParser

CASES = {  # with the seconds that each may take, beyond --time-limit if that applies
    "olmoe": (330, "the full search from an empty compiler cache: its time, its gains, and whether its curve rises"),
    "rivals": (90, "OLMoE's tuned kernels against the heuristic, vLLM's default rule and torch._grouped_mm"),
    "end-to-end": (240, "32 prompts x 64 tokens with each of the first three, and their log-likelihoods"),
    "exhaustive": (300, "OLMoE's winners against the best of the whole pruned space, at a small and a large size"),
    "a": (90, "the table for workload A"),
    "b": (90, "the table for workload B"),
    "flash-next": (90, "the table for Qwen3.8-Flash-Next in NVFP4"),
    "olmoe-tp2": (60, "the table for half of OLMoE's width"),
    "granite": (60, "the table for Granite 3B"),
    "mixtral": (90, "the table for Mixtral"),
}
_LIMITED = ("a", "b", "flash-next", "olmoe-tp2", "granite", "mixtral")


def parse_arguments() -> argparse.Namespace:
    parser = CaseParser(__doc__, CASES, "configs", "tables")
    parser.add_argument("--threads", type=int, help="that compile, or on the CPU compute")
    parser.add_argument("--time-limit", type=float, default=90, help="seconds for each table but OLMoE's")
    arguments = parser.parse()
    if arguments.shrink < 1 or not arguments.time_limit > 0:
        parser.error("--shrink and --time-limit must be above zero")
    return arguments


def report(name: str, began: float, result: dict[str, object]) -> None:
    print(json.dumps({"case": name, **result, "at_s": round(time.time() - began, 1)}), flush=True)


def work(arguments: argparse.Namespace, name: str, began: float) -> None:
    from tuning_cases import run_case  # only the process that measures imports torch

    try:
        for result in run_case(name, arguments):
            report(name, began, result)
    except Exception as error:
        traceback.print_exc()
        report(name, began, {"error": repr(error)})
        sys.exit(1)


def supervise(arguments: argparse.Namespace, name: str, began: float) -> bool:
    """Whether the case ended well."""
    worker = multiprocessing.get_context("spawn").Process(target=work, args=(arguments, name, began))
    worker.start()
    try:
        worker.join(arguments.patience * (CASES[name][0] + arguments.time_limit * (name in _LIMITED)))
        if worker.exitcode is None:
            report(name, began, {"error": "It ran out of time. --patience allows more."})
        elif worker.exitcode < 0:
            report(name, began, {"error": "Its process ended."})
        return worker.exitcode == 0
    finally:
        worker.kill()
        worker.join()


def main() -> None:
    arguments, began, passed = parse_arguments(), time.time(), [False]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the worker ends too
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, suppress(KeyboardInterrupt):
        os.environ.update(STOKER_CACHE_DIR=folder, TRITON_CACHE_DIR=f"{folder}/triton")
        passed = [supervise(arguments, name, began) for name in arguments.cases or CASES]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
