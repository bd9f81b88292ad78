"""The timed part of a decode run: whole steps in which every sequence decodes, after the first quarter."""

import time
from dataclasses import dataclass

from torch import Tensor

from stoker.bench.breakdown import StepMeans
from stoker.engine.core import Engine
from stoker.errors import StokerError
from stoker.experts.host import CpuWork
from stoker.kernels.placement import WAITED_NS


@dataclass(frozen=True)
class _Mark:
    tokens: int  # that the last sequence has been given
    time: float
    work: CpuWork
    # These two include a step that is still in flight.
    launched: int
    counters: Tensor | None


class Window:
    """Long prompts go in one after another, so it opens by the last sequence and closes when the first has ended."""

    def __init__(self, engine: Engine, batch: int, tokens: int) -> None:
        self._engine, self._tokens = engine, tokens
        self._counts = [0] * batch
        self._marks: list[_Mark] = []

    def add_token(self, sequence: int) -> None:
        """On the engine's thread, where a step's tokens come in the order of their sequences."""
        self._counts[sequence] += 1
        if sequence < len(self._counts) - 1 or len(self._marks) == 2:
            return
        count, is_over = self._counts[-1], self._counts[0] == self._tokens
        if is_over if self._marks else count == max(1, self._tokens // 4) and not is_over:
            engine, now = self._engine, time.perf_counter()
            work = engine.backend.host.work() if engine.backend.host else CpuWork()
            counters = None if engine.counters is None else engine.counters.clone()
            self._marks.append(_Mark(count, now, work, engine.decode_steps, counters))

    def means(self, prompt_tokens: int, clock_share: float | None) -> StepMeans:
        """`clock_share` of the counted wait is real. It is None where nothing was clocked."""
        if len(self._marks) < 2:
            raise StokerError("The first sequence ended before the last was under way. Raise --decode-tokens.")
        first, last = self._marks
        steps, work, counters, waited = last.tokens - first.tokens, last.work - first.work, None, None
        if first.counters is not None and last.counters is not None:
            counters = (last.counters - first.counters).cpu().numpy() / max(1, last.launched - first.launched)
            waited = None if clock_share is None else clock_share * float(counters[:, WAITED_NS].sum()) / 1e9
        return StepMeans(
            batch=len(self._counts),
            context_tokens=prompt_tokens + (first.tokens + last.tokens) / 2,
            seconds=(last.time - first.time) / steps,
            counters=counters,
            waited_seconds=waited,
            cpu_seconds=work.seconds / steps if self._engine.backend.host else None,
            cpu_bytes=work.bytes / steps,
        )
