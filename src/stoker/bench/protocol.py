"""The benchmark protocol, which docs/performance.md describes."""

import queue
import random
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from stoker.engine.build import build_engine
from stoker.engine.loop import EngineLoop
from stoker.engine.options import Options
from stoker.engine.output import Output
from stoker.engine.request import Request
from stoker.engine.sampling import Sampling
from stoker.errors import ContextLengthError, EngineError, StokerError
from stoker.experts.trace import Trace, read_trace
from stoker.hardware.memory import peak_host_bytes

DECODE_PROMPT_TOKENS = 128
_OWN_ROUTING_TOKENS = 128
_WARM_STEPS = 64  # before each timed prompt, so that it does not find its own experts cached
_MIN_TOKENS = 4


class Bench:
    """An engine, and the trace that it replays, if any."""

    def __init__(self, model: str, options: Options, trace: Trace | None = None, *, count_misses: bool = True) -> None:
        routes = None if trace is None else torch.from_numpy(trace.experts)
        self.engine = build_engine(model, options, trace=routes, count_misses=count_misses)
        self._loop = EngineLoop(self.engine)
        self._trace_tokens = 0 if trace is None else len(trace)
        self._random = random.Random(0)

    def close(self) -> None:
        self._loop.close()

    def decode(
        self, batch: int, tokens: int | None, prompt_tokens: int = DECODE_PROMPT_TOKENS
    ) -> tuple[float, float | None]:
        """Tokens per second over the whole batch, and the miss rate, both without the first quarter."""
        tokens = tokens or self._default_tokens(batch)
        self.check_fits(prompt_tokens + tokens, batch)
        skipped, counters, seen = batch * max(1, tokens // 4), self.engine.counters, []

        def snapshot(count: int) -> None:
            if counters is not None and count in (skipped, batch * tokens):
                seen.append(counters.sum(0))

        spacing = self._trace_tokens // max(8, batch)
        stamps = self._run([index * spacing - prompt_tokens for index in range(batch)], prompt_tokens, tokens, snapshot)
        speed = (len(stamps) - skipped) / (stamps[-1] - stamps[skipped - 1])
        active, missing = (seen[1] - seen[0]).tolist()[:2] if seen else (0, 0)
        return speed, missing / active if active else None

    def prefill(self, tokens: int) -> float:
        """Seconds to the first token of a fresh prompt, straight after decode."""
        if self.engine.plan.has_cache:
            self._run([0], 1, min(_WARM_STEPS, self.engine.plan.max_model_len - 1))
        return self._run([self._trace_tokens // 2], tokens, 1)[0]

    def check_fits(self, tokens: int, batch: int = 1) -> None:
        plan = self.engine.plan
        if tokens > plan.max_model_len:
            raise ContextLengthError(tokens, plan.max_model_len)
        if batch * tokens > plan.num_tokens:
            raise StokerError(f"A batch of {batch} needs --num-tokens {batch * tokens} or more.")

    def _default_tokens(self, batch: int) -> int:
        if not self._trace_tokens:
            return _OWN_ROUTING_TOKENS
        most = min(768, self._trace_tokens - 8) if batch == 1 else min(192, self._trace_tokens // max(8, batch) - 2)
        return max(_MIN_TOKENS, most)

    def _run(
        self,
        trace_offsets: Sequence[int],
        prompt_tokens: int,
        tokens: int,
        on_token: Callable[[int], None] | None = None,
    ) -> list[float]:
        """Runs a random prompt from each offset. Returns when each token arrived, in seconds from the start."""
        stamps: list[float] = []
        ends: queue.SimpleQueue[Output | EngineError] = queue.SimpleQueue()

        def deliver(piece: Output | EngineError) -> None:
            stamps.append(time.perf_counter() - began)
            if on_token:
                on_token(len(stamps))
            if isinstance(piece, EngineError) or piece.finish_reason:
                ends.put(piece)

        sampling, tokenizer = Sampling(max_tokens=tokens, temperature=0, ignore_eos=True), self.engine.tokenizer
        requests = []
        for offset in trace_offsets:
            prompt = self._random.choices(range(tokenizer.vocab_size), k=prompt_tokens)
            requests.append(Request(prompt, sampling, self.engine.plan.max_model_len, tokenizer))
            requests[-1].trace_offset, requests[-1].deliver = offset, deliver
        began = time.perf_counter()
        self._loop.add(requests)
        for _ in requests:
            if isinstance(end := ends.get(), EngineError):
                raise end
        return stamps


def run_bench(
    model: str,
    options: Options,
    batches: list[int],
    prompt_tokens: list[int],
    replay: Path | None,
    decode_tokens: int | None,
    repeats: int,
) -> dict[str, Any]:
    """Medians of `repeats` runs, each case after one untimed run that compiles its kernels."""
    if decode_tokens is not None and decode_tokens < _MIN_TOKENS:
        raise StokerError(f"--decode-tokens must be {_MIN_TOKENS} or more.")
    options = replace(options, max_running_requests=max([options.max_running_requests or 1, *batches]))
    trace = read_trace(replay) if replay else None
    with closing(Bench(model, options, trace)) as bench:
        bench.check_fits(max(prompt_tokens, default=0) + 1)
        decode, prefill = [], []
        for batch in batches:
            bench.decode(batch, _MIN_TOKENS)
            speeds, miss_rates = zip(*(bench.decode(batch, decode_tokens) for _ in range(repeats)), strict=True)
            miss_rate = None if None in miss_rates else round(statistics.median(miss_rates), 4)
            decode.append({"batch": batch, "tok_s": round(statistics.median(speeds), 1), "miss_rate": miss_rate})
        for tokens in prompt_tokens:
            seconds = [bench.prefill(tokens) for _ in range(repeats + 1)][1:]
            prefill.append({"tokens": tokens, "ttft_ms": round(1000 * statistics.median(seconds), 1)})
        plan = bench.engine.plan
        return {
            "device": bench.engine.device.name,
            "backend": plan.backend,
            "expert_slots": plan.expert_slots,
            "weights": "random" if options.random_weights else "checkpoint",
            "routing": "replayed" if replay else "own",
            "decode": decode,
            "prefill": prefill,
            "weight_bytes": plan.weight_bytes,
            "peak_host_bytes": peak_host_bytes(),
        }
