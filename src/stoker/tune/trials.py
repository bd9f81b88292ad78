"""Checks and times candidates on one problem, through the same calls that a layer makes."""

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
from stoker.kernels.ops import Kernels, Routed, Slots
from stoker.kernels.tables import Choice, Shape, Table, Tile, is_gemv
from stoker.tune.problem import Problem

if TYPE_CHECKING:  # it needs Triton
    from stoker.tune.compiler import Compiler

_ROUNDS, _ROUNDS_IF_LONG = 9, 2
_LONG_SECONDS = 0.02


class DeviceLost(Exception):
    """A candidate has left the device unable to run anything in this process. Its argument is that choice."""


@dataclass
class Trials:
    device: Device
    kernels: Kernels
    stopwatch: Stopwatch
    compiler: "Compiler | None"
    shape: Shape
    slots: Slots
    problem: Problem
    banned: Set[Choice] = frozenset()
    times: dict[Choice, float] = field(default_factory=dict)
    errors: dict[Choice, float] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)  # by reason

    def screen(self, choices: Sequence[Choice], deadline: float) -> list[float]:
        fresh = [choice for choice in choices if choice not in self.times]
        if self.compiler:
            self.compiler.start(job for choice in fresh for job in _jobs(choice))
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
        """The mean over the draws of each one's median. They take turns, so that a drifting clock favours none."""
        replays, draws = [self.stopwatch.ready(work) for work in works], self.problem.draws
        readings: list[list[list[Callable[[], float]]]] = [[[] for _ in draws] for _ in works]
        with _no_torch_threads():
            for _ in range(rounds):
                for index, draw in enumerate(draws):
                    self.problem.routed.routes.copy_(draw)
                    for replay, mine in zip(replays, readings, strict=True):
                        mine[index].append(self.stopwatch.start(replay))
        return [statistics.mean(statistics.median(read() for read in draw) for draw in mine) for mine in readings]

    def work(self, choice: Choice, routed: Routed | None = None) -> Work:
        layout, given = self.shape.layout, routed or self.problem.routed
        table = Table({len(given.x): choice})

        def run() -> None:
            self.kernels.tables[layout] = table
            groups = self.kernels.group_routes(given.routes, layout, self.shape.experts)
            self.kernels.experts(given, layout, self.slots, groups, self.problem.out)

        return run

    def _try(self, choice: Choice, deadline: float) -> float:
        reason = "it broke the device before" if choice in self.banned else None
        for job in _jobs(choice):
            reason = reason or (self.compiler.problem(job, deadline) if self.compiler else None)
        try:
            if not reason and self._is_right(choice):
                return self.race([self.work(choice)], 1)[0]
        except Exception as error:  # whatever a driver or a compiler raises
            is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
            reason = "out of memory" if is_memory else f"does not run: {repr(error)[:200]}"
            try:
                self.device.synchronize()
            except RuntimeError:
                raise DeviceLost(choice) from error
        self.skipped[reason or "wrong result"] += 1
        return math.inf

    def _is_right(self, choice: Choice) -> bool:
        """The GEMV is compiled a second time for experts that the CPU shares, and that may go wrong on its own."""
        routed, errors = self.problem.routed, []
        nobody_shared = replace(routed, share=routed.routes.new_tensor([-1, 0, 0]))
        with _no_torch_threads():
            for each in (routed, nobody_shared) if is_gemv(choice) else (routed,):
                self.problem.reset()
                self.work(choice, each)()
                errors.append(self.problem.error())
        self.errors[choice] = max(errors)
        return all(error < self.problem.tolerance for error in errors)


def _jobs(choice: Choice) -> list[tuple[int, Tile]]:
    return [(which, part) for which, part in enumerate(choice) if isinstance(part, Tile)]


@contextmanager
def _no_torch_threads() -> Iterator[None]:
    """After an op they spin, on the cores that the native kernels are timed on."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
