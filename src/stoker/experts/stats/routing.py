"""How skewed a run's routing is, as means over the layers that ran."""

from typing import Any

import numpy as np


def routing_figures(routes: np.ndarray, slots: int) -> dict[str, Any]:
    """`routes` is the number of routes to each expert, as [layers, experts]."""
    layers, experts = routes.shape
    counts = -np.sort(-routes[routes.any(1)])
    totals = counts.sum(1, keepdims=True)
    shares, seen = counts / totals, (counts > 0).sum(1)
    entropies = -(shares * np.log(np.where(counts > 0, shares, 1))).sum(1)
    return {
        "slots": slots,
        "slots_per_layer": slots / layers,
        "oracle_hit_at_slots": _mean(shares[:, : round(slots / layers)].sum(1)),
        "working_set_mean": _mean(seen),
        "working_set_max": int(seen.max(initial=0)),
        "experts_for_90pct": _mean((10 * counts.cumsum(1) < 9 * totals).sum(1) + 1),
        "norm_entropy": _mean(entropies / np.log(max(experts, 2))),
    }


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else 0.0
