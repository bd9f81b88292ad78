"""A trace's miss rates for each policy and for Belady's rule, over several cache sizes."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from stoker.experts.simulator import Simulator, distinct_routes, foresee
from stoker.experts.trace import Trace

_POLICIES = {"default": "frequency", "lru": "lru", "belady": "lru"}  # Belady's rule overrides its policy


def miss_curve(
    trace: Trace, sizes: Sequence[int], first_token: int, threads: int, progress: Callable[[int], None]
) -> dict[int, dict[str, float]]:
    """`miss_rate` by slots, then by rule. `progress` is told of each number of tokens done.

    All caches take the trace together, a piece at a time, so that no result as large as the trace is kept.
    """
    cases = [(slots, rule) for slots in sizes for rule in _POLICIES]
    layers = trace.experts.shape[1]
    simulators = [Simulator(layers, trace.num_experts, slots, _POLICIES[rule]) for slots, rule in cases]
    missing, active = np.zeros(len(cases), np.int64), 0
    with ThreadPoolExecutor(threads) as pool:
        for span, next_uses in foresee(trace):
            piece, skipped = trace[span], max(0, first_token - span.start)
            runs = [
                pool.submit(simulator.run, piece, next_uses if rule == "belady" else None)
                for simulator, (_, rule) in zip(simulators, cases, strict=True)
            ]
            counted = distinct_routes(piece[skipped:])
            missing += [np.count_nonzero(run.result()[skipped:] & counted) for run in runs]
            active += int(np.count_nonzero(counted))
            progress(len(piece))
    rates = dict(zip(cases, (missing / active).tolist(), strict=True))
    return {slots: {rule: rates[slots, rule] for rule in _POLICIES} for slots in sizes}
