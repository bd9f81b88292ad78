"""The benchmark protocol, which docs/benchmarks.md describes."""

import queue
import random
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from stoker.bench.breakdown import StepMeans, breakdown
from stoker.bench.decode_timer import DecodeTimer
from stoker.engine.loop import EngineLoop
from stoker.engine.request import Request
from stoker.engine.step import BenchControls
from stoker.errors import ContextLengthError, EngineError, StokerError
from stoker.experts.backend import CLOCKED_ONE_IN
from stoker.experts.calibration.costs import Calibration
from stoker.experts.calibration.rates import measure_memory
from stoker.experts.trace import Trace, read_trace
from stoker.hardware.memory import peak_host_bytes
from stoker.options import Options
from stoker.output import Output
from stoker.sampling import Sampling
from stoker.startup.build import build_engine
from stoker.startup.calibrate import calibrate_without_gpu

DECODE_PROMPT_TOKENS = 128
_OWN_ROUTING_TOKENS = 128  # the default length of a decode run that replays no trace
_WARM_STEPS = 64  # decode steps before each timed prompt, so that the prompt does not find its own experts cached
_MIN_TOKENS = 4


class Bench:
    """Runs random prompts through an engine, which routes by a replayed trace if it is given one."""

    def __init__(
        self,
        model: str,
        options: Options,
        trace: Trace | None = None,
        *,
        count_misses: bool = True,
        accept: Sequence[float] = (),  # as in `BenchControls`
        is_scripted: bool = False,  # every request will have a `BenchControls.script`
    ) -> None:
        """Drafts are off unless acceptance is imposed, by `accept` or by scripts.

        Answers to random prompts repeat themselves, so lookup would guess them far too well.
        """
        if accept and options.speculate in ("off", "lookup"):
            raise StokerError("--accept simulates the drafts of an MTP head, so it needs --speculate mtp or auto.")
        if accept:
            options = replace(options, speculate="mtp", draft_tokens=min(options.draft_tokens, len(accept)))
        elif not is_scripted:
            options = replace(options, speculate="off", draft_model=None)
        self.accept, self.tokens_per_step = accept, 1.0  # the latter is of the latest decode run
        routes = None if trace is None else torch.from_numpy(trace.experts)
        imposes = bool(accept) or is_scripted
        self.engine = build_engine(model, options, trace=routes, count_misses=count_misses, imposes_acceptance=imposes)
        self.loop = EngineLoop(self.engine)
        self.trace_tokens = 0 if trace is None else len(trace)
        self._random = random.Random(0)
        self._collects_stats = options.moe_collect_stats

    def close(self) -> None:
        self.loop.close()

    @cached_property
    def ceilings(self) -> Calibration:
        """The hardware's measured rates. Read it only while the engine is idle, since it may run a calibration."""
        engine = self.engine
        if engine.backend.calibrated:
            return engine.backend.calibrated.initial
        if engine.plan.is_dense:
            return measure_memory(engine.device, engine.model_runner.resizer.arena.memory, engine.plan.cpu_threads)
        return calibrate_without_gpu(engine.plan, engine.device, engine.bank)

    def decode(
        self, batch: int, tokens: int | None, prompt_tokens: int = DECODE_PROMPT_TOKENS
    ) -> tuple[float, float | None]:
        """Returns the whole batch's tokens per second and the miss rate, both without the run's first quarter."""
        step = self.decode_step(batch, tokens, prompt_tokens)
        return step.tok_s, step.miss_rate

    def decode_step(
        self,
        batch: int,
        tokens: int | None,
        prompt_tokens: int = DECODE_PROMPT_TOKENS,
        *,
        trace_start: int = 0,
        clocked: bool = False,
    ) -> StepMeans:
        """Decodes once and returns the mean step. A `clocked` run also times the waits for misses, which slows it."""
        tokens = tokens or self.default_tokens(batch)
        self.check_fits(prompt_tokens + tokens, batch)
        timer, spacing = DecodeTimer(self.engine, batch, tokens), self.trace_tokens // max(8, batch)
        offsets = [trace_start + index * spacing - prompt_tokens for index in range(batch)]
        self.run(offsets, prompt_tokens, tokens, timer.add_token, times_waits=clocked)
        means = timer.means(prompt_tokens, self._wait_scale(clocked))
        self.tokens_per_step = timer.tokens_per_step if self.accept else 1.0
        return means

    def _wait_scale(self, clocked: bool) -> float | None:
        """Returns the factor from the counted wait to real time, or None if no step times its waits.

        Statistics time one step in `CLOCKED_ONE_IN`, so such a step counts its waits that many times. A clocked run
        times every step, and has to divide that out.
        """
        if not self.engine.backend.clocked_decode:
            return None
        return 1.0 if self._collects_stats else 1 / CLOCKED_ONE_IN if clocked else None

    def warm_up(self, batch: int) -> None:
        self.run([0] * batch, 1, _MIN_TOKENS)

    def prefill(self, tokens: int) -> float:
        """Returns the seconds to the first token of a fresh prompt that comes straight after decode."""
        self.warm_cache()
        return self.run([self.trace_tokens // 2], tokens, 1)[0]

    def warm_cache(self) -> None:
        if self.engine.plan.has_cache:
            self.run([0], 1, min(_WARM_STEPS, self.engine.plan.max_model_len - 1))

    def check_fits(self, tokens: int, batch: int = 1) -> None:
        plan = self.engine.plan
        if tokens > plan.max_model_len:
            raise ContextLengthError(tokens, plan.max_model_len)
        if batch * tokens > plan.num_tokens:
            raise StokerError(f"A batch of {batch} needs --num-tokens {batch * tokens} or more.")

    def default_tokens(self, batch: int) -> int:
        if not self.trace_tokens:
            return _OWN_ROUTING_TOKENS
        most = min(768, self.trace_tokens - 8) if batch == 1 else min(192, self.trace_tokens // max(8, batch) - 2)
        return max(_MIN_TOKENS, most)

    def run(
        self,
        trace_offsets: Sequence[int],
        prompt_tokens: int,
        tokens: int,
        on_token: Callable[[int], None] | None = None,
        times_waits: bool = False,
    ) -> list[float]:
        """Runs a random prompt for each trace offset. Returns each token's arrival time, in seconds from the start.

        `on_token` is given the index of the token's sequence.
        """
        arrivals: list[float] = []
        ends: queue.SimpleQueue[Output | EngineError] = queue.SimpleQueue()

        def deliver(sequence: int, output: Output | EngineError) -> None:
            arrivals.append(time.perf_counter() - began)
            if on_token and not isinstance(output, EngineError):
                on_token(sequence)
            if isinstance(output, EngineError) or output.finish_reason:
                ends.put(output)

        # A greedy answer to a random prompt soon repeats itself, and its own routing would then never miss.
        temperature = 1 if self.engine.plan.has_cache and not self.trace_tokens else 0
        requests, tokenizer = [], self.engine.tokenizer
        for sequence, offset in enumerate(trace_offsets):
            seed = self._random.getrandbits(32)
            sampling = Sampling(max_tokens=tokens, temperature=temperature, seed=seed, ignore_eos=True)
            prompt = self._random.choices(range(tokenizer.vocab_size), k=prompt_tokens)
            requests.append(Request(prompt, sampling, self.engine.plan.max_model_len, tokenizer))
            controls = BenchControls(offset, times_waits, self.accept)
            requests[-1].bench, requests[-1].deliver = controls, partial(deliver, sequence)
        began = time.perf_counter()
        self.loop.add(requests)
        for _ in requests:
            if isinstance(end := ends.get(), EngineError):
                raise end
        return arrivals


def measure_decode(
    bench: Bench, batch: int, tokens: int | None, repeats: int, context_tokens: int = DECODE_PROMPT_TOKENS
) -> dict[str, Any]:
    """Returns the medians of `repeats` runs, after a short warm-up.

    If there is an expert cache, one more run times the waits for misses, for the breakdown. A run with drafts
    has no breakdown, since its steps differ in size.
    """
    bench.check_fits(context_tokens + (tokens or bench.default_tokens(batch)), batch)
    bench.warm_up(batch)
    runs = [bench.decode_step(batch, tokens, context_tokens) for _ in range(repeats)]
    speed, miss_rates = statistics.median(run.tok_s for run in runs), [run.miss_rate or 0.0 for run in runs]
    is_clocked = bench.engine.plan.has_cache and not bench.accept
    step = bench.decode_step(batch, tokens, context_tokens, clocked=True) if is_clocked else runs[-1]
    return {
        "batch": batch,
        "context_tokens": context_tokens,
        "tok_s": round(speed, 1),
        "miss_rate": None if step.miss_rate is None else round(statistics.median(miss_rates), 4),
        "step_ms": round(1000 * batch * bench.tokens_per_step / speed, 3),
        "breakdown": {} if bench.accept else breakdown(batch / speed, step, bench.engine.sizes, bench.ceilings),
    } | ({"tokens_per_step": round(bench.tokens_per_step, 2)} if bench.accept else {})


def measure_prefill(bench: Bench, tokens: int, repeats: int) -> dict[str, Any]:
    """Returns the median time to the first token over `repeats` runs, after one that is not timed."""
    seconds = [bench.prefill(tokens) for _ in range(repeats + 1)][1:]
    return {"tokens": tokens, "ttft_ms": round(1000 * statistics.median(seconds), 1)}


def run_bench(
    model: str,
    options: Options,
    batches: list[int],
    prompt_tokens: list[int],
    replay: Path | None,
    decode_tokens: int | None,
    repeats: int,
    context_tokens: int = DECODE_PROMPT_TOKENS,
    accept: Sequence[float] = (),
) -> dict[str, Any]:
    if decode_tokens is not None and decode_tokens < _MIN_TOKENS:
        raise StokerError(f"--decode-tokens must be {_MIN_TOKENS} or more.")
    options = replace(options, max_running_requests=max([options.max_running_requests or 1, *batches]))
    trace = read_trace(replay) if replay else None
    with closing(Bench(model, options, trace, accept=accept)) as bench:
        bench.check_fits(max(prompt_tokens, default=0) + 1)
        decode = [measure_decode(bench, batch, decode_tokens, repeats, context_tokens) for batch in batches]
        prefill = [measure_prefill(bench, tokens, repeats) for tokens in prompt_tokens]
        plan = bench.engine.plan
        return {
            "device": bench.engine.device.name,
            "backend": plan.backend,
            "expert_slots": plan.expert_slots,
            "weights": "random" if options.random_weights else "checkpoint",
            "routing": "none" if plan.is_dense else "replayed" if replay else "own",
            **({"simulated_acceptance": list(accept)} if accept else {}),
            "decode": decode,
            "prefill": prefill,
            "weight_bytes": plan.weight_bytes,
            "peak_host_bytes": peak_host_bytes(),
        }
