"""The page allocator and the prefix cache: who holds each KV page, and which prefix a full one has. Host data only.

Page keys also name the entries in users' stores, so the way that they are made must not change.
"""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from stoker.kernels.ops import PAGE_TOKENS


class NewPages(NamedTuple):
    """Entries for a page table, from index `first` on."""

    first: int
    ids: list[int]


def extend_keys(
    keys: list[bytes], tokens: Sequence[int], salt: str = "", images: Mapping[int, bytes] | None = None
) -> None:
    """Adds a key for each full page of `tokens` that has none. A key hashes its page and the key before it.

    For the first page, the hash of the salt, if any, serves as the key before it. That hash is longer than a key, so no
    salt can stand in for another request's earlier pages.

    Two images of one size have the same tokens, so a page also hashes the digests that `images` has for its index.
    """
    for index in range(len(keys), len(tokens) // PAGE_TOKENS):
        page = array("i", tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS])
        before = keys[-1] if keys else hashlib.sha256(salt.encode(errors="surrogatepass")).digest() if salt else b""
        digests = images.get(index, b"") if images else b""
        key = hashlib.blake2b(before + page.tobytes() + digests, digest_size=16, person=b"images" if digests else b"")
        keys.append(key.digest())


def key_at(keys: Sequence[bytes], tokens: int) -> bytes:
    """Returns the key of the prefix of this many tokens, which must be whole pages."""
    return keys[tokens // PAGE_TOKENS - 1]


class PageAllocator:
    """A page that nobody holds keeps its key, and can be shared again, until its memory is needed.

    State rows have an allocator of this class too. A row with a key is a snapshot.
    """

    def __init__(self, page_ids: Sequence[int]) -> None:
        self.total = len(page_ids)
        self._free = list(reversed(page_ids))  # pages with neither a key nor a holder
        self._idle: OrderedDict[int, None] = OrderedDict()  # pages with a key and no holder, the oldest first
        self._holders: Counter[int] = Counter()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """Returns the pages of the longest cached prefix, without holding them."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def has_room(self, shared: Sequence[int], count: int) -> bool:
        """Whether `acquire` would succeed."""
        return count + sum(page in self._idle for page in shared) <= self.available

    def acquire(self, shared: Sequence[int], count: int) -> list[int] | None:
        """Holds `shared` and `count` new pages and returns them all, or holds nothing and returns None."""
        if not self.has_room(shared, count):
            return None
        for page in shared:
            self._idle.pop(page, None)
        pages = [*shared, *(self._take() for _ in range(count))]
        self._holders.update(pages)
        return pages

    def publish(self, page: int, key: bytes) -> None:
        """Adds a full page to the prefix cache. If a held page already has this key, that page keeps it."""
        self.withdraw(key)
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def withdraw(self, key: bytes) -> None:
        """Drops the page with this key from the prefix cache, unless it is held."""
        if (page := self._page_of.get(key, -1)) in self._idle:
            self._idle.move_to_end(page, last=False)
            self._free.append(self._evict())

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a prefix loses its last pages first, which are useless without the first
            self._holders[page] -= 1
            if self._holders[page] == 0:
                del self._holders[page]
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._free.append(page)

    def forget(self) -> None:
        """Drops every page that is not held from the prefix cache."""
        while self._idle:
            self._free.append(self._evict())

    def _take(self) -> int:
        return self._free.pop() if self._free else self._evict()

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page
