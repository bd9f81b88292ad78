"""The workloads of `python -m benchmarks speed`, and how to start an engine for one and send it a request."""

import gc
import json
import os
import queue
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from benchmarks.workloads import inputs
from benchmarks.workloads.synthetic import trace_with_miss_rate
from stoker import EngineError, Output, Sampling
from stoker.bench.protocol import Bench
from stoker.engine.request import Request
from stoker.engine.step import BenchControls
from stoker.experts.trace import Trace, read_trace
from stoker.hardware.cores import default_threads
from stoker.hardware.device import Device
from stoker.hardware.machine import Machine
from stoker.options import Options
from stoker.output import join
from stoker.planning.describe import describe


@dataclass(frozen=True)
class Workload:
    """A model with random weights. With neither a `trace` nor a `miss_rate`, it keeps its own routing."""

    config: str  # a file in the folder of inputs
    options: Options
    trace: str | None = None  # a file in the same folder, to replay
    miss_rate: float | None = None  # to fit a synthetic trace to
    fitted_slots: int | None = None  # the cache size at which it has that rate, if not this workload's own
    layers: int | None = None  # only this many of the model's layers are built
    cpu_isa: str | None = None
    accept: Sequence[float] = ()  # these two are as in `Bench`
    is_scripted: bool = False

    def with_options(self, **options: Any) -> "Workload":
        return replace(self, options=replace(self.options, **options))


COMMON_OPTIONS = Options(random_weights=True, num_tokens=32768, max_running_requests=8, moe_cache_rate=0.25)
A = Workload(inputs.A_CONFIG, replace(COMMON_OPTIONS, moe_cache_rate=0.2214), inputs.A_TRACE)
B = Workload(inputs.B_CONFIG, COMMON_OPTIONS, inputs.B_TRACE)


class Session:
    """Holds the command line's settings, and starts engines with them."""

    def __init__(self, folder: Path, device: str, threads: int | None, repeats: int, shrink: int) -> None:
        self.repeats, self.shrink = repeats, shrink
        self.device = Device(device)
        self.machine = Machine.here(self.device)  # read before any engine takes memory
        self.folder, self._device_name = folder, device
        self._threads = threads or default_threads(beside_gpu=True)

    def tokens(self, count: int) -> int:
        """Applies --shrink to a token count."""
        return max(4, count // self.shrink)

    @contextmanager
    def start(self, workload: Workload, *, count_misses: bool = True) -> Iterator[Bench]:
        gc.collect()  # frees the previous engine's memory
        config, options = inputs.existing_input(self.folder, workload.config), self.options_of(workload)
        variables = {"STOKER_CPU_ISA": workload.cpu_isa} if workload.cpu_isa else {}
        with TemporaryDirectory() as folder, patch.dict(os.environ, variables):
            if workload.layers:
                fields, config = json.loads(config.read_text()), Path(folder) / config.name
                layers = min(workload.layers, fields["num_hidden_layers"])
                config.write_text(json.dumps(fields | {"num_hidden_layers": layers}))
            trace = self._trace(workload, config, options)
            accept, is_scripted = workload.accept, workload.is_scripted
            bench = Bench(
                str(config), options, trace, count_misses=count_misses, accept=accept, is_scripted=is_scripted
            )
            with closing(bench):
                yield bench

    def _trace(self, workload: Workload, config: Path, options: Options) -> Trace | None:
        if workload.trace:
            return read_trace(inputs.existing_input(self.folder, workload.trace))
        if workload.miss_rate is None:
            return None
        layers = describe(str(config), options, Device("cpu")).weights.expert_layers
        experts = len(layers[0].experts)
        own_slots = options.moe_cache_size or round((options.moe_cache_rate or 0) * len(layers) * experts)
        slots = workload.fitted_slots or own_slots
        return trace_with_miss_rate(len(layers), experts, layers[0].top_k, slots, workload.miss_rate)

    def options_of(self, workload: Workload) -> Options:
        wanted = workload.options
        threads = min(wanted.moe_cpu_threads or self._threads, self._threads)
        if wanted.device == "cpu":
            return replace(wanted, moe_cpu_threads=threads)
        # With no GPU, the CPU stands in for one and runs the schedule that a GPU would.
        backend = "hybrid" if wanted.moe_backend == "auto" and not self.device.is_gpu else wanted.moe_backend
        return replace(wanted, device=self._device_name, moe_backend=backend, moe_cpu_threads=threads)


class Answer:
    """Sends a request without waiting for it. `stamps` lists the seconds from then until each token so far."""

    def __init__(
        self,
        bench: Bench,
        prompt: list[int],
        tokens: int,
        *,
        trace_offset: int = 0,
        script: Sequence[int] = (),  # the answer that the model is made to give
        temperature: float = 0,
        on_token: Callable[[], None] = lambda: None,  # runs on the engine's thread
    ) -> None:
        sampling = Sampling(max_tokens=tokens, temperature=temperature, ignore_eos=True)
        request = Request(prompt, sampling, bench.engine.plan.max_model_len, bench.engine.tokenizer)
        request.bench = BenchControls(trace_offset, script=[*prompt, *script] if script else ())
        request.deliver = self._deliver
        self.cancel, self._on_token = request.cancel, on_token
        self.stamps: list[float] = []
        self.is_over = False
        self._outputs: queue.SimpleQueue[Output | EngineError] = queue.SimpleQueue()
        self.sent_at = time.perf_counter()
        bench.loop.add([request])

    def wait(self) -> Output:
        """Returns the whole answer once it has ended. Call it only once."""
        outputs = []
        while not isinstance(output := self._outputs.get(), EngineError):
            outputs.append(output)
            if output.finish_reason:
                return join(outputs)
        raise output

    def _deliver(self, output: Output | EngineError) -> None:
        if not isinstance(output, EngineError) and output.token_ids:
            self.stamps.append(time.perf_counter() - self.sent_at)
            self._on_token()
        self.is_over = isinstance(output, EngineError) or output.finish_reason is not None
        self._outputs.put(output)


def random_prompt(bench: Bench, tokens: int) -> list[int]:
    return random.choices(range(bench.engine.tokenizer.vocab_size), k=tokens)
