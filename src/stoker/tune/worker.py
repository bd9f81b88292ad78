"""Tunes one shape on one device, a token count at a time. The same class runs in this process or as a Ray actor."""

import math
import time
from collections.abc import Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from stoker.errors import StokerError
from stoker.hardware.cores import default_threads
from stoker.hardware.device import Device
from stoker.hardware.machine import Machine
from stoker.hardware.timing import Stopwatch, sweep_bytes
from stoker.kernels import kernels_for
from stoker.kernels.cpu import CpuKernels
from stoker.kernels.ops import Slots
from stoker.kernels.table_lookup import find_table
from stoker.kernels.tables import MAX_GEMV_TOKENS, Blocking, Choice, Shape, Table, Target, is_gemv
from stoker.planning.budget import gib
from stoker.tune import spaces
from stoker.tune.problem import Problem, random_experts
from stoker.tune.search import Family, Reach, Walk, search
from stoker.tune.trials import Trials

if TYPE_CHECKING:  # it needs Triton
    from stoker.tune.compiler import Compiler

_DRAWS = 4
_LEAST_GEMM_TOKENS = 4  # with fewer, it pays that the CPU can share an expert's slices with the GEMV
_ONE_DRAW_TOKENS = 64  # on the CPU, more tokens take long, and their routing averages itself out


@dataclass(frozen=True)
class Job:
    shape: Shape
    device: str = "auto"
    threads: int | None = None  # that run the CPU's kernels, or compile a GPU's
    trace: np.ndarray | None = None  # [tokens, layers, K]


@dataclass(frozen=True)
class Result:
    tokens: int
    choice: Choice
    default_us: float | None  # None if the default is wrong here, or cannot run
    tuned_us: float
    error: float  # against float32
    tried: int
    skipped: Mapping[str, int]  # by reason

    @property
    def speedup(self) -> float | None:
        return self.default_us and self.default_us / self.tuned_us


