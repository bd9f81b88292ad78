"""Every speed figure of docs/performance.md that needs a GPU, as one JSON line each.

    python benchmarks/speed.py CONFIGS TRACES [CASE ...]

CONFIGS holds Qwen3.6-35B-A3B-NVFP4.json (A), gpt-oss-120b.json (B), Ornith-1.5-35B-A3B.json and those that
speed_large.py names. TRACES holds qwen3.6-35b-a3b.synthetic.npz and gpt-oss-120b.npz. Cases run in the order given, in
one process, and neighbours with the same engine share it. One that fails or runs out of time gives a line with "error",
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
from contextlib import suppress
from multiprocessing.connection import Connection

from case_parser import CaseParser

CASES = {  # with the seconds that each may take, the start of its engine included
    "a": (120, "workload A by the protocol, with each step's parts and the plan's estimate"),
    "context": (60, "A after 32,000 tokens, against A after 128"),
    "link": (45, "the fetch kernel against a memcpy from pinned memory"),
    "split": (60, "A's measured split against fixed fetch caps, on all threads"),
    "split-4": (60, "the same on 4 threads"),
    "split-2": (60, "the same on 2 threads"),
    "prefetch": (90, "A with its own routing over random tokens, with and without prefetch by router"),
    "prefetch-75": (90, "the same with 75% cached, where random routing misses as often as A's trace does"),
    "resident": (60, "A with every expert on the GPU"),
    "cached": (60, "A in hybrid, with a slot for every expert"),
    "serving": (100, "A through HTTP: one stream, then eight beside a 100,000-token prompt"),
    "saved": (150, "A's first token from each tier of saved context, a conversation's bytes, and the cost of saving"),
    "resize": (90, "A on 8 GiB, with a cache that borrows from the KV pool and with one that does not"),
    "no-gpu": (60, "A on the CPU alone"),
    "laptop": (90, "Ornith-1.5 in IQ3_S with A's trace, 7 GiB and six AVX2 threads"),
    "laptop-unpinned": (60, "the same, with a driver that pins no expert"),
    "flash-next": (240, "Qwen3.8-Flash-Next with 8,984 slots and 6% misses, against its limit. It needs 116 GiB"),
    "long": (300, "the same, with a prompt of 262,000 tokens in its FP8 pool"),
    "glm": (150, "GLM-4.7-Flash in BF16 with 25% cached and 20% misses, against its limit"),
    "gemma": (120, "Gemma 4 in NVFP4, likewise"),
    "v4": (180, "the first 16 layers of DeepSeek-V4-Flash, likewise"),
    "v3": (180, "the first 8 layers of DeepSeek-V3, 5 of them with experts, likewise"),
    "b": (180, "workload B, as A. It is last because freeing its 60 GiB is slow"),
}
_IMPORT_SECONDS = 120


def parse_arguments() -> argparse.Namespace:
    parser = CaseParser(__doc__, CASES, "configs", "traces")
    parser.add_argument("--threads", type=int, help="most CPU threads; default: the engine's own choice beside a GPU")
    parser.add_argument("--repeats", type=int, default=3, help="of the protocol's runs")
    arguments = parser.parse()
    if min(arguments.repeats, arguments.shrink) < 1:
        parser.error("--repeats and --shrink must be 1 or more")
    return arguments


def work(arguments: argparse.Namespace, names: list[str], pipe: Connection) -> None:
    """Sends each result, and None when it is ready for a case."""
    from speed_cases import run_cases  # only the process that measures imports torch

    run_cases(arguments, names, pipe.send)
    sys.stderr.flush()
    os._exit(0)  # the system frees pinned memory faster than the driver does


def supervise(arguments: argparse.Namespace, names: list[str], began: float) -> tuple[list[str], bool]:
    """Runs cases in one process until it ends or hangs. Returns those that are left, and whether any failed."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    worker = multiprocessing.get_context("spawn").Process(target=work, args=(arguments, names, theirs))
    worker.start()
    theirs.close()
    started, failed, deadline = 0, False, time.monotonic() + _IMPORT_SECONDS

    def report(result: dict[str, object]) -> None:
        line = {"case": names[max(0, started - 1)], **result, "at_s": round(time.monotonic() - began, 1)}
        print(json.dumps(line), flush=True)

    try:
        while ours.poll(max(0.0, deadline - time.monotonic())):
            if (result := ours.recv()) is not None:
                failed |= "error" in result
                report(result)
            elif started == len(names):
                return [], failed
            else:
                deadline = time.monotonic() + arguments.patience * CASES[names[started]][0]
                started += 1
        report({"error": "It ran out of time. --patience allows more."})
    except EOFError:
        report({"error": "Its process ended."})
    finally:
        worker.kill()
        worker.join()
    return names[started:] if started else [], True


def main() -> None:
    arguments, began, any_failed = parse_arguments(), time.monotonic(), False
    names = arguments.cases or list(CASES)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the worker ends too
    with tempfile.TemporaryDirectory() as folder, suppress(KeyboardInterrupt):
        os.environ["STOKER_CACHE_DIR"] = folder  # ceilings come from this run
        while names:
            names, failed = supervise(arguments, names, began)
            any_failed |= failed
    sys.exit(any_failed or bool(names))


if __name__ == "__main__":
    main()
