"""Decides where to take snapshots, and whether loading a stored prefix is faster than computing it."""

import time
from collections import defaultdict
from collections.abc import Set

from stoker.state.layout import CHUNK_TOKENS

_THINNING = 4  # each snapshot in the history is this many times as far from the end as the one after it
_DECAY = 0.7  # the weight that earlier measurements keep at each new one
_STALE_SECONDS = 60  # a tier that seems too slow is never measured again, so after this long it gets another try
_SLOWEST_TOK_S = 100  # stands in for prefill's speed until that is measured
_LEAST_PATIENCE_SECONDS = 5


def aligned(tokens: int) -> int:
    """Rounds down to whole chunks."""
    return tokens - tokens % CHUNK_TOKENS


def snapshot_positions(tokens: list[int], start: int, fork: int, marker_ids: Set[int]) -> list[int]:
    """Lists the positions at which to snapshot a prompt that is computed from `start` on, the most useful first.

    - One is at the prompt's end, for the next turn.
    - One is at `fork`, where the prompt departs from a known prefix, since other prompts may depart there too.
    - The rest precede markers (the tokens that open turns and reasoning), which is where agents edit their history.
      An edit far back is expensive anyway, so these get sparser towards the start.
    """
    end = aligned(len(tokens) - 1)
    positions, before = [end, aligned(fork)], end
    while before > start + CHUNK_TOKENS:
        before -= CHUNK_TOKENS
        if not marker_ids.isdisjoint(tokens[before : before + CHUNK_TOKENS]):
            positions.append(before)
            before = end - _THINNING * (end - before)
    return [position for position in dict.fromkeys(positions) if position]


class Rate:
    """A moving average of the seconds that one unit of work takes."""

    def __init__(self) -> None:
        self._units = self._seconds = self.measured_at = 0.0

    def add(self, units: float, seconds: float) -> None:
        self._units, self._seconds = _DECAY * self._units + units, _DECAY * self._seconds + seconds
        self.measured_at = time.monotonic()

    def seconds_for(self, units: float) -> float | None:
        return units * self._seconds / self._units if self._units else None


class LoadPolicy:
    def __init__(self, min_tokens: int | None) -> None:
        self.prefill = Rate()  # per token
        self.loads: defaultdict[str, Rate] = defaultdict(Rate)  # per byte, by tier
        self._min_tokens = min_tokens

    def should_load(self, tier: str, nbytes: int, tokens: int) -> bool:
        """Whether to load `nbytes` from a tier rather than compute `tokens`."""
        if self._min_tokens is not None:
            return tokens >= self._min_tokens
        rate = self.loads[tier]
        is_stale = time.monotonic() > rate.measured_at + _STALE_SECONDS
        return is_stale or (rate.seconds_for(nbytes) or 0) <= self._recompute_seconds(tokens)

    def patience_seconds(self, tokens: int) -> float:
        """The time after which a load of this many tokens is given up."""
        return max(_LEAST_PATIENCE_SECONDS, 2 * self._recompute_seconds(tokens))

    def _recompute_seconds(self, tokens: int) -> float:
        return self.prefill.seconds_for(tokens) or tokens / _SLOWEST_TOK_S
