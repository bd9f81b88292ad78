"""Lends blocks of unused KV pages to the expert cache, and takes them back as soon as needed. Host data only."""

from collections import Counter
from collections.abc import Sequence

from stoker.state.pages import PageAllocator

BLOCKS = 32  # in a pool; the first is never lent, so that a short request moves nothing
# If context is saved, a cached prefix is evicted after this many decode steps without a use. By then, the expert cache
# would have gained about as much time from its pages as loading the prefix again takes.
IDLE_STEPS = 512


def block_pages(pages: int) -> int:
    return -(-pages // BLOCKS)


def lendable_blocks(pages: int) -> range:
    """Returns the blocks that may be lent: all whole ones but the first."""
    return range(1, pages // block_pages(pages))


class LendingPages(PageAllocator):
    """Lent pages count as available. They are taken back before any cached prefix is evicted."""

    def __init__(self, page_ids: Sequence[int], evicts_idle_prefixes: bool) -> None:
        super().__init__(page_ids)
        self._ids, self._size = list(page_ids), block_pages(len(page_ids))
        self._block_of = {page: index // self._size for index, page in enumerate(page_ids)}
        self._evicts_idle_prefixes = evicts_idle_prefixes
        self._idle_since: dict[int, int] = {}
        self._decode_steps = 0
        self._lent: set[int] = set()
        self._told: frozenset[int] = frozenset()  # the lent blocks that the expert cache knows of
        self._has_new_blanks = True

    @property
    def available(self) -> int:
        return super().available + len(self._lent) * self._size

    def release(self, pages: Sequence[int]) -> None:
        super().release(pages)
        self._idle_since |= dict.fromkeys(pages, self._decode_steps)
        self._has_new_blanks = True

    def forget(self) -> None:
        super().forget()
        self._has_new_blanks = True

    def before_step(self, is_decode: bool) -> frozenset[int] | None:
        """Call it once a step has its pages. Returns the blocks that are lent from then on, if they have changed."""
        self._decode_steps += is_decode
        stale = self._decode_steps - IDLE_STEPS
        while self._evicts_idle_prefixes and self._idle and self._idle_since[next(iter(self._idle))] <= stale:
            self._blank.append(self._evict())
            self._has_new_blanks = True
        if self._has_new_blanks:
            self._lend()
        if self._lent == self._told:
            return None
        self._told = frozenset(self._lent)
        return self._told

    def _lend(self) -> None:
        blanks = Counter(map(self._block_of.__getitem__, self._blank))
        blank = {block for block, count in blanks.items() if block and count == self._size}
        # A block that was taken back may have been overwritten, so it is lent again only after the cache knows.
        self._lent |= blank - self._told
        # The lowest pages go out first, which keeps the others together.
        self._blank = sorted((page for page in self._blank if self._block_of[page] not in self._lent), reverse=True)
        self._has_new_blanks = bool(blank & self._told)

    def _take(self) -> int:
        if self._lent and not self._blank:
            self._lent.remove(block := min(self._lent))
            self._blank = self._ids[block * self._size :][: self._size][::-1]
        return super()._take()
