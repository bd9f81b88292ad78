"""Which pages hold each row's sliding window. Host data only."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from stoker.kernels.ops import PAGE_TOKENS
from stoker.state.profile import pages_for

Span = tuple[int, int, int]  # a row, and the positions [start, end) that it has in a step


class WindowPages:
    """With `Profile.window_pages` pages it never runs out, so the scheduler need not know of it."""

    def __init__(self, page_ids: Iterable[int], window: int) -> None:
        self._free = list(page_ids)
        self._window = window
        self._held: defaultdict[int, deque[int]] = defaultdict(deque)  # by row, the oldest first

    def advance(self, spans: Sequence[Span]) -> list[tuple[int, int, list[int]]]:
        """Takes a whole step. Returns each row that has new pages, the place of the first, and those pages."""
        added = []
        for row, start, end in spans:
            if start == 0:
                self._keep(row, 0)
            if pages := [self._free.pop() for _ in range(pages_for(start), pages_for(end))]:
                self._held[row] += pages
                added.append((row, pages_for(start), pages))
        for row, _, end in spans:  # only now, since this step still reads what the next one will not
            self._keep(row, pages_for(end) - max(0, end + 1 - self._window) // PAGE_TOKENS)
        return added

    def _keep(self, row: int, count: int) -> None:
        while len(self._held[row]) > count:
            self._free.append(self._held[row].popleft())
