"""Which stored entries make up a prefix.

A *chunk* entry is the raw bytes of CHUNK_TOKENS tokens' KV pages. A model with recurrent state or a sliding window also
needs a *snapshot* entry at the position from which it resumes. A snapshot is opaque here: it is whatever extents the
pool lists. It has the key of the last chunk before it and is written after that, so it marks a prefix as complete.

An MTP head's part of the pages and of a snapshot goes in entries of its own, so the model's entries are the same with a
head and without one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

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
    """Lists a transfer's entries in the order of writing. Each is useful only with all the chunks before it.

    An MTP head's entries come last, so they are the first that a full store does without.
    """
    entries, own, head = [], state_layout.without_mtp(), state_layout.of_mtp()
    own_bytes, head_bytes = own.page_bytes, head.page_bytes  # each is a sum over the layers, too slow for the loop
    for info in chunk_infos(transfer.keys, transfer.resident_pages, own):
        end = info.tokens // CHUNK_TOKENS * CHUNK_PAGES
        offsets = list(map(page_offset, transfer.pages[max(transfer.resident_pages, end - CHUNK_PAGES) : end]))
        entries.append(Entry(info, [(offset, own_bytes) for offset in offsets]))
        if head.specs:
            info = EntryInfo(EntryKind.MTP_CHUNK, info.tokens, info.key, CHUNK_PAGES * head_bytes)
            entries.append(Entry(info, [(offset + own_bytes, head_bytes) for offset in offsets]))
    for position, extents in transfer.snapshots.items():
        info = snapshot_info(transfer.keys, position, own.snapshot_bytes(position))
        if head.recurrent_bytes:  # it lies at the end of the state row, which is the first extent
            (row, _), *window = extents
            extents = [(row, own.recurrent_bytes), *window]
            of_head = replace(info, kind=EntryKind.MTP_SNAPSHOT, payload_bytes=head.recurrent_bytes)
            entries.append(Entry(of_head, [(row + own.recurrent_bytes, head.recurrent_bytes)]))
        entries.append(Entry(info, extents))
    return sorted(entries, key=lambda entry: (entry.info.kind.is_mtp, entry.info.tokens, entry.info.kind))


def block_bytes(state_layout: StateLayout) -> int:
    """The unit in which RAM holds payloads. Chunks are whole blocks, and larger blocks make for fewer, longer copies.

    Without an MTP head it is a page and not a chunk, so that little of a snapshot's last block is left empty.
    """
    own, head = state_layout.without_mtp(), state_layout.of_mtp()
    return CHUNK_PAGES * math.gcd(own.page_bytes, head.page_bytes) if head.specs else own.page_bytes


def chunk_infos(keys: Sequence[bytes], resident_pages: int, state_layout: StateLayout) -> list[EntryInfo]:
    """Describes the whole chunks among `keys`, leaving out those whose pages are all on the device already."""
    nbytes = CHUNK_PAGES * state_layout.page_bytes
    counts = range(resident_pages // CHUNK_PAGES + 1, len(keys) // CHUNK_PAGES + 1)
    return [EntryInfo(EntryKind.CHUNK, count * CHUNK_TOKENS, keys[count * CHUNK_PAGES - 1], nbytes) for count in counts]


def snapshot_info(keys: Sequence[bytes], position: int, nbytes: int) -> EntryInfo:
    return EntryInfo(EntryKind.SNAPSHOT, position, key_at(keys, position), nbytes)
