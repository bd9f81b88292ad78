"""The search at one token count. It knows nothing of devices: `Judge` runs the candidates.

A choice's parts are separate launches, so each is varied alone against the same start, and the best are then joined.
"""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Protocol

from stoker.kernels.table_files import keys_of
from stoker.kernels.tables import Choice, Part

_BEAM = 2  # of the fastest so far, whose neighbours are tried
_HOPELESS = 1.5  # times as slow as the best start: such a kernel is not searched
_CLOSE = 1.1  # times as slow as the best: within the noise of one timing
_FINALISTS = 5
_MARGIN = 0.99  # a smaller gain is noise, so the default stays
_FALLBACK_STARTS = 8
_COUPLED = {"BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps", "num_stages", "task_weights", "threads"}

Reach = Callable[["Walk"], list[Part]]


class Judge(Protocol):
    def screen(self, choices: Sequence[Choice], deadline: float) -> list[float]:
        """Rough seconds for each. Infinite for one that is wrong, cannot run, or was not reached by the deadline."""

    def compare(self, choices: Sequence[Choice]) -> list[float]:
        """Careful seconds for choices that have passed `screen`."""


@dataclass(frozen=True)
class Family:
    """One kernel's candidates: a space for each part of a choice, and the choices to start from."""

    spaces: Sequence[Sequence[Part]]
    seeds: Sequence[Choice]


@dataclass(frozen=True)
class Found:
    choice: Choice
    seconds: float
    default_seconds: float  # infinite if the default is wrong, or cannot run


class Walk:
    """The search of one part's space."""

    def __init__(self, space: Sequence[Part], start: Part, seconds: float) -> None:
        self.times = {start: seconds}
        self._keys = {part: keys_of(part) for part in (*space, start)}
        axes = {key for keys in self._keys.values() for key in keys}
        values: dict[str, list[Any]] = {
            axis: sorted({keys[axis] for keys in self._keys.values() if axis in keys}) for axis in axes
        }
        self._places = {
            part: {axis: values[axis].index(value) for axis, value in keys.items()} for part, keys in self._keys.items()
        }

    def best(self, count: int) -> list[Part]:
        """Those that are close to the best."""
        ranked = sorted(self.times, key=self.times.__getitem__)
        return [part for part in ranked[:count] if self.times[part] <= _CLOSE * self.times[ranked[0]]]

    def untried(self) -> list[Part]:
        return [part for part in self._keys if part not in self.times]

    def nearby(self) -> list[Part]:
        """A step along one axis; failing that, along two, since a larger tile often needs more warps or fewer stages.

        A start from outside the space may have no such neighbour, and then its nearest are taken.
        """
        untried, beam = self.untried(), self.best(_BEAM)
        if len(self.times) == 1:
            lengths = {part: sum(self._steps(beam[0], part).values()) for part in untried}
            reach = max(1, min(lengths.values(), default=0))
            return [part for part in untried if lengths[part] <= reach]
        singles = [part for part in untried if any(sum(self._steps(near, part).values()) <= 1 for near in beam)]
        steps = ((part, self._steps(beam[0], part)) for part in untried)
        return singles or [part for part, each in steps if list(each.values()) == [1, 1] and each.keys() <= _COUPLED]

    def _steps(self, origin: Part, part: Part) -> dict[str, int]:
        """Where the origin leaves a vendor's option to the compiler, it stands at that option's first value."""
        there = self._places[origin]
        steps = {axis: abs(place - there.get(axis, 0)) for axis, place in self._places[part].items()}
        return {axis: count for axis, count in steps.items() if count}


def search(
    judge: Judge, default: Choice, families: Sequence[Family], deadline: float, reach: Reach = Walk.nearby
) -> Found | None:
    """None if nothing runs. The deadline is by `time.monotonic`; seeds and finalists are timed even after it."""
    seeds = _timed(judge, [default, *(seed for family in families for seed in family.seeds)], math.inf)
    starts = [(family, *_start(judge, family, seeds)) for family in families]
    fastest = min(seconds for _, _, seconds in starts)
    joined = [
        choice
        for family, start, seconds in sorted(starts, key=lambda each: each[2])
        if math.isfinite(seconds) and seconds <= _HOPELESS * fastest
        for choice in _climb(judge, family, start, seconds, deadline, reach)
    ]
    rough = _timed(judge, joined, math.inf) | seeds
    ranked = sorted((choice for choice in rough if math.isfinite(rough[choice])), key=rough.__getitem__)
    finalists = [choice for index, choice in enumerate(ranked) if index < _FINALISTS or choice == default]
    if not finalists:
        return None
    final = dict(zip(finalists, judge.compare(finalists), strict=True))
    winner = min(final, key=lambda choice: final[choice] * (_MARGIN if choice == default else 1))
    return Found(winner, final[winner], final.get(default, math.inf))


def _timed(judge: Judge, choices: Iterable[Choice], deadline: float) -> dict[Choice, float]:
    distinct = list(dict.fromkeys(choices))
    return dict(zip(distinct, judge.screen(distinct, deadline), strict=True))


def _start(judge: Judge, family: Family, seeds: dict[Choice, float]) -> tuple[Choice, float]:
    """The fastest seed, or if none runs, the fastest of the spaces' first tiles, which are their smallest."""
    times = {seed: seeds[seed] for seed in family.seeds}
    if min(times.values()) == math.inf:
        times |= _timed(judge, zip(*(space[:_FALLBACK_STARTS] for space in family.spaces), strict=False), math.inf)
    return min(times.items(), key=lambda each: each[1])


def _climb(judge: Judge, family: Family, start: Choice, seconds: float, deadline: float, reach: Reach) -> list[Choice]:
    """All parts take their steps in the same round, so that more kernels compile at once."""
    walks = [Walk(space, part, seconds) for space, part in zip(family.spaces, start, strict=True)]
    while time.monotonic() < deadline:
        moves = [(index, part) for index, walk in enumerate(walks) for part in reach(walk)]
        if not moves:
            break
        times = judge.screen([(*start[:index], part, *start[index + 1 :]) for index, part in moves], deadline)
        for (index, part), each in zip(moves, times, strict=True):
            walks[index].times[part] = each
    return list(product(*(walk.best(3) for walk in walks)))
