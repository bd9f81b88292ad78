"""The engines that speed.py measures. One exists at a time."""

import argparse
import gc
import json
import mmap
import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from torch import Tensor

from benchmarks.workloads.synthetic import trace_with_miss_rate
from stoker.bench.protocol import Bench
from stoker.checkpoint.locate import read_json
from stoker.experts.trace import Trace, read_trace
from stoker.hardware.cores import default_threads
from stoker.hardware.device import Device
from stoker.hardware.machine import Machine
from stoker.hardware.memory import host_bytes
from stoker.options import Options
from stoker.planning.describe import describe

Result = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    config: str
    trace: str | None  # or else a synthetic one with this `miss_rate`
    options: Options
    isa: str | None = None
    pinned: bool = True
    replays: bool = True
    miss_rate: float = 0.0
    layers: int | None = None  # that a model is cut to

    def but(self, **options: Any) -> "Workload":
        return replace(self, options=replace(self.options, **options))


_COMMON = Options(random_weights=True, num_tokens=32768, max_running_requests=8)
A = Workload("Qwen3.6-35B-A3B-NVFP4.json", "qwen3.6-35b-a3b.synthetic.npz", replace(_COMMON, moe_cache_rate=0.2214))
B = Workload("gpt-oss-120b.json", "gpt-oss-120b.npz", replace(_COMMON, moe_cache_rate=0.25))
LAPTOP = Workload(
    "Ornith-1.5-35B-A3B.json",
    A.trace,
    replace(_COMMON, random_format="iq3_s", gpu_memory="7GiB", moe_cpu_threads=6, max_running_requests=None),
    isa="avx2",
)


class Engines:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.repeats: int = arguments.repeats
        self.shrink: int = arguments.shrink
        self.device = Device(arguments.device)
        self.machine = Machine.here(self.device)
        self._arguments = arguments
        self._threads = arguments.threads or default_threads(beside_gpu=True)
        self._open: tuple[Workload, Bench] | None = None

    def tokens(self, count: int) -> int:
        return max(4, count // self.shrink)

    def start(self, workload: Workload) -> Bench:
        """The one that is open, if it is the same."""
        if self._open and self._open[0] == workload:
            return self._open[1]
        self.close()
        config, options = self._arguments.configs / workload.config, self._options(workload.options)
        if not config.is_file():  # the engine would take it for a model on the hub
            raise FileNotFoundError(config)
        with ExitStack() as stack:
            if workload.layers:
                fields, config = read_json(config), Path(stack.enter_context(TemporaryDirectory())) / config.name
                layers = min(workload.layers, fields["num_hidden_layers"])
                config.write_text(json.dumps(fields | {"num_hidden_layers": layers}))
            trace = self._trace(workload, config, options)
            if workload.isa:
                stack.enter_context(patch.dict(os.environ, STOKER_CPU_ISA=workload.isa))
            if not workload.pinned:
                stack.enter_context(patch("stoker.startup.backends.partly_pinned_bytes", _pin_nothing))
            self._open = (
                workload,
                Bench(str(config), options, trace if workload.replays else None),
            )
        return self._open[1]

    def close(self) -> None:
        if self._open:
            self._open[1].close()
        self._open = None
        gc.collect()

    def _trace(self, workload: Workload, config: Path, options: Options) -> Trace:
        if workload.trace:
            return read_trace(self._arguments.traces / workload.trace)
        layers = describe(str(config), options, Device("cpu")).weights.expert_layers
        experts = len(layers[0].experts)
        slots = options.moe_cache_size or round((options.moe_cache_rate or 0) * len(layers) * experts)
        return trace_with_miss_rate(len(layers), experts, layers[0].top_k, slots, workload.miss_rate)

    def _options(self, asked: Options) -> Options:
        threads = min(asked.moe_cpu_threads or self._threads, self._threads)
        if asked.device == "cpu":
            return replace(asked, moe_cpu_threads=threads)
        stands_in = not self.device.is_gpu and asked.moe_backend == "auto"
        backend = "hybrid" if stands_in else asked.moe_backend
        return replace(asked, device=self._arguments.device, moe_backend=backend, moe_cpu_threads=threads)


def _pin_nothing(count: int, *_: object) -> tuple[Tensor, int]:
    memory = host_bytes(count)
    memory[:: mmap.PAGESIZE] = 0  # as an attempt to pin it would
    return memory, 0
