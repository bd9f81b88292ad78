"""Times FreeToken 0.1.2 on workload A or B, with random weights and replayed routing. It prints lines of JSON.

It needs a GPU and the packages that docs/benchmarks.md lists, and it does not import Stoker.
"""

import argparse
import json
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch


def write_model_folder(config: Path, folder: str) -> None:
    """Puts the config beside a tokenizer of one word. Prompts are token ids, so no real tokenizer is needed."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    shutil.copy(config, f"{folder}/config.json")
    words = Tokenizer(models.WordLevel({"x": 0}, unk_token="x"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="x", chat_template="x").save_pretrained(folder)


def report(**figures: object) -> None:
    print("\n" + json.dumps(figures), flush=True)  # FreeToken's progress bars may have left a line open


def measure(args: argparse.Namespace, folder: str) -> None:
    from benchmarks.peers.freetoken_replay import MAX_BATCH, Replay, patch_freetoken

    trace = np.load(args.trace)
    replay, (length, layers, _) = Replay(trace["experts"]), trace["experts"].shape
    patch_freetoken(replay, args.hybrid)
    # These come after the patch, so that no module of FreeToken binds a function that it replaces.
    from freetoken.core import SamplingParams
    from freetoken.llm import LLM

    llm = LLM(
        folder,
        use_dummy_weight=True,
        attention_backend="triton",
        moe_backend="hybrid" if args.hybrid else "offload",
        moe_cpu_threads=args.threads if args.hybrid else 0,
        moe_cache_size=int(args.rate * layers * trace["num_experts"]),
        moe_prefill_hit_d2d=True,
        moe_collect_stats=not args.hybrid,  # offload counts inside its LRU kernel, but hybrid would add launches
        max_running_req=MAX_BATCH,
        cuda_graph_bs=[1, MAX_BATCH],
        cuda_graph_max_bs=MAX_BATCH,
        num_token_override=32768,
        max_seq_len_override=16384,
    )
    report(startup_s=round(time.time() - psutil.Process().create_time(), 1), gpu=torch.cuda.get_device_name())
    cache, send, rng = llm.engine.moe_offload_cache, llm.offline_send_result, np.random.default_rng(0)

    def generate(batch: int, prompt_tokens: int, tokens: int, *, start: int = 0, untimed: int = 0) -> list[float]:
        """Returns the seconds until each step's tokens, without the `untimed` steps that only warm the cache."""
        stamps: list[float] = []

        def stamp_and_send(replies: list[Any]) -> None:
            if any(hasattr(reply, "next_token") for reply in replies):
                stamps.append(time.perf_counter() - began)
                if len(stamps) == untimed:
                    cache.reset_stats()
            send(replies)

        llm.offline_send_result = llm.send_result = stamp_and_send
        replay.seek(start)
        prompts = rng.integers(100, 40000, (batch, prompt_tokens)).tolist()
        began = time.perf_counter()
        llm.generate(prompts, SamplingParams(max_tokens=tokens, ignore_eos=True))
        return stamps[untimed:]

    report(first_request_s=round(generate(1, 128, 8)[-1], 1))
    for batch, tokens in ((1, min(768, length - 8)), (MAX_BATCH, min(192, length // MAX_BATCH - 2))):
        speeds, miss_rates = [], []
        for _ in range(args.repeats):
            stamps = generate(batch, 128, tokens, untimed=tokens // 4)
            speeds.append(round(batch * (len(stamps) - 1) / (stamps[-1] - stamps[0]), 1))
            miss_rates.append(None if args.hybrid else round(cache.decode_miss_stats()["miss_rate"], 4))
        report(batch=batch, tok_s=speeds, miss_rate=miss_rates)
    for tokens in (128, 1024, 8000):
        generate(1, tokens, 2)  # compiles the kernels for this length
        seconds = [generate(1, tokens, 2, start=length // 2)[0] for _ in range(args.repeats)]
        report(prompt=tokens, ttft_ms=[round(1000 * run) for run in seconds])
    shutil.rmtree(folder)
    os._exit(0)  # unpinning tens of GB would take longer than the whole run


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--rate", type=float, required=True, help="the share of the experts that the GPU caches")
    parser.add_argument("--hybrid", type=float, help="run in hybrid mode, and fetch this share of the misses")
    parser.add_argument("--threads", type=int, default=14, help="CPU threads in hybrid mode; 0 lets FreeToken choose")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each measurement; all are printed")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        write_model_folder(args.config, folder)
        measure(args, folder)
