"""Finds, saves and loads prefixes. These calls block, so the connector runs them on its own threads."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from stoker.kernels.ops import PAGE_TOKENS
from stoker.state.layout import CHUNK_PAGES, CHUNK_TOKENS, StateLayout
from stoker.state.offload.codec import EntryInfo, EntryKind
from stoker.state.offload.completion import Transfer
from stoker.state.offload.entries import Entry, chunk_infos, entries_of, snapshot_info
from stoker.state.offload.in_place import InPlaceMover, PinnedSegment
from stoker.state.offload.mover import Mover, Segment, split_into_buffers
from stoker.state.offload.staging import BUFFER_BYTES, LOAD_THREADS
from stoker.state.offload.stores.guard import StoreError
from stoker.state.offload.tiers import Tiers, missing_names, prefix_that_fits

# A load prepares this much at a time, while the GPU copies the batch before. It takes the link a few milliseconds.
IN_PLACE_BATCH_BYTES = 128 << 20


@dataclass(frozen=True)
class StoredPrefix:
    """The longest prefix of a prompt that a load could complete."""

    tokens: int = 0
    nbytes: int = 0  # that the load would read
    tier: str = ""  # the slowest tier that it would read from


class TransferWorker:
    def __init__(self, state_layout: StateLayout, tiers: Tiers) -> None:
        self._state_layout = state_layout
        self.tiers = tiers

    def find(self, keys: Sequence[bytes], resident_pages: int, resident_tokens: int) -> StoredPrefix:
        """Searches the stores. The device has `resident_pages` of `keys`, and can resume from `resident_tokens`."""
        own = self._state_layout.without_mtp()
        infos = chunk_infos(keys, resident_pages, own)
        depths = takewhile(lambda depth: depth is not None, self.tiers.depths(infos))
        chunks = [(info, depth or 0) for info, depth in zip(infos, depths, strict=False)]
        if not self._state_layout.needs_snapshots:
            return self._prefix_of(chunks)

        end = (resident_pages // CHUNK_PAGES + len(chunks)) * CHUNK_TOKENS
        positions = range(end, resident_tokens, -CHUNK_TOKENS)
        snapshots = [snapshot_info(keys, position, 0) for position in positions]  # a look-up needs no size
        for position, depth in zip(positions, self.tiers.depths(snapshots), strict=True):
            if depth is not None:
                snapshot = snapshot_info(keys, position, own.snapshot_bytes(position))
                return self._prefix_of([*(each for each in chunks if each[0].tokens <= position), (snapshot, depth)])
        return StoredPrefix()

    def save(self, transfer: Transfer, mover: Mover) -> bool:
        """Writes the entries that the fastest suitable store lacks, and queues their copy to the outer store."""
        tiers, codec, entries = self.tiers, self.tiers.codec, entries_of(transfer, self._state_layout)
        store = tiers.store_for(sum(entry.info.nbytes for entry in entries))
        infos = prefix_that_fits([entry.info for entry in entries], store)
        by_name = {codec.name(entry.info): entry for entry in entries[: len(infos)]}
        try:
            for batch in _batches([by_name[name] for name in missing_names(store, list(by_name))], BUFFER_BYTES):
                if store is tiers.outer and time.monotonic() > transfer.deadline:
                    tiers.faults.report(f"{store.location} is too slow to take context whose memory is needed")
                    return False
                blanks = [codec.blank(entry.info) for entry in batch]
                mover.to_host([entry.segment(payload) for entry, (_, payload) in zip(batch, blanks, strict=True)])
                for entry, (whole, payload) in zip(batch, blanks, strict=True):
                    if entry.info.kind.is_mtp and not payload.any():  # a load found no such entry, and left zeros
                        continue
                    tiers.write(store, codec.name(entry.info), codec.seal(entry.info, whole))
        except StoreError:
            return False
        finally:
            store.touch(list(by_name))
        tiers.write_back(store, infos)
        return True

    def load(
        self, transfer: Transfer, in_place: InPlaceMover, mover: Mover, parallel_map: Callable[..., Iterable[None]]
    ) -> bool:
        """Loads a prefix: first the entries that are pinned in RAM, and then the others through staging buffers."""
        if others := self._load_pinned(transfer, entries_of(transfer, self._state_layout), in_place):
            return self._load_staged(transfer, others, mover, parallel_map)
        transfer.reached = len(transfer.keys) * PAGE_TOKENS
        return True

    def _load_pinned(self, transfer: Transfer, entries: Sequence[Entry], mover: InPlaceMover) -> list[Entry]:
        """Returns the entries that it has left, because they are not pinned or the deadline has passed."""
        others = []

        def pinned_of(batch: Sequence[Entry]) -> list[PinnedSegment]:
            is_in_time, segments = time.monotonic() < transfer.deadline, []
            for entry in batch:
                if is_in_time and (payload := self.tiers.read_pinned(entry.info)):
                    segments.append((entry.extents, payload))
                else:
                    others.append(entry)
            return segments

        mover.to_device(filter(None, map(pinned_of, _batches(entries, IN_PLACE_BATCH_BYTES))))
        return others

    def _load_staged(
        self, transfer: Transfer, entries: Sequence[Entry], mover: Mover, parallel_map: Callable[..., Iterable[None]]
    ) -> bool:
        """Loads entries on several threads. None reaches the device before all of it has been checked.

        Where an MTP head's entry does not arrive, zeros take its place, since the memory may hold NaN or another
        request's context.
        """
        # The end positions of the entries that did not arrive, after a sentinel that lies one chunk past the prefix.
        lost = [len(transfer.keys) * PAGE_TOKENS + CHUNK_TOKENS]
        snapshots: list[Segment] = []  # a snapshot fills many buffers, so all threads share its upload afterwards
        # The threads take entries from one iterator. The large ones come first, since they take longest to check.
        remaining = iter(sorted(entries, key=lambda entry: entry.info.nbytes <= BUFFER_BYTES))

        def checked_chunks() -> Iterator[Segment]:
            for entry in remaining:
                is_wanted = entry.info.tokens < min(lost) and time.monotonic() < transfer.deadline
                payload = self.tiers.read(entry.info) if is_wanted else None
                if payload is None and entry.info.kind.is_mtp:
                    if entry.info.tokens >= min(lost):
                        continue
                    payload = np.zeros(entry.info.payload_bytes, np.uint8)
                if payload is None:
                    lost.append(entry.info.tokens)
                elif entry.info.kind in (EntryKind.SNAPSHOT, EntryKind.MTP_SNAPSHOT):
                    snapshots.append(entry.segment(payload))
                else:
                    yield entry.segment(payload)

        list(parallel_map(mover.to_device, [checked_chunks() for _ in range(LOAD_THREADS)]))
        if is_complete := len(lost) == 1:
            list(parallel_map(mover.to_device, split_into_buffers(snapshots, BUFFER_BYTES)))
        elif 0 < transfer.deadline < time.monotonic():
            self.tiers.faults.report(f"{self.tiers.stores[-1].location} is too slow to give context back")
        transfer.reached = min(lost) - CHUNK_TOKENS
        return is_complete

    def _prefix_of(self, stored: Sequence[tuple[EntryInfo, int]]) -> StoredPrefix:
        """`stored` pairs each entry with the index of the store that has it."""
        if not stored:
            return StoredPrefix()
        infos, depths = zip(*stored, strict=True)
        return StoredPrefix(infos[-1].tokens, sum(info.nbytes for info in infos), self.tiers.stores[max(depths)].tier)


def _batches(entries: Iterable[Entry], batch_bytes: int) -> Iterator[list[Entry]]:
    """Groups entries up to `batch_bytes`, since every kernel launch takes the GIL from the engine's thread."""
    batch: list[Entry] = []
    nbytes = 0
    for entry in entries:
        if batch and nbytes + entry.info.payload_bytes > batch_bytes:
            yield batch
            batch, nbytes = [], 0
        batch.append(entry)
        nbytes += entry.info.payload_bytes
    if batch:
        yield batch
