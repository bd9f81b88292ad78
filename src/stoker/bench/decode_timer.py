"""Times the steady part of a decode run: the steps after its first quarter in which every sequence decodes."""

import time
from dataclasses import dataclass

from torch import Tensor

from stoker.bench.breakdown import StepMeans
from stoker.engine.core import Engine
from stoker.errors import StokerError
from stoker.experts.host import CpuWork
from stoker.kernels.placement import WAITED_NS


@dataclass(frozen=True)
class _Reading:
    """The clock and the counters at one end of the timed steps."""

    tokens: float  # how many a sequence has received, on average
    time: float
    work: CpuWork
    # These two include the pending step.
    decode_steps: int
    counters: Tensor | None


class DecodeTimer:
    """Starts when the last sequence has a quarter of its tokens, and stops when any sequence has them all.

    Long prompts are prefilled one after another, so the sequences of a batch do not start or end together.
    """

    def __init__(self, engine: Engine, batch: int, tokens: int) -> None:
        self._engine, self._tokens = engine, tokens
        self._counts = [0] * batch
        self._readings: list[_Reading] = []

    def add_token(self, sequence: int) -> None:
        """Call it for each token, on the engine's thread. A step's tokens come in the order of their sequences."""
        self._counts[sequence] += 1
        if sequence < len(self._counts) - 1 or len(self._readings) == 2:
            return
        count, first_has_ended = self._counts[-1], self._tokens in self._counts
        starts = not self._readings and not first_has_ended and count == max(1, self._tokens // 4)
        stops = self._readings and first_has_ended
        if starts or stops:
            engine, now = self._engine, time.perf_counter()
            work = engine.backend.host.work() if engine.backend.host else CpuWork()
            counters = None if engine.counters is None else engine.counters.clone()
            self._readings.append(
                _Reading(sum(self._counts) / len(self._counts), now, work, engine.decode_steps, counters)
            )

    @property
    def tokens_per_step(self) -> float:
        """For one sequence. It is above 1 if drafts were accepted, and `means` is then of a token and not of a step."""
        first, last = self._readings
        return (last.tokens - first.tokens) / max(1, last.decode_steps - first.decode_steps)

    def means(self, prompt_tokens: int, wait_scale: float | None) -> StepMeans:
        """`wait_scale` turns the counted wait for misses into real time. It is None if no step timed its waits."""
        if len(self._readings) < 2:
            raise StokerError("The first sequence ended before the last was under way. Raise --decode-tokens.")
        first, last = self._readings
        steps, work, counters, waited = last.tokens - first.tokens, last.work - first.work, None, None
        if first.counters is not None and last.counters is not None:
            counters = (last.counters - first.counters).cpu().numpy() / max(1, last.decode_steps - first.decode_steps)
            waited = None if wait_scale is None else wait_scale * float(counters[:, WAITED_NS].sum()) / 1e9
        return StepMeans(
            batch=len(self._counts),
            context_tokens=prompt_tokens + (first.tokens + last.tokens) / 2,
            seconds=(last.time - first.time) / steps,
            counters=counters,
            waited_seconds=waited,
            cpu_seconds=work.seconds / steps if self._engine.backend.host else None,
            cpu_bytes=work.bytes / steps,
        )
