"""Random routing, in which some experts are far more popular than others."""

import numpy as np

from stoker.experts.trace import Trace


def random_trace(steps, *, layers, experts, top_k, batches=(1,), seed=0):
    """Each step has one of the sizes in `batches`."""
    rng = np.random.default_rng(seed)
    sizes = rng.choice(batches, steps)
    liking = rng.exponential(rng.exponential(size=(layers, experts)), (sizes.sum(), layers, experts))
    sequence = np.concatenate([np.arange(size, dtype=np.int32) for size in sizes])
    return Trace(liking.argsort()[..., -top_k:].astype(np.int16), sequence, np.arange(steps).repeat(sizes), experts)
