"""Cache policies. A policy is two tables that say how a use raises an expert's score (see `kernels/placement.py`).

`frequency` counts an expert's uses, and halves the worth of each every HALF_LIFE_TOKENS. The score is the logarithm of
that count, in clock ticks, plus the clock. Time lowers all counts by the same factor, so decay needs no update to any
score. `gain` is the logarithm of a step's uses, and `lift` tabulates how to add two counts that are kept as logarithms.

With both tables zero, the score is the time of the last use, which gives `lru`.
"""

import math

HALF_LIFE_TOKENS = 12  # the best of 4 to 64 on recorded routing; `python -m benchmarks policy` checks that
_MAX_USES = 64  # more uses than this in one step add nothing
_MAX_HALF_LIVES = 8  # a use older than this adds nothing


def score_tables(policy: str, layers: int, half_life_tokens: int = HALF_LIFE_TOKENS) -> tuple[list[int], list[int]]:
    """Returns the tables `gain` and `lift`. The clock ticks once per layer."""
    if policy == "lru":
        return [0], [0]
    half_life = half_life_tokens * layers
    gain = [round(half_life * math.log2(max(uses, 1))) for uses in range(_MAX_USES + 1)]
    lift = [round(half_life * math.log2(1 + 2 ** (-gap / half_life))) for gap in range(_MAX_HALF_LIVES * half_life)]
    return gain, [*lift, 0]
