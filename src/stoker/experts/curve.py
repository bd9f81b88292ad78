"""A trace's miss rates for each policy and for Belady's rule, over several cache sizes."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from stoker.experts.simulator import Simulator, distinct_routes, pieces_with_next_uses
from stoker.experts.trace import Trace

_POLICIES = {"default": "frequency", "lru": "lru", "belady": "lru"}  # Belady's rule overrides its policy


def miss_curve(
    trace: Trace, sizes: Sequence[int], first_token: int, threads: int, progress: Callable[[int], None]
) -> dict[int, dict[str, float]]:
    """Returns the miss rate by cache size and then by rule. `progress` is called with each piece's number of tokens.

    All the caches go through the trace together, a piece at a time, so that no result as large as the trace is kept.
    """
    cases = [(slots, rule) for slots in sizes for rule in _POLICIES]
    layers = trace.experts.shape[1]
    simulators = [Simulator(layers, trace.num_experts, slots, _POLICIES[rule]) for slots, rule in cases]
    missing, active = np.zeros(len(cases), np.int64), 0
    with ThreadPoolExecutor(threads) as pool:
        for tokens, next_uses in pieces_with_next_uses(trace):
            piece, skipped = trace[tokens], max(0, first_token - tokens.start)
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
