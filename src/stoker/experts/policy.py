"""Cache policies. A policy is only the two tables by which a use raises a score (see `kernels/placement.py`).

`frequency` counts uses, each halving in worth every HALF_LIFE_TOKENS. A score is the logarithm of that count,
in clock ticks, plus the clock: time lowers all counts alike, so scores need no update to decay. Adding a use is then
a logarithmic sum, which `lift` tabulates. With both tables zero, a score is the time of the last use, which is `lru`.
"""

import math

HALF_LIFE_TOKENS = 12  # the best of 4 to 64 on recorded routing; benchmarks/policy.py checks that
_MAX_USES = 64  # in one step
_MAX_HALF_LIVES = 8  # a use older than this adds nothing


def score_tables(policy: str, layers: int) -> tuple[list[int], list[int]]:
    """`gain` and `lift`. The clock ticks once per layer."""
    if policy == "lru":
        return [0], [0]
    half_life = HALF_LIFE_TOKENS * layers
    gain = [round(half_life * math.log2(max(uses, 1))) for uses in range(_MAX_USES + 1)]
    lift = [round(half_life * math.log2(1 + 2 ** (-gap / half_life))) for gap in range(_MAX_HALF_LIVES * half_life)]
    return gain, [*lift, 0]
