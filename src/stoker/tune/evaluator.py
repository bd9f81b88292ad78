"""Checks and times candidates on one workload, through the same calls that a layer makes."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import torch

from stoker.hardware.device import Device
from stoker.hardware.timing import Stopwatch, Work
from stoker.kernels.interface import Kernels
from stoker.kernels.ops import Routed, Slots
from stoker.kernels.tables import Choice, Shape, Table, Tile, is_gemv
from stoker.tune.workload import Workload

if TYPE_CHECKING:  # importing it needs Triton
    from stoker.tune.compiler import TileCompiler

_ROUNDS, _ROUNDS_IF_LONG = 9, 2
_LONG_SECONDS = 0.02


class DeviceLost(Exception):
    """A candidate has left the device unusable for this process. The exception's argument is that choice."""


@dataclass
class DeviceEvaluator:
    """The `Evaluator` that runs candidates on a device. It remembers each one's time and error."""

    device: Device
    kernels: Kernels
    stopwatch: Stopwatch
    compiler: "TileCompiler | None"
    shape: Shape
    slots: Slots
    workload: Workload
    banned: Set[Choice] = frozenset()
    times: dict[Choice, float] = field(default_factory=dict)
    errors: dict[Choice, float] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)  # by reason

    def screen(self, choices: Sequence[Choice], deadline: float) -> list[float]:
        fresh = [choice for choice in choices if choice not in self.times]
        if self.compiler:
            self.compiler.start(matmul for choice in fresh for matmul in _matmul_tiles(choice))
        try:
            for choice in fresh:
                if time.monotonic() < deadline:
                    self.times[choice] = self._try(choice, deadline)
        except TimeoutError:
            pass
        if self.compiler:
            self.compiler.drop_waiting()
        return [self.times.get(choice, math.inf) for choice in choices]

    def compare(self, choices: Sequence[Choice]) -> list[float]:
        is_long = min(self.times[choice] for choice in choices) > _LONG_SECONDS
        return self.race([self.work(choice) for choice in choices], _ROUNDS_IF_LONG if is_long else _ROUNDS)

    def race(self, works: Sequence[Work], rounds: int = _ROUNDS) -> list[float]:
        """Returns each work's median time, averaged over the draws. They alternate, so clock drift favours none."""
        replays, draws = [self.stopwatch.ready(work) for work in works], self.workload.draws
        readings: list[list[list[Callable[[], float]]]] = [[[] for _ in draws] for _ in works]
        with _no_torch_threads():
            for _ in range(rounds):
                for index, draw in enumerate(draws):
                    self.workload.routed.routes.copy_(draw)
                    for replay, mine in zip(replays, readings, strict=True):
                        mine[index].append(self.stopwatch.start(replay))
        return [statistics.mean(statistics.median(read() for read in draw) for draw in mine) for mine in readings]

    def work(self, choice: Choice, routed: Routed | None = None) -> Work:
        """Returns a function that runs the layer once with this choice."""
        layout, given = self.shape.layout, routed or self.workload.routed
        table = Table({len(given.x): choice})

        def run() -> None:
            self.kernels.tables[layout] = table
            groups = self.kernels.group_routes(given.routes, layout, self.shape.experts)
            self.kernels.experts(given, layout, self.slots, groups, self.workload.out)

        return run

    def _try(self, choice: Choice, deadline: float) -> float:
        reason = "it broke the device before" if choice in self.banned else None
        for matmul in _matmul_tiles(choice):
            reason = reason or (self.compiler.failure(matmul, deadline) if self.compiler else None)
        try:
            if not reason and self._is_right(choice):
                return self.race([self.work(choice)], 1)[0]
        except Exception as error:  # drivers and compilers raise many exception types
            is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
            reason = "out of memory" if is_memory else f"does not run: {repr(error)[:200]}"
            try:
                self.device.synchronize()
            except RuntimeError:
                raise DeviceLost(choice) from error
        self.skipped[reason or "wrong result"] += 1
        return math.inf

    def _is_right(self, choice: Choice) -> bool:
        """Compares a choice with the reference. The GEMV has a second variant for experts shared with the CPU, so both
        are checked.
        """
        routed, errors = self.workload.routed, []
        nobody_shared = replace(routed, share=routed.routes.new_tensor([-1, 0, 0]))
        with _no_torch_threads():
            for variant in (routed, nobody_shared) if is_gemv(choice) else (routed,):
                self.workload.reset()
                self.work(choice, variant)()
                errors.append(self.workload.error())
        self.errors[choice] = max(errors)
        return all(error < self.workload.tolerance for error in errors)


def _matmul_tiles(choice: Choice) -> list[tuple[int, Tile]]:
    return [(which, part) for which, part in enumerate(choice) if isinstance(part, Tile)]


@contextmanager
def _no_torch_threads() -> Iterator[None]:
    """Keeps torch to one thread, since its others spin after an op on the cores where native kernels are timed."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
