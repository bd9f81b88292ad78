"""Compares the peaks of GPU and host memory with the plan under the heaviest requests, and times the start.

The weights are random. GPU memory is the driver's count, so it needs an NVIDIA GPU that nothing else is using.
"""

import argparse
import random
import subprocess
import time

import psutil

from stoker import LLM, Sampling
from stoker.hardware.memory import peak_host_bytes
from stoker.options import Options
from stoker.planning.budget import gib
from stoker.planning.preview import preview

QUERY_USED_MIB = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]


def random_prompt(tokens: int) -> list[int]:
    return random.choices(range(10000), k=tokens)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="a model's config.json")
    parser.add_argument("--gpu-memory", default="8GiB")
    parser.add_argument("--num-tokens", type=int, default=32768)
    parser.add_argument("--prompt-tokens", type=int, default=30000)
    parser.add_argument("--random-format")
    settings = vars(parser.parse_args(argv))
    config, tokens = settings.pop("config"), settings.pop("prompt_tokens")

    idle = int(subprocess.check_output(QUERY_USED_MIB))
    watcher = subprocess.Popen([*QUERY_USED_MIB, "--loop-ms=20"], stdout=subprocess.PIPE)
    try:
        with LLM(config, random_weights=True, **settings) as llm:
            print(f"Ready {time.time() - psutil.Process().create_time():.1f} s after the process began")
            began = time.perf_counter()
            llm.generate([random_prompt(tokens)], Sampling(max_tokens=1))
            print(f"First token of a {tokens}-token prompt: {time.perf_counter() - began:.2f} s")
            costly = Sampling(max_tokens=64, top_p=0.9, presence_penalty=1, logprobs=20, prompt_logprobs=20)
            llm.generate([random_prompt(tokens // parts) for parts in (97, 5, 31, 7, 3, 211, 13, 11)], costly)
    finally:
        watcher.terminate()
    peak = max(map(int, watcher.communicate()[0].split())) - idle << 20
    plan = preview(config, Options(random_weights=True, **settings)).plan
    assert plan.gpu
    print(f"GPU: peak {gib(peak)}, planned {gib(plan.gpu.used_bytes)}, {plan.expert_slots} expert slots")
    print(f"Host: peak {gib(peak_host_bytes())}, planned {gib(plan.host.used_bytes)}, weights {gib(plan.weight_bytes)}")
