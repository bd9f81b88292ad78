"""The time to start, and the peak of GPU memory by the driver's count against the plan, under the heaviest requests.

    python benchmarks/gpu_memory.py CONFIG --gpu-memory 8GiB --num-tokens 32768 --prompt-tokens 30000

Weights are random. It needs an NVIDIA GPU that nothing else is using.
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

USED_MIB = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]


def prompt(tokens: int) -> list[int]:
    return random.choices(range(10000), k=tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--gpu-memory", default="8GiB")
    parser.add_argument("--num-tokens", type=int, default=32768)
    parser.add_argument("--prompt-tokens", type=int, default=30000)
    parser.add_argument("--random-format")
    settings = vars(parser.parse_args())
    config, tokens = settings.pop("config"), settings.pop("prompt_tokens")

    idle = int(subprocess.check_output(USED_MIB))
    watcher = subprocess.Popen([*USED_MIB, "--loop-ms=20"], stdout=subprocess.PIPE)
    try:
        with LLM(config, random_weights=True, **settings) as llm:
            print(f"Ready {time.time() - psutil.Process().create_time():.1f} s after the process began")
            began = time.perf_counter()
            llm.generate([prompt(tokens)], Sampling(max_tokens=1))
            print(f"First token of a {tokens}-token prompt: {time.perf_counter() - began:.2f} s")
            costly = Sampling(max_tokens=64, top_p=0.9, presence_penalty=1, logprobs=20, prompt_logprobs=20)
            llm.generate([prompt(tokens // parts) for parts in (97, 5, 31, 7, 3, 211, 13, 11)], costly)
    finally:
        watcher.terminate()
    peak = max(map(int, watcher.communicate()[0].split())) - idle << 20
    plan = preview(config, Options(random_weights=True, **settings)).plan
    assert plan.gpu
    print(f"GPU: peak {gib(peak)}, planned {gib(plan.gpu.used_bytes)}, {plan.expert_slots} expert slots")
    print(f"Host: peak {gib(peak_host_bytes())}, planned {gib(plan.host.used_bytes)}, weights {gib(plan.weight_bytes)}")


if __name__ == "__main__":
    main()
