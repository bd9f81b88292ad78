"""The backend for pages: a prefix is a run of chunks, each the raw bytes of its pages."""

from collections.abc import Sequence
from itertools import takewhile

from stoker.state.layout import CHUNK_PAGES, CHUNK_TOKENS
from stoker.state.offload.codec import EntryInfo, EntryKind
from stoker.state.offload.completion import Transfer
from stoker.state.offload.worker import Entry, StoredPrefix, Worker
from stoker.state.pool import page_offset


class DenseWorker(Worker):
    def entries(self, transfer: Transfer) -> list[Entry]:
        entries, page_bytes = [], self._profile.page_bytes  # which is a sum over the layers
        for label in self._chunks(transfer.keys, transfer.resident_pages):
            end = label.tokens // CHUNK_TOKENS * CHUNK_PAGES
            pages = transfer.pages[max(transfer.resident_pages, end - CHUNK_PAGES) : end]
            entries.append(Entry(label, [(page_offset(page), page_bytes) for page in pages]))
        return entries

    def find(self, keys: Sequence[bytes], resident_pages: int, resident_tokens: int) -> StoredPrefix:
        return self._found(self._stored_chunks(keys, resident_pages))

    def _chunks(self, keys: Sequence[bytes], resident_pages: int) -> list[EntryInfo]:
        """Those with a page that is not resident."""
        nbytes = CHUNK_PAGES * self._profile.page_bytes
        counts = range(resident_pages // CHUNK_PAGES + 1, len(keys) // CHUNK_PAGES + 1)
        return [
            EntryInfo(EntryKind.CHUNK, count * CHUNK_TOKENS, keys[count * CHUNK_PAGES - 1], nbytes) for count in counts
        ]

    def _stored_chunks(self, keys: Sequence[bytes], resident_pages: int) -> list[tuple[EntryInfo, int]]:
        """Up to the first that no store has, each with its store's depth."""
        labels = self._chunks(keys, resident_pages)
        pairs = takewhile(lambda pair: pair[1] is not None, zip(labels, self.tiers.depths(labels), strict=True))
        return [(label, depth or 0) for label, depth in pairs]

    def _found(self, stored: Sequence[tuple[EntryInfo, int]]) -> StoredPrefix:
        if not stored:
            return StoredPrefix()
        labels, depths = zip(*stored, strict=True)
        return StoredPrefix(
            labels[-1].tokens, sum(label.nbytes for label in labels), self.tiers.stores[max(depths)].tier
        )
