"""The backend for models that also keep slots or windows: chunks as ever, and a bundle for each checkpoint.

A bundle is opaque: its parts are whatever the pool lists for a checkpoint. It names its chunks by sharing their key,
and is written after them, so it marks a prefix as complete.
"""

from collections.abc import Sequence

from stoker.state.layout import CHUNK_PAGES, CHUNK_TOKENS
from stoker.state.offload.codec import EntryInfo, EntryKind
from stoker.state.offload.completion import Transfer
from stoker.state.offload.dense import DenseWorker
from stoker.state.offload.worker import Entry, StoredPrefix
from stoker.state.pages import key_at


class HybridWorker(DenseWorker):
    def entries(self, transfer: Transfer) -> list[Entry]:
        bundles = [Entry(self._bundle(transfer.keys, place), parts) for place, parts in transfer.snapshots.items()]
        return sorted(super().entries(transfer) + bundles, key=lambda entry: (entry.label.tokens, entry.label.kind))

    def find(self, keys: Sequence[bytes], resident_pages: int, resident_tokens: int) -> StoredPrefix:
        chunks = self._stored_chunks(keys, resident_pages)
        end = (resident_pages // CHUNK_PAGES + len(chunks)) * CHUNK_TOKENS
        places = range(end, resident_tokens, -CHUNK_TOKENS)
        sought = [
            EntryInfo(EntryKind.SNAPSHOT, place, key_at(keys, place), 0) for place in places
        ]  # a name needs no size
        for place, depth in zip(places, self.tiers.depths(sought), strict=True):
            if depth is not None:
                before = [pair for pair in chunks if pair[0].tokens <= place]
                return self._found([*before, (self._bundle(keys, place), depth)])
        return StoredPrefix()

    def _bundle(self, keys: Sequence[bytes], place: int) -> EntryInfo:
        return EntryInfo(EntryKind.SNAPSHOT, place, key_at(keys, place), self._profile.snapshot_bytes(place))
