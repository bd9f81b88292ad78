"""Drives an engine through Triton's compiler for a GPU that is not here. No kernel runs.

Arguments: a compute capability, a model folder and a KV type. Prints as JSON each kernel's shared memory, and the
kernels that requests needed and start-up had not compiled.
"""

import json
import random
import sys
from types import SimpleNamespace

import torch
import triton
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from stoker import Sampling
from stoker.engine import build
from stoker.engine.options import Options
from stoker.engine.request import Request
from stoker.kernels import gpu


def main(capability, model, kv_dtype="auto"):
    target, run, compiled = GPUTarget("cuda", int(capability), 32), JITFunction.run, {}
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)

    def compile_only(self, *arguments, warmup, **keywords):
        kernel = run(self, *arguments, warmup=True, **keywords)
        compiled[kernel.hash] = kernel
        return SimpleNamespace(run=None)

    JITFunction.run = compile_only
    build.kernels_for = lambda device, threads: gpu.GpuKernels(device)
    options = Options(
        device="cpu",
        moe_backend="hybrid",
        moe_overlap=False,
        random_weights=True,
        cuda_graph_max_bs=0,
        max_step_tokens=3000,
        max_running_requests=6,
        kv_cache_dtype=kv_dtype,
        kv_host_memory="64MiB",
    )
    config = AutoConfig.from_pretrained(model)
    trace = torch.zeros(4, config.num_hidden_layers, config.num_experts_per_tok)
    engine = build.build_engine(model, options, trace=trace, count_misses=True)
    at_start, rng = set(compiled), random.Random(0)
    for count in [1] * 30 + [2, 3, 4, 5, 6, 7] * 3:
        for _ in range(count):
            length = round(2 ** rng.uniform(0, 12))
            sampling = Sampling(max_tokens=rng.randint(1, 4), temperature=0, prompt_logprobs=0 if length < 99 else None)
            request = Request([length] * length, sampling, 8192, engine.tokenizer)
            request.deliver = lambda piece: None
            engine.scheduler.add(request)
        while engine.busy:
            engine.step()
    by_size = sorted(compiled.values(), key=lambda kernel: kernel.metadata.shared)
    late = [kernel.name for key, kernel in compiled.items() if key not in at_start]
    print(json.dumps({"shared": {kernel.name: kernel.metadata.shared for kernel in by_size}, "late": late}))


if __name__ == "__main__":
    main(*sys.argv[1:])
