"""Random routing, in which some experts are far more popular than others."""

import numpy as np

from stoker.experts.trace import Trace


def random_trace(steps, *, layers, experts, top_k, batches=(1,), seed=0):
    """Makes a trace in which each step's batch size is drawn from `batches`."""
    rng = np.random.default_rng(seed)
    sizes = rng.choice(batches, steps)
    preference = rng.exponential(rng.exponential(size=(layers, experts)), (sizes.sum(), layers, experts))
    sequence = np.concatenate([np.arange(size, dtype=np.int32) for size in sizes])
    return Trace(preference.argsort()[..., -top_k:].astype(np.int16), sequence, np.arange(steps).repeat(sizes), experts)
