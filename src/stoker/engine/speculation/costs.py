"""Learns what a decode step costs on this machine, at the current miss rate, from the steps that it runs."""

from typing import NamedTuple

import numpy as np


class StepWork(NamedTuple):
    """What a decode step has beyond a single row. Or, as *shares*: the time for one of each, over that row's time."""

    used_rows: float  # rows that run their experts
    unused_rows: float  # padding and dropped drafts, which run only the dense weights
    head_depth: float  # passes of the MTP head

    def time(self, shares: "StepWork") -> float:
        """Returns the step's expected time, as a multiple of a single row's."""
        return 1 + sum(count * share for count, share in zip(self, shares, strict=True))


_PRIOR = np.array(StepWork(used_rows=0.35, unused_rows=0.1, head_depth=0.1))
_RIDGE = np.diag(StepWork(used_rows=1.0, unused_rows=10.0, head_depth=10.0))  # only the first depends on the misses
_DECAY = 1 - 1 / 512  # of all earlier steps, at each new one
_RECENT_STEPS = 4
_REFIT_EVERY = 4
_OUTLIER = 2.0  # a step counts as at most this many times its expected time, since the process may have been paused
_LEAST_SHARE = 0.01


class StepCosts:
    """A linear model, fitted by ridge regression towards a prior.

    All steps are slow while the expert cache is cold, and drafts must not get the blame. So each step is compared with
    the few before it, and only those differences are fitted. Slow steps count less, since their times vary more.
    """

    def __init__(self, learns: bool = True) -> None:
        """Unless it `learns`, it keeps to the prior, and so does not depend on the clock."""
        self._learns = learns
        self.shares = StepWork(*_PRIOR.tolist())
        self._recent_work, self._recent_seconds = np.zeros(len(_PRIOR)), np.inf
        self._moments, self._products = np.zeros_like(_RIDGE), np.zeros(len(_PRIOR))
        self._steps = 0

    @property
    def hopeful_shares(self) -> StepWork:
        """The shares, but none above its prior."""
        return StepWork(*np.minimum(self.shares, _PRIOR).tolist())

    def add(self, work: StepWork, seconds: float) -> None:
        if not self._learns:
            return
        row_seconds = self._recent_seconds / StepWork(*self._recent_work).time(self.shares)
        expected = row_seconds * work.time(self.shares)
        if seconds * _OUTLIER**2 < expected:  # as at the first step, or after one that loaded kernels
            self._recent_work, self._recent_seconds = np.array(work, float), seconds
            return
        more_work, more_seconds = work - self._recent_work, min(seconds, _OUTLIER * expected) - self._recent_seconds
        weighted = more_work / (expected * self._recent_seconds)
        self._moments = _DECAY * self._moments + np.outer(weighted, more_work)
        self._products = _DECAY * self._products + weighted * more_seconds / row_seconds
        self._recent_work += more_work / _RECENT_STEPS
        self._recent_seconds += more_seconds / _RECENT_STEPS
        self._steps += 1
        if self._steps % _REFIT_EVERY == 0:
            ridge = _RIDGE / row_seconds**2
            shares = np.linalg.solve(self._moments + ridge, self._products + ridge @ _PRIOR)
            self.shares = StepWork(*np.maximum(shares, _LEAST_SHARE).tolist())
