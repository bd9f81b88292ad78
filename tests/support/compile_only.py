"""Drives an engine through Triton's compiler for a GPU that is not here. No kernel runs.

Arguments: a compute capability and a model folder. Prints each kernel's name and its shared memory, as JSON.
"""

import json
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


def main(capability, model):
    target, run, shared = GPUTarget("cuda", int(capability), 32), JITFunction.run, {}
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)

    def compile_only(self, *arguments, warmup, **keywords):
        kernel = run(self, *arguments, warmup=True, **keywords)
        shared[kernel.name] = max(shared.get(kernel.name, 0), kernel.metadata.shared)

    JITFunction.run = compile_only
    build.kernels_for = lambda device, threads: gpu.GpuKernels(device)
    options = Options(
        device="cpu",
        moe_backend="hybrid",
        moe_overlap=False,
        random_weights=True,
        cuda_graph_max_bs=0,
        max_step_tokens=4096,
    )
    config = AutoConfig.from_pretrained(model)
    trace = torch.zeros(4, config.num_hidden_layers, config.num_experts_per_tok)
    engine = build.build_engine(model, options, trace=trace, count_misses=True)
    for lengths in ([1], [1] * 8, [128], [1024], [4096]):
        for length in lengths:
            request = Request([length] * length, Sampling(max_tokens=1, temperature=0), 8192, engine.tokenizer)
            request.deliver = lambda piece: None
            engine.scheduler.add(request)
        while engine.busy:
            engine.step()
    print(json.dumps(shared))


if __name__ == "__main__":
    main(*sys.argv[1:])
