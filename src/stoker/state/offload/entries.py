"""Which stored entries make up a prefix.

A *chunk* entry is the raw bytes of CHUNK_TOKENS tokens' KV pages. A model with recurrent state or a sliding window also
needs a *snapshot* entry at the position from which it resumes. A snapshot is opaque here: it is whatever extents the
pool lists. It has the key of the last chunk before it and is written after that, so it marks a prefix as complete.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stoker.state.layout import CHUNK_PAGES, CHUNK_TOKENS, StateLayout
from stoker.state.offload.codec import EntryInfo, EntryKind
from stoker.state.offload.completion import Transfer
from stoker.state.offload.mover import Segment
from stoker.state.pages import key_at
from stoker.state.pool import Extent, page_offset


@dataclass(frozen=True)
class Entry:
    info: EntryInfo
    extents: Sequence[Extent]  # where the payload is on the device; a load leaves out leading pages that are resident

    def segment(self, payload: np.ndarray) -> Segment:
        """Pairs the extents with the part of `payload` that they cover, which is its end."""
        return self.extents, payload[len(payload) - sum([nbytes for _, nbytes in self.extents]) :]


def entries_of(transfer: Transfer, state_layout: StateLayout) -> list[Entry]:
    """Lists a transfer's entries in the order of writing. Each is useful only with all the chunks before it."""
    entries, page_bytes = [], state_layout.page_bytes
    for info in chunk_infos(transfer.keys, transfer.resident_pages, state_layout):
        end = info.tokens // CHUNK_TOKENS * CHUNK_PAGES
        pages = transfer.pages[max(transfer.resident_pages, end - CHUNK_PAGES) : end]
        entries.append(Entry(info, [(page_offset(page), page_bytes) for page in pages]))
    for position, extents in transfer.snapshots.items():
        entries.append(Entry(snapshot_info(transfer.keys, position, state_layout.snapshot_bytes(position)), extents))
    return sorted(entries, key=lambda entry: (entry.info.tokens, entry.info.kind))


def chunk_infos(keys: Sequence[bytes], resident_pages: int, state_layout: StateLayout) -> list[EntryInfo]:
    """Describes the whole chunks among `keys`, leaving out those whose pages are all on the device already."""
    nbytes = CHUNK_PAGES * state_layout.page_bytes
    counts = range(resident_pages // CHUNK_PAGES + 1, len(keys) // CHUNK_PAGES + 1)
    return [EntryInfo(EntryKind.CHUNK, count * CHUNK_TOKENS, keys[count * CHUNK_PAGES - 1], nbytes) for count in counts]


def snapshot_info(keys: Sequence[bytes], position: int, nbytes: int) -> EntryInfo:
    return EntryInfo(EntryKind.SNAPSHOT, position, key_at(keys, position), nbytes)
