"""Lends blocks of unused KV pages to the expert cache, and takes them back when they are needed. Host data only."""

from collections import Counter
from collections.abc import Sequence

from stoker.state.pages import PageAllocator

BLOCKS = 32  # in the KV pool. The first is never lent, so that a short request takes nothing back from the cache
# If context is saved, a cached prefix is evicted after this many decode steps without a use. By then, the expert cache
# would have gained about as much time from its pages as loading the prefix again takes.
IDLE_STEPS = 512


def block_pages(pages: int) -> int:
    return -(-pages // BLOCKS)


def lendable_blocks(pages: int) -> range:
    """Returns the blocks that may be lent: all whole ones but the first."""
    return range(1, pages // block_pages(pages))


class LendingPages(PageAllocator):
    """A page allocator that lends its free blocks.

    Lent pages count as available, and are taken back before any cached prefix is evicted.
    """

    def __init__(self, page_ids: Sequence[int], evicts_idle_prefixes: bool) -> None:
        super().__init__(page_ids)
        self._ids, self._block_pages = list(page_ids), block_pages(len(page_ids))
        self._block_of = {page: index // self._block_pages for index, page in enumerate(page_ids)}
        self._evicts_idle_prefixes = evicts_idle_prefixes
        self._idle_since: dict[int, int] = {}
        self._decode_steps = 0
        self._lent: set[int] = set()
        self._announced: frozenset[int] = frozenset()  # the lent blocks that the expert cache knows of
        self._has_new_free_pages = True

    @property
    def available(self) -> int:
        return super().available + len(self._lent) * self._block_pages

    def release(self, pages: Sequence[int]) -> None:
        super().release(pages)
        self._idle_since |= dict.fromkeys(pages, self._decode_steps)
        self._has_new_free_pages = True

    def forget(self) -> None:
        super().forget()
        self._has_new_free_pages = True

    def before_step(self, is_decode: bool) -> frozenset[int] | None:
        """Call it once a step has its pages. Returns the blocks that are lent from then on, if they have changed."""
        self._decode_steps += is_decode
        stale = self._decode_steps - IDLE_STEPS
        while self._evicts_idle_prefixes and self._idle and self._idle_since[next(iter(self._idle))] <= stale:
            self._free.append(self._evict())
            self._has_new_free_pages = True
        if self._has_new_free_pages:
            self._lend()
        if self._lent == self._announced:
            return None
        self._announced = frozenset(self._lent)
        return self._announced

    def _lend(self) -> None:
        free_pages = Counter(map(self._block_of.__getitem__, self._free))
        free_blocks = {block for block, count in free_pages.items() if block and count == self._block_pages}
        # A block that was taken back may have been overwritten, so the cache must hear that before it is lent again.
        self._lent |= free_blocks - self._announced
        # The lowest pages are allocated first, which leaves the higher blocks free to be lent.
        self._free = sorted((page for page in self._free if self._block_of[page] not in self._lent), reverse=True)
        self._has_new_free_pages = bool(free_blocks & self._announced)

    def _take(self) -> int:
        if self._lent and not self._free:
            self._lent.remove(block := min(self._lent))
            self._free = self._ids[block * self._block_pages :][: self._block_pages][::-1]
        return super()._take()
