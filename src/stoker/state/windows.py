"""Which pages hold each row's sliding window. Host data only."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from stoker.state.layout import pages_for, window_places


class Span(NamedTuple):
    """A row's positions [start, end) in a step."""

    row: int
    start: int
    end: int
    checkpoint: int | None = None  # the row that it goes on from
    marks: Mapping[int, int] = {}  # the rows that become checkpoints, by their places in (start, end]


class WindowPages:
    """With `StateLayout.window_pages` pages it never runs out, so the scheduler need not know of it.

    A checkpoint's pages are full and never change, so rows share them.
    """

    def __init__(self, page_ids: Iterable[int], window: int) -> None:
        self._free = list(page_ids)
        self._window = window
        self._held: defaultdict[int, dict[int, int]] = defaultdict(dict)  # by row, then by place in the sequence
        self._holders: Counter[int] = Counter()

    def pages(self, row: int) -> list[int]:
        """The oldest first."""
        return list(self._held[row].values())

    def renew(self, row: int, tokens: int) -> None:
        """Gives a row pages of its own for the window that follows `tokens`."""
        self._hold(row, {})
        self._hold(row, {place: self._free.pop() for place in window_places(self._window, tokens)})

    def advance(self, spans: Sequence[Span]) -> list[tuple[int, int, list[int]]]:
        """Takes a whole step. Returns each row that has new pages, the place of the first, and those pages."""
        added = []
        for row, start, end, checkpoint, _ in spans:
            if start == 0 or checkpoint is not None:
                self._hold(row, {})
            pages = {} if checkpoint is None else dict(self._held[checkpoint])
            pages |= {place: self._free.pop() for place in range(pages_for(start), pages_for(end))}
            if pages:
                self._hold(row, self._held[row] | pages)
                added.append((row, min(pages), list(pages.values())))
        for row, _, end, _, marks in spans:  # only now, since this step still reads what the next one will not
            for tokens, target in (*marks.items(), (end, row)):
                self._hold(target, {place: self._held[row][place] for place in window_places(self._window, tokens)})
        return added

    def _hold(self, row: int, pages: dict[int, int]) -> None:
        self._holders.update(pages.values())
        for page in self._held[row].values():
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)
        self._held[row] = pages
