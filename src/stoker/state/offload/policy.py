"""Where to checkpoint, and whether a stored prefix comes sooner by loading or by computing it."""

import time
from collections import defaultdict
from collections.abc import Set

from stoker.state.layout import CHUNK_TOKENS

_THINNING = 4
_KEPT = 0.7  # of the earlier measurements, at each new one
_STALE_SECONDS = 60  # a tier that lost is never measured, so after this long it gets another try
_SLOWEST_TOK_S = 100  # stands in for prefill's speed until that is measured
_LEAST_PATIENCE_SECONDS = 5


def aligned(tokens: int) -> int:
    return tokens - tokens % CHUNK_TOKENS


def snapshot_positions(tokens: list[int], start: int, fork: int, marker_ids: Set[int]) -> list[int]:
    """Where a prompt that runs from `start` wants checkpoints, the most useful first.

    One is at its end, for the next turn. One is at `fork`, where it leaves a known prefix, since others may leave there
    too. The rest are before markers, the tokens that open turns and reasoning, which is where agents edit. An edit far
    back costs much anyway, so each is several times as far from the end as the one before.
    """
    end = aligned(len(tokens) - 1)
    places, before = [end, aligned(fork)], end
    while before > start + CHUNK_TOKENS:
        before -= CHUNK_TOKENS
        if not marker_ids.isdisjoint(tokens[before : before + CHUNK_TOKENS]):
            places.append(before)
            before = end - _THINNING * (end - before)
    return [place for place in dict.fromkeys(places) if place]


class Rate:
    """Seconds per unit, from recent measurements."""

    def __init__(self) -> None:
        self._units = self._seconds = self.measured_at = 0.0

    def add(self, units: float, seconds: float) -> None:
        self._units, self._seconds = _KEPT * self._units + units, _KEPT * self._seconds + seconds
        self.measured_at = time.monotonic()

    def seconds_for(self, units: float) -> float | None:
        return units * self._seconds / self._units if self._units else None


class LoadPolicy:
    def __init__(self, min_tokens: int | None) -> None:
        self.prefill = Rate()  # per token
        self.loads: defaultdict[str, Rate] = defaultdict(Rate)  # per byte, by tier
        self._min_tokens = min_tokens

    def should_load(self, tier: str, nbytes: int, tokens: int) -> bool:
        """Whether to load that many bytes, to save computing that many tokens."""
        if self._min_tokens is not None:
            return tokens >= self._min_tokens
        rate = self.loads[tier]
        is_stale = time.monotonic() > rate.measured_at + _STALE_SECONDS
        return is_stale or (rate.seconds_for(nbytes) or 0) <= self._recompute_seconds(tokens)

    def patience_seconds(self, tokens: int) -> float:
        """After this long a load is given up."""
        return max(_LEAST_PATIENCE_SECONDS, 2 * self._recompute_seconds(tokens))

    def _recompute_seconds(self, tokens: int) -> float:
        return self.prefill.seconds_for(tokens) or tokens / _SLOWEST_TOK_S
