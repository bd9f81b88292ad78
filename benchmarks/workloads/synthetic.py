"""Seeded routing for models of which we have no recorded trace. Its miss rates are fitted, not measured."""

from pathlib import Path

import numpy as np

from stoker.experts.simulator import Simulator, miss_rate
from stoker.experts.trace import Trace

_SEQUENCES, _SEQUENCE_TOKENS = 8, 768  # the protocol replays one sequence at batch 1, and all of them at batch 8
_TOKENS = _SEQUENCES * _SEQUENCE_TOKENS

# In A's trace, an expert's score is a sum of Gaussian parts with these variances. The first part is fixed, the second
# is drawn for each sequence, and each of the last two keeps a share of its value from one token to the next.
_MODEL_VARIANCE, _SEQUENCE_VARIANCE = 0.2, 0.12
_DRIFTS = (0.165, 0.98), (0.515, 0.51)  # the variance, and the share that is kept

_MAX_SKEW, _BISECTIONS = 8.0, 10


def qwen_trace(layers: int = 40, experts: int = 256, top_k: int = 8) -> Trace:
    """Returns workload A's trace, which is fitted to the routing statistics that were published for Qwen3.6."""
    rng = np.random.default_rng(0)

    def normal(variance: float) -> np.ndarray:
        return variance**0.5 * rng.standard_normal((layers, experts), np.float32)

    routes, popularity = np.empty((_SEQUENCES, _SEQUENCE_TOKENS, layers, top_k), np.int16), normal(_MODEL_VARIANCE)
    for sequence in routes:
        steady, drifts = popularity + normal(_SEQUENCE_VARIANCE), [normal(variance) for variance, _ in _DRIFTS]
        for token in sequence:
            for drift, (variance, kept) in zip(drifts, _DRIFTS, strict=True):
                drift[:] = kept * drift + normal(variance * (1 - kept**2))
            token[:] = np.sort((steady + sum(drifts)).argpartition(-top_k)[:, -top_k:])
    return trace_of(list(routes), experts)


def trace_with_miss_rate(layers: int, experts: int, top_k: int, slots: int, wanted: float) -> Trace:
    """Returns a trace on which a cache of `slots` misses about the `wanted` share of the routes.

    Tokens choose independently, by a log-normal popularity. A bisection finds that distribution's spread.
    """
    low, high = 0.0, _MAX_SKEW
    for _ in range(_BISECTIONS):
        skew = (low + high) / 2
        trace = _independent_routes(_SEQUENCE_TOKENS, layers, experts, top_k, skew)
        cache = Simulator(layers, experts, slots, "frequency")
        cache.run(trace)  # the protocol repeats these tokens, so its cache starts warm
        misses_too_often = miss_rate(trace, cache.run(trace), _SEQUENCE_TOKENS // 4) > wanted
        low, high = (skew, high) if misses_too_often else (low, skew)
    return _independent_routes(_TOKENS, layers, experts, top_k, (low + high) / 2)


def _independent_routes(tokens: int, layers: int, experts: int, top_k: int, skew: float) -> Trace:
    """Each layer has its own generator, so that a short trace is the start of a longer one."""
    routes = np.empty((tokens, layers, top_k), np.int16)
    for layer in range(layers):
        rng = np.random.default_rng(layer)
        popularity = np.exp(skew * rng.standard_normal(experts, np.float32))
        waits = rng.standard_exponential((tokens, experts), np.float32) / popularity
        routes[:, layer] = waits.argpartition(top_k - 1)[:, :top_k]
    return trace_of([routes], experts)


def trace_of(sequences: list[np.ndarray], experts: int) -> Trace:
    """Joins sequences, each of shape [tokens, layers, top-k], that were decoded one after another."""
    routes = np.concatenate(sequences).astype(np.int16)
    sequence = np.arange(len(sequences), dtype=np.int32).repeat([len(tokens) for tokens in sequences])
    return Trace(routes, sequence, np.arange(len(routes)), experts)


def save_trace(path: Path, trace: Trace) -> None:
    np.savez_compressed(path, experts=trace.experts, sequence=trace.sequence, num_experts=trace.num_experts)
