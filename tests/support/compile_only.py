"""Drives an engine through Triton's compiler for a GPU that is not here. No kernel runs.

Arguments: an architecture such as sm_86 or gfx942, a model folder, a KV type, and "all" or "largest". Prints as JSON
each kernel's shared memory, the kernels that requests needed and start-up had not compiled, and the products' tiles.
"largest" compiles only the variants of a kernel with the largest tiles, and serves no request.
"""

import json
import math
import random
import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from stoker import Sampling
from stoker.engine.request import Request
from stoker.hardware.device import Device
from stoker.kernels import gpu
from stoker.options import Options
from stoker.planning.describe import describe
from stoker.startup import build, load


def target_of(architecture):
    if architecture.startswith("sm_"):
        return GPUTarget("cuda", int(architecture[3:]), 32)
    return GPUTarget("hip", architecture, 64 if architecture.startswith("gfx9") else 32)


def named(launch):
    return dict(zip(launch.function.arg_names, launch.arguments, strict=False)) | dict(launch.options)


def largest(launches):
    """Returns the largest launch of each kernel and KV shape, and of each matmul format, gated or not."""

    def kind(launch):
        spec = named(launch).get("SPEC")
        return (
            launch.function,
            named(launch).get("KV"),
            spec and (spec.view.codes.kind, spec.up is None, not spec.stack),
        )

    def size(launch):
        keys = named(launch)
        if "GROUP_M" in keys:
            rows = keys["BLOCK_N"] * (1 if keys["SPEC"].up is None else 2)
            return (rows + keys["BLOCK_M"]) * keys["BLOCK_K"] * (keys["num_stages"] - 1)
        return math.prod(value for key, value in keys.items() if key.startswith("BLOCK"))

    return list({kind(launch): launch for launch in sorted(launches, key=size)}.values())


def serve(engine):
    rng = random.Random(0)
    for count in [1] * 30 + [2, 3, 4, 5, 6, 7] * 3:
        for _ in range(count):
            length = round(2 ** rng.uniform(0, 12))
            sampling = Sampling(max_tokens=rng.randint(1, 4), temperature=0, prompt_logprobs=0 if length < 99 else None)
            request = Request([length] * length, sampling, 8192, engine.tokenizer)
            request.deliver = lambda piece: None
            engine.scheduler.add(request)
        while engine.busy:
            engine.step()


def main(architecture, model, kv_dtype="auto", variants="all"):
    run, rehearse, compiled, tiles = JITFunction.run, gpu.launch.rehearse, {}, set()
    gpu.ahead.aim_at(target_of(architecture))

    def compile_only(self, *arguments, warmup, **keywords):
        kernel = run(self, *arguments, warmup=True, **keywords)
        compiled[kernel.hash] = kernel
        if not warmup and "SPEC" in self.arg_names:
            keys = dict(zip(self.arg_names, arguments, strict=True))
            tiles.add((keys.get("BLOCK_M", 1), keys["BLOCK_N"], keys["BLOCK_K"], keys.get("GROUP_M", 1)))
        return SimpleNamespace(run=None)

    JITFunction.run = compile_only
    if variants == "largest":
        gpu.launch.rehearse = lambda rehearsal: largest(rehearse(rehearsal))
    Device.has_clock = architecture.startswith("sm_")
    load.kernels_for = lambda device, threads: gpu.GpuKernels(device)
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
    layers = describe(model, options, Device("cpu")).weights.expert_layers
    trace = torch.zeros(4, len(layers), layers[0].top_k)
    engine = build.build_engine(model, options, trace=trace, count_misses=True)
    at_start = set(compiled)
    if variants == "all":
        serve(engine)
    by_size = sorted(compiled.values(), key=lambda kernel: kernel.metadata.shared)
    shared = {kernel.name: kernel.metadata.shared for kernel in by_size}
    late = [kernel.name for key, kernel in compiled.items() if key not in at_start]
    print(json.dumps({"shared": shared, "late": late, "tiles": sorted(tiles)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
