"""Corrects the calibrated CPU costs from the times that the expert threads measure during real decode."""

import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from stoker.experts.calibration.costs import Calibration
from stoker.experts.host import CpuWork

WINDOW_STEPS = 16
PROBE_STEPS = 2
_LEAST_POSTS = 8  # that a fit needs
_RECENT_FITS = 3  # the median of this many fits is used, so that one stall changes nothing
_DAMPING = 0.5
_PRIOR_VARIANCE = 0.05  # in experts squared; posts that differ less than this in size say little about the slope
_LEAST_SLOPE_SHARE = 0.1  # at least this share of a post's time is put down to its experts
_PROBE_BACKOFF, _MAX_IDLE_WINDOWS = 4, 256
_LARGE_CHANGE = 1.5  # the cost per token follows the other costs only if they change by this factor

Apply = Callable[[Calibration, Calibration], None]  # sets the costs by which decode and prefill split their misses


def fit(work: CpuWork, prior: Calibration) -> tuple[float, float]:
    """Fits the start cost and the cost per expert by least squares. The line always meets the posts' mean time."""
    unit = prior.expert_bytes
    experts, seconds = work.short_bytes / unit / work.posts, work.short_seconds / work.posts
    variance = max(0.0, work.bytes_squared / unit**2 / work.posts - experts**2)
    covariance = work.byte_seconds / unit / work.posts - experts * seconds
    # `load` is the rule's cost for these posts' experts over its cost at one token.
    load = max(1.0, work.token_bytes / work.short_bytes * prior.cpu_token_seconds / prior.cpu_expert_seconds)
    expected = load * prior.cpu_expert_seconds
    scaled = expected * seconds / (prior.cpu_start_seconds + expected * experts)
    slope = (covariance + _PRIOR_VARIANCE * scaled) / (variance + _PRIOR_VARIANCE)
    slope = min(max(slope, _LEAST_SLOPE_SHARE * seconds / experts), seconds / experts)
    return max(0.0, seconds - slope * experts), slope / load


class Corrector:
    """Refits the costs every WINDOW_STEPS decode steps. The engine calls `step` after each launch; it never blocks.

    A CPU that looks too slow gets no work, so a wrong estimate could never be corrected. After a window without work,
    the CPU is therefore *probed*: for a few steps, the split treats it as faster than the PCIe link. The interval
    between probes grows each time.
    """

    def __init__(self, calibration: Calibration, work: Callable[[], CpuWork], apply: Apply) -> None:
        """`work` returns the expert threads' sums so far."""
        self.calibration = self._initial = calibration
        self._work, self._apply = work, apply
        self._seen = work()
        self._fits: deque[tuple[float, float]] = deque(maxlen=_RECENT_FITS)
        self._forget_fits()
        self._steps = 0
        self._probing = False
        self._idle_windows, self._windows_per_probe = 0, 1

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
        if self._idle_windows >= self._windows_per_probe:
            self._probe()

    def _move_towards(self, start: float, expert: float) -> None:
        self._fits.append((start, expert))
        start, expert = map(statistics.median, zip(*self._fits, strict=True))
        now = self.calibration
        start = now.cpu_start_seconds + _DAMPING * (start - now.cpu_start_seconds)
        self._set(start, now.cpu_expert_seconds + _DAMPING * (expert - now.cpu_expert_seconds))

    def _take_if_faster(self, start: float, expert: float) -> None:
        """Accepts a probe's fit only if it is faster, since a stall can make a probe slower but never faster."""
        if start + expert < self.calibration.cpu_start_seconds + self.calibration.cpu_expert_seconds:
            self._set(start, expert)
            self._forget_fits()

    def _probe(self) -> None:
        self._probing, self._idle_windows = True, 0
        self._windows_per_probe = min(_PROBE_BACKOFF * self._windows_per_probe, _MAX_IDLE_WINDOWS)
        cost = min(self.calibration.link_seconds, self.calibration.cpu_expert_seconds) / 2
        eager = replace(self.calibration, cpu_start_seconds=0.0, cpu_expert_seconds=cost, cpu_token_seconds=0.0)
        self._apply(eager, self.calibration)

    def _set(self, start: float, expert: float) -> None:
        """Applies new costs. Decode says little about the cost per token, so only a large change scales that too."""
        first = self._initial
        change = (start + expert) / (first.cpu_start_seconds + first.cpu_expert_seconds)
        token = min(expert, first.cpu_token_seconds * (1 if 1 / _LARGE_CHANGE < change < _LARGE_CHANGE else change))
        self.calibration = replace(first, cpu_start_seconds=start, cpu_expert_seconds=expert, cpu_token_seconds=token)
        self._apply(self.calibration, self.calibration)

    def _forget_fits(self) -> None:
        self._fits.extend([(self.calibration.cpu_start_seconds, self.calibration.cpu_expert_seconds)] * _RECENT_FITS)
