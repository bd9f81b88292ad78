"""Seeded routing for a model of which no trace was recorded."""

import numpy as np

from stoker.experts.simulator import Simulator, miss_rate
from stoker.experts.trace import Trace

_TOKENS = 6144
_REPLAYED = 768  # by the protocol at batch 1, again and again
_MOST_SKEW, _HALVINGS = 8.0, 10


def synthetic_trace(layers: int, experts: int, top_k: int, slots: int, wanted_miss_rate: float) -> Trace:
    """Tokens choose independently, by a log-normal popularity whose spread gives about that miss rate."""
    least, most = 0.0, _MOST_SKEW
    for _ in range(_HALVINGS):
        skew = (least + most) / 2
        trace, cache = _draw(_REPLAYED, layers, experts, top_k, skew), Simulator(layers, experts, slots, "frequency")
        cache.run(trace)
        is_even = miss_rate(trace, cache.run(trace), _REPLAYED // 4) > wanted_miss_rate
        least, most = (skew, most) if is_even else (least, skew)
    return _draw(_TOKENS, layers, experts, top_k, (least + most) / 2)


def _draw(tokens: int, layers: int, experts: int, top_k: int, skew: float) -> Trace:
    """A shorter draw is the start of a longer one."""
    routes = np.empty((tokens, layers, top_k), np.int16)
    for layer in range(layers):
        rng = np.random.default_rng(layer)
        popularity = np.exp(skew * rng.standard_normal(experts, np.float32))
        waits = rng.standard_exponential((tokens, experts), np.float32) / popularity
        routes[:, layer] = waits.argpartition(top_k - 1)[:, :top_k]
    return Trace(routes, np.zeros(tokens, np.int32), np.arange(tokens), experts)
