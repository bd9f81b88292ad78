"""Replays a trace through an expert cache that holds no weights. The work is native, and releases the GIL."""

from collections.abc import Iterator

import numpy as np

from stoker.experts.policy import HALF_LIFE_TOKENS, score_tables
from stoker.experts.trace import Trace
from stoker.kernels import _native

_NEVER = 1 << 43  # the next use of an expert that has none; kNever in csrc/simulator.cpp


class Simulator:
    """Simulates the `offload` cache, starting empty, with slots that each hold any expert. It is not thread-safe."""

    def __init__(self, layers: int, experts: int, slots: int, policy: str, half_life: int = HALF_LIFE_TOKENS) -> None:
        self._layers, self._experts = layers, experts
        slots = min(slots, layers * experts)
        tables = score_tables(policy, layers, half_life)
        self._cache = _native.SimulatedCache(layers, experts, slots, *tables) if slots else None

    def run(self, trace: Trace, next_uses: np.ndarray | None = None) -> np.ndarray:
        """Returns which routes missed, in the shape of `trace.experts`. Calls must cut a trace between steps.

        With `next_uses`, from `pieces_with_next_uses`, Belady's rule replaces the policy.
        """
        if (trace.experts.shape[1], trace.num_experts) != (self._layers, self._experts):
            raise ValueError(f"The trace is not of {self._layers} layers with {self._experts} experts each")
        missed = np.ones(trace.experts.shape, bool)
        if self._cache:
            self._cache.run(*_checked_arrays(trace), next_uses, missed)
        return missed


def belady(trace: Trace, slots: int) -> np.ndarray:
    """Returns which routes miss if the cache evicts the expert whose next use is furthest off, which is optimal."""
    simulator = Simulator(trace.experts.shape[1], trace.num_experts, slots, "lru")
    missed = np.empty(trace.experts.shape, bool)
    for piece, next_uses in pieces_with_next_uses(trace):
        missed[piece] = simulator.run(trace[piece], next_uses)
    return missed


def pieces_with_next_uses(trace: Trace) -> Iterator[tuple[slice, np.ndarray]]:
    """Yields each piece of the trace, together with the time at which each of its routes' experts is next used."""

    def look_back(piece: slice, upcoming: np.ndarray) -> np.ndarray:
        next_uses = np.empty(trace.experts[piece].shape, np.int64)
        _native.find_next_uses(*_checked_arrays(trace[piece]), piece.start, upcoming, next_uses)
        return next_uses

    # Keeping all these times would take four times the trace's memory. So a backward pass keeps only each expert's
    # first use after each piece, and a piece's times are computed again from that when it is yielded.
    pieces, first_uses = list(trace.pieces()), [np.full((trace.experts.shape[1], trace.num_experts), _NEVER)]
    for piece in reversed(pieces[1:]):
        first_uses.append(first_uses[-1].copy())
        look_back(piece, first_uses[-1])
    for piece in pieces:
        yield piece, look_back(piece, first_uses.pop())


def distinct_routes(trace: Trace) -> np.ndarray:
    """Returns a mask that selects one route for each distinct expert of a step and layer."""
    distinct = np.empty(trace.experts.shape, bool)
    _native.mark_distinct(*_checked_arrays(trace), distinct)
    return distinct


def miss_rate(trace: Trace, missed: np.ndarray, first_token: int = 0) -> float:
    """The share of routed experts that missed, each counted once per step and layer. It is 0 for no tokens."""
    active = distinct_routes(trace[first_token:])
    return int(np.count_nonzero(missed[first_token:] & active)) / max(1, int(np.count_nonzero(active)))


def _checked_arrays(trace: Trace) -> tuple[np.ndarray, np.ndarray, int]:
    """Validates a trace and returns its arrays for the native code, which checks nothing itself."""
    ids, step = np.ascontiguousarray(trace.experts, np.int16), np.ascontiguousarray(trace.step, np.int64)
    if len(step) != len(ids) or ids.min(initial=0) < 0 or ids.max(initial=0) >= trace.num_experts:
        raise ValueError(f"A trace needs a step for each token, and ids from 0 to {trace.num_experts - 1}")
    return ids, step, trace.num_experts
