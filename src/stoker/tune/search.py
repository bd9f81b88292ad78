"""The search for the fastest choice at one token count. It knows nothing of devices: an `Evaluator` times candidates.

A choice has one part for each kernel launch. Each part is varied alone from the same start, by hill climbing, and the
best parts are then combined.
"""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Protocol

from stoker.kernels.table_files import keys_of
from stoker.kernels.tables import Choice, Part

_BEAM = 2  # the neighbours of this many of the fastest parts are tried
_HOPELESS = 1.5  # a kernel whose start is this many times as slow as the best start is not searched
_CLOSE = 1.1  # up to this many times the best time is within the noise of one timing
_FINALISTS = 5
_MARGIN = 0.99  # the default wins unless a candidate beats it by more than noise
_FALLBACK_STARTS = 8
# The settings that are also varied in pairs, because the best value of each depends on the others.
_COUPLED = {"BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps", "num_stages", "task_weights", "threads"}

Neighbourhood = Callable[["HillClimb"], list[Part]]  # picks the parts to try next


class Evaluator(Protocol):
    def screen(self, choices: Sequence[Choice], deadline: float) -> list[float]:
        """Returns rough seconds for each choice: infinity if it is wrong, cannot run, or missed the deadline."""

    def compare(self, choices: Sequence[Choice]) -> list[float]:
        """Returns carefully measured seconds for choices that have passed `screen`."""


@dataclass(frozen=True)
class KernelSpace:
    """The candidates for one kernel, such as the GEMV: the options for each part of a choice, and where to start."""

    spaces: Sequence[Sequence[Part]]
    seeds: Sequence[Choice]


@dataclass(frozen=True)
class Winner:
    choice: Choice
    seconds: float
    default_seconds: float  # infinite if the default is wrong, or cannot run


class HillClimb:
    """The search for the fastest value of one part of a choice."""

    def __init__(self, space: Sequence[Part], start: Part, seconds: float) -> None:
        self.times = {start: seconds}
        self._keys = {part: keys_of(part) for part in (*space, start)}
        axes = {key for keys in self._keys.values() for key in keys}
        values: dict[str, list[Any]] = {
            axis: sorted({keys[axis] for keys in self._keys.values() if axis in keys}) for axis in axes
        }
        self._coordinates = {
            part: {axis: values[axis].index(value) for axis, value in keys.items()} for part, keys in self._keys.items()
        }

    def best(self, count: int) -> list[Part]:
        """Returns up to `count` of the fastest parts, leaving out those that are not close to the best."""
        ranked = sorted(self.times, key=self.times.__getitem__)
        return [part for part in ranked[:count] if self.times[part] <= _CLOSE * self.times[ranked[0]]]

    def untried(self) -> list[Part]:
        return [part for part in self._keys if part not in self.times]

    def nearby(self) -> list[Part]:
        """Returns the untried parts that are one step from the best along one axis, or failing that along two.

        Two are needed because a larger tile often needs more warps or fewer stages. A start from outside the space may
        have no such neighbour, and then the nearest parts are returned.
        """
        untried, beam = self.untried(), self.best(_BEAM)
        if len(self.times) == 1:
            lengths = {part: sum(self._steps(beam[0], part).values()) for part in untried}
            distance = max(1, min(lengths.values(), default=0))
            return [part for part in untried if lengths[part] <= distance]
        singles = [part for part in untried if any(sum(self._steps(near, part).values()) <= 1 for near in beam)]
        steps = ((part, self._steps(beam[0], part)) for part in untried)
        return singles or [part for part, move in steps if list(move.values()) == [1, 1] and move.keys() <= _COUPLED]

    def _steps(self, origin: Part, part: Part) -> dict[str, int]:
        """Returns the distance along each axis that differs. An option that the origin leaves unset has index 0."""
        start = self._coordinates[origin]
        steps = {axis: abs(index - start.get(axis, 0)) for axis, index in self._coordinates[part].items()}
        return {axis: count for axis, count in steps.items() if count}


def search(
    evaluator: Evaluator,
    default: Choice,
    kernels: Sequence[KernelSpace],
    deadline: float,
    neighbours: Neighbourhood = HillClimb.nearby,
) -> Winner | None:
    """Returns the fastest choice, or None if none runs.

    `deadline` is a `time.monotonic` time. Seeds and finalists are timed even after it.
    """
    seeds = _timed(evaluator, [default, *(seed for kernel in kernels for seed in kernel.seeds)], math.inf)
    starts = [(kernel, *_start(evaluator, kernel, seeds)) for kernel in kernels]
    fastest = min(seconds for _, _, seconds in starts)
    joined = [
        choice
        for kernel, start, seconds in sorted(starts, key=lambda entry: entry[2])
        if math.isfinite(seconds) and seconds <= _HOPELESS * fastest
        for choice in _climb(evaluator, kernel, start, seconds, deadline, neighbours)
    ]
    rough = _timed(evaluator, joined, math.inf) | seeds
    ranked = sorted((choice for choice in rough if math.isfinite(rough[choice])), key=rough.__getitem__)
    finalists = [choice for index, choice in enumerate(ranked) if index < _FINALISTS or choice == default]
    if not finalists:
        return None
    final = dict(zip(finalists, evaluator.compare(finalists), strict=True))
    winner = min(final, key=lambda choice: final[choice] * (_MARGIN if choice == default else 1))
    return Winner(winner, final[winner], final.get(default, math.inf))


def _timed(evaluator: Evaluator, choices: Iterable[Choice], deadline: float) -> dict[Choice, float]:
    distinct = list(dict.fromkeys(choices))
    return dict(zip(distinct, evaluator.screen(distinct, deadline), strict=True))


def _start(evaluator: Evaluator, kernel: KernelSpace, seeds: dict[Choice, float]) -> tuple[Choice, float]:
    """Returns the fastest seed and its time. If no seed runs, it tries the spaces' first, smallest tiles."""
    times = {seed: seeds[seed] for seed in kernel.seeds}
    if min(times.values()) == math.inf:
        times |= _timed(evaluator, zip(*(space[:_FALLBACK_STARTS] for space in kernel.spaces), strict=False), math.inf)
    return min(times.items(), key=lambda entry: entry[1])


def _climb(
    evaluator: Evaluator, kernel: KernelSpace, start: Choice, seconds: float, deadline: float, neighbours: Neighbourhood
) -> list[Choice]:
    """Climbs from `start`, and combines the best parts. All parts move at once, to compile in parallel."""
    climbs = [HillClimb(space, part, seconds) for space, part in zip(kernel.spaces, start, strict=True)]
    while time.monotonic() < deadline:
        moves = [(index, part) for index, climb in enumerate(climbs) for part in neighbours(climb)]
        if not moves:
            break
        times = evaluator.screen([(*start[:index], part, *start[index + 1 :]) for index, part in moves], deadline)
        for (index, part), measured in zip(moves, times, strict=True):
            climbs[index].times[part] = measured
    return list(product(*(climb.best(3) for climb in climbs)))
