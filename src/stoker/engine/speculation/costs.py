"""Learns what a decode step costs on this machine, at the current miss rate, from the steps that it runs."""

from typing import NamedTuple

import numpy as np


class StepWork(NamedTuple):
    """What a decode step has beyond a single row. Or, as costs: the time for one of each, as a share of that row's."""

    used_rows: float  # rows that run their experts
    unused_rows: float  # padding and dropped drafts, which run only the dense weights
    head_depth: float  # passes of the MTP head


_PRIOR = np.array([1.0, *StepWork(used_rows=0.35, unused_rows=0.1, head_depth=0.1)])
_PRIOR_STEPS = 2.0
_DECAY = 1 - 1 / 512  # of all earlier steps, at each new one
_REFIT_EVERY = 8
_OUTLIER = 3.0  # a step counts as at most this many times its expected time, since the process may have been paused
_LEAST_SHARE = 0.01


class StepCosts:
    """A linear model, fitted by ridge regression towards the prior's proportions.

    Old steps fade. If drafts have stopped because rows were dear, the estimate thus drifts back to the prior, and they
    are tried again.
    """

    def __init__(self, learns: bool = True) -> None:
        """Unless it `learns`, it keeps to the prior, and so does not depend on the clock."""
        self._learns = learns
        self.shares = StepWork(*_PRIOR[1:].tolist())
        self._row_seconds = np.inf
        self._moments, self._products = np.zeros((len(_PRIOR), len(_PRIOR))), np.zeros(len(_PRIOR))
        self._steps = 0

    def of(self, work: StepWork) -> float:
        """Returns a step's expected time, as a multiple of a single row's."""
        return 1 + sum(count * share for count, share in zip(work, self.shares, strict=True))

    def add(self, work: StepWork, seconds: float) -> None:
        if not self._learns:
            return
        counts = np.array([1.0, *work])
        self._moments = _DECAY * self._moments + np.outer(counts, counts)
        self._products = _DECAY * self._products + counts * min(seconds, _OUTLIER * self._row_seconds * self.of(work))
        self._steps += 1
        if self._steps % _REFIT_EVERY == 0:
            self._refit()

    def _refit(self) -> None:
        prior = _PRIOR * (_PRIOR @ self._products) / (_PRIOR @ self._moments @ _PRIOR)
        ridge = _PRIOR_STEPS * np.eye(len(_PRIOR))
        seconds = np.linalg.solve(self._moments + ridge, self._products + ridge @ prior)
        self._row_seconds = max(seconds[0], prior[0] / _OUTLIER)
        self.shares = StepWork(*np.maximum(seconds[1:] / self._row_seconds, _LEAST_SHARE).tolist())
