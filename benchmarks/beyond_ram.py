"""Speed and peak RSS in the cpu backend, with all experts in RAM and with --host-memory at a share of the weights.

Each case is a process of its own. It answers a question, and then a prompt that nearly fills a context of 2,048 tokens.
Reads pass through the system's file cache, which RSS does not count. In a "cold" case the checkpoint is dropped from
that cache all the while, as on a machine that really lacks the memory.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

import psutil

from stoker import LLM, Sampling
from stoker.checkpoint.locate import Location
from stoker.experts.disk.worker import DiskExperts, RamCounts
from stoker.hardware.memory import peak_host_bytes
from stoker.options import Options
from stoker.planning.preview import preview

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "Explain how a hash table works, and when it is slow."
NEW_TOKENS, LONG_PROMPT_TOKENS = 64, 2000
DROP_SECONDS = 0.05


def run_case(model: str, host_memory: int | None) -> dict[str, object]:
    with LLM(model, device="cpu", moe_backend="cpu", host_memory=host_memory) as llm:
        engine = llm._loop._engine
        assert engine is not None
        disk, times, counts, tokens = engine.host_experts, [], [], []
        prompt = llm.tokenize([{"role": "user", "content": QUESTION}])
        for piece in llm.stream(prompt, Sampling(max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True)):
            times.append(time.perf_counter())
            counts.append(disk.counts() if isinstance(disk, DiskExperts) else RamCounts(0, 0))
            tokens += piece.token_ids
        long, began = ((tokens + prompt) * LONG_PROMPT_TOKENS)[:LONG_PROMPT_TOKENS], time.perf_counter()
        tokens += llm.generate([long], Sampling(max_tokens=1, temperature=0))[0].token_ids
        long_seconds = time.perf_counter() - began
    return {
        "ram_slots": engine.plan.ram_slots,
        "peak_gib": round(peak_host_bytes() / 2**30, 3),
        "tok_s": round((len(times) - 1) / (times[-1] - times[0]), 1),
        "miss_rate": round((counts[-1].missing - counts[0].missing) / max(1, counts[-1].active - counts[0].active), 3),
        "long_prompt_s": round(long_seconds, 1),
        "from_disk_gib": round(psutil.Process().io_counters().read_bytes / 2**30, 1),
        "answer": hashlib.sha256(repr(tokens).encode()).hexdigest()[:8],
    }


def drop_from_file_cache(files: Sequence[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--shares", type=float, nargs="+", default=[0.5, 0.9], help="of the weights")
    args = parser.parse_args()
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


if __name__ == "__main__":
    main()
