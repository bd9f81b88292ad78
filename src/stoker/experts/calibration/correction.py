"""Corrects the CPU's costs from what its threads take in real decode."""

import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from stoker.experts.calibration.costs import Calibration
from stoker.experts.host import CpuWork

WINDOW_STEPS = 16
PROBE_STEPS = 2
_LEAST_POSTS = 8  # for a fit
_RECENT_FITS = 3  # whose median counts, so that one stall changes nothing
_DAMPING = 0.5
_PRIOR_VARIANCE = 0.05  # in experts squared; posts that differ less than this in size say little about the slope
_LEAST_SLOPE_SHARE = 0.1  # of a post's time
_PROBE_BACKOFF, _MAX_IDLE_WINDOWS = 4, 256
_LARGE_CHANGE = 1.5

Apply = Callable[[Calibration, Calibration], None]  # makes later decode and prefill steps split by these


def fit(work: CpuWork, prior: Calibration) -> tuple[float, float]:
    """The start cost and the cost per expert, by least squares. Both together always give the posts' mean time."""
    unit = prior.expert_bytes
    experts, seconds = work.short_bytes / unit / work.posts, work.short_seconds / work.posts
    variance = max(0.0, work.bytes_squared / unit**2 / work.posts - experts**2)
    covariance = work.byte_seconds / unit / work.posts - experts * seconds
    # What the rule charges for an expert with as many tokens as these had, over what it charges with one.
    load = max(1.0, work.token_bytes / work.short_bytes * prior.cpu_token_seconds / prior.cpu_expert_seconds)
    expected = load * prior.cpu_expert_seconds
    scaled = expected * seconds / (prior.cpu_start_seconds + expected * experts)
    slope = (covariance + _PRIOR_VARIANCE * scaled) / (variance + _PRIOR_VARIANCE)
    slope = min(max(slope, _LEAST_SLOPE_SHARE * seconds / experts), seconds / experts)
    return max(0.0, seconds - slope * experts), slope / load


class Corrector:
    """The engine's thread calls `step` after each decode step that it launches. Nothing here waits for the device.

    A CPU that looks too slow gets no work, and so could never be found faster. After a window without work it is
    therefore *probed*: for a few steps the split takes it to be faster than the link. Each probe waits
    longer than the last.
    """

    def __init__(self, calibration: Calibration, work: Callable[[], CpuWork], apply: Apply) -> None:
        """`work` gives the worker's sums so far."""
        self.calibration = self._initial = calibration
        self._work, self._apply = work, apply
        self._seen = work()
        self._fits: deque[tuple[float, float]] = deque(maxlen=_RECENT_FITS)
        self._forget_fits()
        self._steps = 0
        self._probing = False
        self._idle_windows, self._patience = 0, 1

    def step(self) -> None:
        self._steps += 1
        if self._probing and self._steps == PROBE_STEPS:
            self._apply(self.calibration, self.calibration)
        if self._steps == WINDOW_STEPS:
            self._steps = 0
            self._end_window()

    def _end_window(self) -> None:
        total, probed, self._probing = self._work(), self._probing, False
        work = total - self._seen
        if work.posts >= (1 if probed else _LEAST_POSTS) and work.short_bytes > 0 and work.short_seconds > 0:
            self._seen, self._idle_windows = total, 0
            (self._take_if_faster if probed else self._move_towards)(*fit(work, self.calibration))
            return
        self._idle_windows += 1
        if self._idle_windows >= self._patience:
            self._probe()

    def _move_towards(self, start: float, expert: float) -> None:
        self._fits.append((start, expert))
        start, expert = map(statistics.median, zip(*self._fits, strict=True))
        now = self.calibration
        start = now.cpu_start_seconds + _DAMPING * (start - now.cpu_start_seconds)
        self._set(start, now.cpu_expert_seconds + _DAMPING * (expert - now.cpu_expert_seconds))

    def _take_if_faster(self, start: float, expert: float) -> None:
        """A stall can only have added to the probe's time."""
        if start + expert < self.calibration.cpu_start_seconds + self.calibration.cpu_expert_seconds:
            self._set(start, expert)
            self._forget_fits()

    def _probe(self) -> None:
        self._probing, self._idle_windows = True, 0
        self._patience = min(_PROBE_BACKOFF * self._patience, _MAX_IDLE_WINDOWS)
        cost = min(self.calibration.link_seconds, self.calibration.cpu_expert_seconds) / 2
        eager = replace(self.calibration, cpu_start_seconds=0.0, cpu_expert_seconds=cost, cpu_token_seconds=0.0)
        self._apply(eager, self.calibration)

    def _set(self, start: float, expert: float) -> None:
        """Decode hardly shows the cost per token. That follows only a change too large to be the others' alone."""
        first = self._initial
        change = (start + expert) / (first.cpu_start_seconds + first.cpu_expert_seconds)
        token = min(expert, first.cpu_token_seconds * (1 if 1 / _LARGE_CHANGE < change < _LARGE_CHANGE else change))
        self.calibration = replace(first, cpu_start_seconds=start, cpu_expert_seconds=expert, cpu_token_seconds=token)
        self._apply(self.calibration, self.calibration)

    def _forget_fits(self) -> None:
        self._fits.extend([(self.calibration.cpu_start_seconds, self.calibration.cpu_expert_seconds)] * _RECENT_FITS)
