"""The measured split against fixed fetch caps, switched in place on one engine."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict

from speed_engines import Engines, Result, Workload

from stoker.bench.protocol import Bench
from stoker.experts.calibration.costs import split_rule
from stoker.experts.executor import HybridDecodeExecutor
from stoker.kernels.placement import NO_CAP, SplitRule

# By batch: the tokens of a run, and the caps to try.
_RUNS = {1: (128, (NO_CAP, 2, 1, 0)), 8: (32, (NO_CAP, 24, 20, 16, 12, 8, 6, 4, 2))}
_SETTLING_TOKENS = 192  # for the correction
_LEAD_IN_TOKENS, _LEAD_IN_START = 24, 400
_PAST_THE_BEST = 0.9


@contextmanager
def fixed_cap(bench: Bench, cap: int) -> Iterator[None]:
    """As `--moe-hybrid-max-fetch`. The engine must be idle at both ends."""
    calibrated = bench.engine.backend.calibrated
    corrector = calibrated.corrector if calibrated else None
    if calibrated:
        calibrated.corrector = None
    _set_rule(bench, SplitRule(max_fetches=cap))
    try:
        yield
    finally:
        if calibrated:
            calibrated.corrector = corrector
        _set_rule(bench, split_rule(calibrated.latest if calibrated else None))


def _set_rule(bench: Bench, rule: SplitRule) -> None:
    for executor in filter(None, (bench.engine.backend.decode, bench.engine.backend.clocked_decode)):
        assert isinstance(executor, HybridDecodeExecutor)
        executor.set_rule(rule)


def split(workload: Workload, engines: Engines) -> Iterator[Result]:
    """Caps go down until they are past their best. `auto` runs before and after them, and its mean counts."""
    bench = engines.start(workload)
    bench.decode(1, engines.tokens(_SETTLING_TOKENS))
    for batch, (tokens, caps) in _RUNS.items():
        bench.warm_up(batch)
        auto, fixed = [_speed(engines, bench, batch, tokens, None)], {}
        for cap in caps:
            fixed["all" if cap == NO_CAP else str(cap)] = speed = _speed(engines, bench, batch, tokens, cap)
            if speed < _PAST_THE_BEST * max(fixed.values()):
                break
        auto.append(_speed(engines, bench, batch, tokens, None))
        calibrated = bench.engine.backend.calibrated
        yield {
            "threads": bench.engine.plan.cpu_threads,
            "batch": batch,
            "auto_tok_s": auto,
            "fixed_tok_s": fixed,
            "of_best": round(statistics.mean(auto) / max(fixed.values()), 3),
            "rule": asdict(split_rule(calibrated.latest if calibrated else None)),
        }


def _speed(engines: Engines, bench: Bench, batch: int, tokens: int, cap: int | None) -> float:
    """Each run follows the same other routes, so that none finds its own experts cached by the one before."""
    with fixed_cap(bench, NO_CAP):
        bench.decode_step(1, engines.tokens(_LEAD_IN_TOKENS), 1, trace_start=-_LEAD_IN_START)
    with nullcontext() if cap is None else fixed_cap(bench, cap):
        return round(bench.decode(batch, engines.tokens(tokens))[0], 1)
