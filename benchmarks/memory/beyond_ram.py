"""Measures speed and peak RSS in the cpu backend, with all experts in RAM and with --host-memory below the weights.

Each case runs in a new process. It answers a question, and then a prompt that nearly fills a context of 2,048 tokens.
Reads pass through the system's file cache, which RSS does not count. In a "cold" case the checkpoint is dropped from
that cache continually, as on a machine that really lacks the memory.
"""

import argparse
import hashlib
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import closing
from itertools import cycle, islice

import psutil

from benchmarks.common import Figures, drop_from_file_cache
from benchmarks.speed.engines import Answer
from stoker.bench.protocol import Bench
from stoker.checkpoint.locate import Location
from stoker.experts.disk.worker import DiskExperts, RamCounts
from stoker.hardware.memory import peak_host_bytes
from stoker.options import Options
from stoker.planning.preview import preview

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "Explain how a hash table works, and when it is slow."
NEW_TOKENS, LONG_PROMPT_TOKENS = 64, 2000
DROP_SECONDS = 0.05  # between two drops from the file cache


def run_case(model: str, host_memory: int | None) -> Figures:
    options = Options(device="cpu", moe_backend="cpu", host_memory=host_memory)
    with closing(Bench(model, options, count_misses=False)) as bench:
        engine, disk = bench.engine, bench.engine.backend.host
        prompt = engine.tokenizer.encode_chat([{"role": "user", "content": QUESTION}], engine.plan.max_model_len)
        counts: list[RamCounts] = []

        def read_counts() -> None:
            counts.append(disk.counts() if isinstance(disk, DiskExperts) else RamCounts(0, 0))

        answer = Answer(bench, prompt, NEW_TOKENS, on_token=read_counts)
        tokens = answer.wait().token_ids
        long_answer = Answer(bench, list(islice(cycle(tokens + prompt), LONG_PROMPT_TOKENS)), 1)
        tokens += long_answer.wait().token_ids
    return {
        "ram_slots": engine.plan.ram_slots,
        "peak_gib": round(peak_host_bytes() / 2**30, 3),
        "tok_s": round((NEW_TOKENS - 1) / (answer.stamps[-1] - answer.stamps[0]), 1),
        "miss_rate": round((counts[-1].missing - counts[0].missing) / max(1, counts[-1].active - counts[0].active), 3),
        "long_prompt_s": round(long_answer.stamps[0], 1),
        "from_disk_gib": round(psutil.Process().io_counters().read_bytes / 2**30, 1),
        "answer": hashlib.sha256(repr(tokens).encode()).hexdigest()[:8],
    }


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument(
        "--shares", type=float, nargs="+", default=[0.5, 0.9], help="--host-memory, as shares of the weights"
    )
    args = parser.parse_args(argv)
    sizes = preview(args.model, Options(device="cpu")).sizes
    weight_bytes = sizes.dense_bytes + sizes.table_bytes + sizes.expert_bytes
    files = Location.find(args.model).weight_files()
    cases = [(int(share * weight_bytes), cold) for cold in (False, True) for share in args.shares]
    for host_memory, cold in [(None, False), *cases]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            result = pool.submit(run_case, args.model, host_memory)
            while cold and not wait([result], DROP_SECONDS).done:
                drop_from_file_cache(files)
            case = {"host_memory_gib": host_memory and round(host_memory / 2**30, 3), "cold": cold}
            print(json.dumps(case | result.result()), flush=True)
