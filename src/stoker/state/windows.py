"""Tracks which pages hold each state row's sliding window. Host data only."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from stoker.state.layout import pages_for, window_page_indices
from stoker.state.pages import NewPages


class WindowPages:
    """Given `StateLayout.window_pages` pages it never runs out, so admission does not have to count them.

    A snapshot's pages are full and never change, so rows share them by reference count.
    """

    def __init__(self, page_ids: Iterable[int], window: int) -> None:
        self._free = list(page_ids)
        self._window = window
        self._held: defaultdict[int, dict[int, int]] = defaultdict(dict)  # by row, then by index in its page table
        self._holders: Counter[int] = Counter()

    def pages(self, row: int) -> list[int]:
        """Returns the row's pages, the oldest first."""
        return list(self._held[row].values())

    def renew(self, row: int, position: int) -> None:
        """Gives a row fresh pages for the window that the token at `position` sees."""
        self._hold(row, {})
        self._hold(row, {index: self._free.pop() for index in window_page_indices(self._window, position)})

    def extend(self, row: int, start: int, end: int, restore_row: int | None = None) -> NewPages | None:
        """Takes any new pages for positions [start, end), after those of any snapshot in `restore_row`."""
        if start == 0 or restore_row is not None:
            self._hold(row, {})
        pages = {} if restore_row is None else dict(self._held[restore_row])
        new = (index for index in range(pages_for(start), pages_for(end)) if index not in self._held[row])
        pages |= {index: self._free.pop() for index in new}
        if not pages:
            return None
        self._hold(row, self._held[row] | pages)
        return NewPages(min(pages), list(pages.values()))

    def slide(self, row: int, end: int, snapshot_rows: Mapping[int, int]) -> None:
        """Shares each snapshot's window with its row, and frees the pages that the token at `end` no longer sees."""
        held = self._held[row]
        for position, target in snapshot_rows.items():
            self._hold(target, {index: held[index] for index in window_page_indices(self._window, position)})
        first = window_page_indices(self._window, end).start
        self._hold(row, {index: page for index, page in held.items() if index >= first})  # with the drafts' pages

    def _hold(self, row: int, pages: dict[int, int]) -> None:
        self._holders.update(pages.values())
        for page in self._held[row].values():
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)
        self._held[row] = pages
