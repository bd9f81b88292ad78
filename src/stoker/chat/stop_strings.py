"""Finds stop strings in a text that arrives a little at a time."""

from bisect import bisect_left
from collections.abc import Sequence


class StopStrings:
    """Passes text on up to the first stop string, and holds back any end of it that could become a stop string."""

    def __init__(self, stops: Sequence[str], includes_stop: bool = False) -> None:
        self.found: str | None = None
        self._stops, self._includes_stop = sorted(stops), includes_stop
        self._longest = max(map(len, stops), default=0)
        self._held = ""

    def add(self, new: str, may_stop: bool = True) -> str:
        """Returns the text that can now be sent. Without `may_stop`, a stop string that ends in `new` is plain text."""
        text = self._held + new
        starts = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops)
        if may_stop and (found := [(at, stop) for at, stop in starts if at >= 0]):
            (certain, self.found), self._held = min(found), ""
            certain += len(self.found) if self._includes_stop else 0
        else:
            certain = self._partial_match(text)
            self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """Returns the text that was held back. Call it once nothing can continue that text."""
        held, self._held = self._held, ""
        return held

    def _partial_match(self, text: str) -> int:
        """Returns the offset of the longest suffix of `text` that is a prefix of a stop string."""
        for at in range(max(0, len(text) - self._longest), len(text)):
            index = bisect_left(self._stops, text[at:])
            if index < len(self._stops) and self._stops[index].startswith(text[at:]):
                return at
        return len(text)
