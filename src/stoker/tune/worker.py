"""Tunes one shape on one device, one token count at a time. The same class runs in this process or as a Ray actor."""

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
from stoker.tune.evaluator import DeviceEvaluator
from stoker.tune.search import HillClimb, KernelSpace, Neighbourhood, search
from stoker.tune.workload import Workload, random_experts

if TYPE_CHECKING:  # importing it needs Triton
    from stoker.tune.compiler import TileCompiler

_DRAWS = 4  # routings that each timing is averaged over
_LEAST_GEMM_TOKENS = 4  # below this the GEMV is kept, because only it can share an expert's slices with the CPU
_ONE_DRAW_TOKENS = 64  # on the CPU, longer batches get one draw: they are slow, and their routing averages out


@dataclass(frozen=True)
class TuneSetup:
    shape: Shape
    device: str = "auto"
    threads: int | None = None  # threads that run the CPU's kernels, or processes that compile a GPU's
    trace: np.ndarray | None = None  # routes of [tokens, layers, top_k]


@dataclass(frozen=True)
class TuneResult:
    tokens: int
    choice: Choice
    default_us: float | None  # None if the default is wrong here, or cannot run
    tuned_us: float
    error: float  # relative to the float32 reference
    tried: int
    skipped: Mapping[str, int]  # by reason

    @property
    def speedup(self) -> float | None:
        return self.default_us and self.default_us / self.tuned_us


class TuneWorker:
    def __init__(self, setup: TuneSetup) -> None:
        self._setup, self._device = setup, Device(setup.device)
        self._threads = setup.threads or default_threads(beside_gpu=self._device.is_gpu)
        self._kernels = kernels_for(self._device, self._threads)
        self._winners: dict[int, Choice] = {}
        self._compiler: TileCompiler | None = None
        if self._kernels.target.has_tiles:
            self._gpu = import_module("stoker.kernels.gpu")
            self._shared_bytes = self._gpu.ahead.shared_bytes(self._device)
            arguments = self._gpu.ahead.current_target(), setup.shape, self._shared_bytes, self._threads
            self._compiler = import_module("stoker.tune.compiler").TileCompiler(*arguments)

    def target(self, most_tokens: int) -> Target:
        """Returns the device that tiles are tuned for, after checking that it has the memory for `most_tokens`."""
        shape, machine = self._setup.shape, Machine.here(self._device)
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
        neighbours: Neighbourhood = HillClimb.nearby,
    ) -> TuneResult | None:
        """Searches at one token count, or returns None if `seconds` is used up. `known` has winners at other counts."""
        if seconds <= 0:
            return None
        evaluator, default = self.evaluator(tokens, banned), self.default(tokens)
        evaluator.screen(
            [default], math.inf
        )  # warm up before the clock starts, or set-up would use the first size's time
        self._winners = dict(known or {}) | self._winners
        found = search(evaluator, default, self._kernel_spaces(tokens), time.monotonic() + seconds, neighbours)
        if found is None:
            raise StokerError(f"No candidate gives the right result at {tokens} tokens: {_reasons(evaluator)}.")
        self._winners[tokens] = found.choice
        return _result(tokens, evaluator, found.choice, found.default_seconds, found.seconds)

    def time_in_use(self, tokens: int) -> TuneResult:
        """Times the tiles that an engine would use now, beside the defaults."""
        evaluator, default = self.evaluator(tokens), self.default(tokens)
        in_use = (self._table and self._table[1].at(tokens)) or default
        rough = dict(zip((default, in_use), evaluator.screen([default, in_use], math.inf), strict=True))
        if rough[in_use] == math.inf:
            raise StokerError(f"The tiles for {tokens} tokens fail: {_reasons(evaluator)}. Tune without --no-search.")
        working = [choice for choice in rough if math.isfinite(rough[choice])]
        times = dict(zip(working, evaluator.compare(working), strict=True))
        return _result(tokens, evaluator, in_use, times.get(default, math.inf), times[in_use])

    def table_in_use(self) -> str | None:
        return str(self._table[0]) if self._table else None

    def evaluator(self, tokens: int, banned: Set[Choice] = frozenset()) -> DeviceEvaluator:
        shape, draws = self._setup.shape, _DRAWS if self._device.is_gpu or tokens <= _ONE_DRAW_TOKENS else 1
        try:
            workload = Workload.make(shape, self._slots, tokens, draws, self._setup.trace)
        except torch.OutOfMemoryError:
            raise StokerError(f"The GPU has no room for {tokens} tokens. Leave that size out of --batch.") from None
        return DeviceEvaluator(
            self._device, self._kernels, self._stopwatch, self._compiler, shape, self._slots, workload, banned
        )

    def default(self, tokens: int) -> Choice:
        if not self._kernels.target.has_tiles:
            return (Blocking(),)
        return self._heuristic(tokens, gemv=tokens <= MAX_GEMV_TOKENS)

    @cached_property
    def _slots(self) -> Slots:
        return random_experts(self._setup.shape, self._device)

    @cached_property
    def _stopwatch(self) -> Stopwatch:
        return Stopwatch(self._device, self._kernels.read_memory if isinstance(self._kernels, CpuKernels) else None)

    @cached_property
    def _table(self) -> tuple[Path, Table] | None:
        return find_table(self._kernels, self._setup.shape)

    def _heuristic(self, tokens: int, *, gemv: bool) -> Choice:
        shape = self._setup.shape
        return self._gpu.tiles.expert_tiles(shape.layout, tokens * shape.top_k, None if gemv else shape.experts)

    def _kernel_spaces(self, tokens: int) -> list[KernelSpace]:
        shape, vendor, both = self._setup.shape, self._device.vendor, (spaces.GATE_UP, spaces.DOWN)
        if not self._kernels.target.has_tiles:
            return [KernelSpace([spaces.blockings(tokens, self._threads)], self._seeds(tokens, self.default(tokens)))]
        kernels = []
        if tokens <= MAX_GEMV_TOKENS:
            tiles = [spaces.gemv_tiles(vendor, shape, which) for which in both]
            kernels.append(KernelSpace(tiles, self._seeds(tokens, self._heuristic(tokens, gemv=True))))
        if tokens >= _LEAST_GEMM_TOKENS:
            tiles = [spaces.gemm_tiles(vendor, shape, tokens, which, self._shared_bytes) for which in both]
            kernels.append(KernelSpace(tiles, self._seeds(tokens, self._heuristic(tokens, gemv=False))))
        return kernels

    def _seeds(self, tokens: int, heuristic: Choice) -> list[Choice]:
        """Returns where to start: the heuristic's choice, and the same kernel's winner at the nearest token count."""
        alike = [count for count, choice in self._winners.items() if is_gemv(choice) == is_gemv(heuristic)]
        return [heuristic, *([self._winners[min(alike, key=lambda count: abs(count - tokens))]] if alike else [])]


def _result(
    tokens: int, evaluator: DeviceEvaluator, choice: Choice, default_seconds: float, seconds: float
) -> TuneResult:
    default_us = default_seconds * 1e6 if math.isfinite(default_seconds) else None
    return TuneResult(
        tokens,
        choice,
        default_us,
        seconds * 1e6,
        evaluator.errors[choice],
        len(evaluator.times),
        dict(evaluator.skipped),
    )


def _reasons(evaluator: DeviceEvaluator) -> str:
    return "; ".join(reason for reason, _ in evaluator.skipped.most_common(3))