class Worker:
    def __init__(self, job: Job) -> None:
        self._job, self._device = job, Device(job.device)
        self._threads = job.threads or default_threads(beside_gpu=self._device.is_gpu)
        self._kernels = kernels_for(self._device, self._threads)
        self._winners: dict[int, Choice] = {}
        self._compiler: Compiler | None = None
        if self._kernels.target.has_tiles:
            self._gpu = import_module("stoker.kernels.gpu")
            self._shared_bytes = self._gpu.ahead.shared_bytes(self._device)
            aim = self._gpu.ahead.current_target(), job.shape, self._shared_bytes, self._threads
            self._compiler = import_module("stoker.tune.compiler").Compiler(*aim)

    def target(self, most_tokens: int) -> Target:
        """Also refuses a job that the device has no room for."""
        shape, machine = self._job.shape, Machine.here(self._device)
        layout, free = shape.layout, machine.gpu.free_bytes if machine.gpu else machine.host_bytes
        reference = 24 * layout.hidden * layout.width + most_tokens * shape.top_k * (
            14 * layout.hidden + 8 * layout.width
        )
        needed = shape.experts * layout.record_bytes + reference + sweep_bytes(self._device)
        if needed > free:
            raise StokerError(
                f"Timing a layer of {shape} at {most_tokens} tokens takes {gib(needed)}, but {machine.name} has "
                f"{gib(free)} free. Close other programs, or leave the largest sizes out of --batch."
            )
        return self._kernels.target

    def close(self) -> None:
        if self._compiler:
            self._compiler.close()

    def search(
        self,
        tokens: int,
        seconds: float = math.inf,
        known: Mapping[int, Choice] | None = None,
        banned: Set[Choice] = frozenset(),
        reach: Reach = Walk.nearby,
    ) -> Result | None:
        """`known` are winners at other token counts. None if there are no `seconds` to spend."""
        if seconds <= 0:
            return None
        trials, default = self.trials(tokens, banned), self.default(tokens)
        trials.screen([default], math.inf)  # before the clock starts, or setting up would take the first size's time
        self._winners = dict(known or {}) | self._winners
        found = search(trials, default, self._families(tokens), time.monotonic() + seconds, reach)
        if found is None:
            raise StokerError(f"No candidate gives the right result at {tokens} tokens: {_reasons(trials)}.")
        self._winners[tokens] = found.choice
        return _result(tokens, trials, found.choice, found.default_seconds, found.seconds)

    def time_in_use(self, tokens: int) -> Result:
        """Times what an engine would run now."""
        trials, default = self.trials(tokens), self.default(tokens)
        in_use = (self._found and self._found[1].at(tokens)) or default
        rough = dict(zip((default, in_use), trials.screen([default, in_use], math.inf), strict=True))
        if rough[in_use] == math.inf:
            raise StokerError(f"The tiles for {tokens} tokens fail: {_reasons(trials)}. Tune without --no-search.")
        working = [choice for choice in rough if math.isfinite(rough[choice])]
        times = dict(zip(working, trials.compare(working), strict=True))
        return _result(tokens, trials, in_use, times.get(default, math.inf), times[in_use])

    def table_in_use(self) -> str | None:
        return str(self._found[0]) if self._found else None

    def trials(self, tokens: int, banned: Set[Choice] = frozenset()) -> Trials:
        shape, draws = self._job.shape, _DRAWS if self._device.is_gpu or tokens <= _ONE_DRAW_TOKENS else 1
        try:
            problem = Problem.make(shape, self._slots, tokens, draws, self._job.trace)
        except torch.OutOfMemoryError:
            raise StokerError(f"The GPU has no room for {tokens} tokens. Leave that size out of --batch.") from None
        return Trials(self._device, self._kernels, self._stopwatch, self._compiler, shape, self._slots, problem, banned)

    def default(self, tokens: int) -> Choice:
        if not self._kernels.target.has_tiles:
            return (Blocking(),)
        return self._heuristic(tokens, gemv=tokens <= MAX_GEMV_TOKENS)

    @cached_property
    def _slots(self) -> Slots:
        return random_experts(self._job.shape, self._device)

    @cached_property
    def _stopwatch(self) -> Stopwatch:
        return Stopwatch(self._device, self._kernels.read_memory if isinstance(self._kernels, CpuKernels) else None)

    @cached_property
    def _found(self) -> tuple[Path, Table] | None:
        return find_table(self._kernels, self._job.shape)

    def _heuristic(self, tokens: int, *, gemv: bool) -> Choice:
        shape = self._job.shape
        return self._gpu.tiles.expert_tiles(shape.layout, tokens * shape.top_k, None if gemv else shape.experts)

    def _families(self, tokens: int) -> list[Family]:
        shape, vendor, both = self._job.shape, self._device.vendor, (spaces.GATE_UP, spaces.DOWN)
        if not self._kernels.target.has_tiles:
            return [Family([spaces.blockings(tokens, self._threads)], self._seeds(tokens, self.default(tokens)))]
        families = []
        if tokens <= MAX_GEMV_TOKENS:
            tiles = [spaces.gemv_tiles(vendor, shape, which) for which in both]
            families.append(Family(tiles, self._seeds(tokens, self._heuristic(tokens, gemv=True))))
        if tokens >= _LEAST_GEMM_TOKENS:
            tiles = [spaces.gemm_tiles(vendor, shape, tokens, which, self._shared_bytes) for which in both]
            families.append(Family(tiles, self._seeds(tokens, self._heuristic(tokens, gemv=False))))
        return families

    def _seeds(self, tokens: int, heuristic: Choice) -> list[Choice]:
        """That, and the same kernel's winner at the nearest size."""
        alike = [count for count, choice in self._winners.items() if is_gemv(choice) == is_gemv(heuristic)]
        return [heuristic, *([self._winners[min(alike, key=lambda count: abs(count - tokens))]] if alike else [])]


def _result(tokens: int, trials: Trials, choice: Choice, default_seconds: float, seconds: float) -> Result:
    default_us = default_seconds * 1e6 if math.isfinite(default_seconds) else None
    return Result(
        tokens, choice, default_us, seconds * 1e6, trials.errors[choice], len(trials.times), dict(trials.skipped)
    )


def _reasons(trials: Trials) -> str:
    return "; ".join(reason for reason, _ in trials.skipped.most_common(3))
