"""What both backends do with a prefix once it is a list of entries: save them, or load them."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stoker.kernels.ops import PAGE_TOKENS
from stoker.state.layout import CHUNK_TOKENS, StateLayout
from stoker.state.offload.codec import EntryInfo, EntryKind
from stoker.state.offload.completion import Transfer
from stoker.state.offload.mover import Mover, Piece, by_stage
from stoker.state.offload.staging import LOAD_THREADS, STAGE_BYTES
from stoker.state.offload.stores.guard import StoreError
from stoker.state.offload.tiers import Tiers, fitting, lacking
from stoker.state.pool import Extent


@dataclass(frozen=True)
class Entry:
    label: EntryInfo
    extents: Sequence[Extent]  # end to end, they are its payload or, in a load, the end of it

    def piece(self, payload: np.ndarray) -> Piece:
        return self.extents, payload[len(payload) - sum([nbytes for _, nbytes in self.extents]) :]


@dataclass(frozen=True)
class StoredPrefix:
    """The longest prefix that a load could complete."""

    tokens: int = 0
    nbytes: int = 0  # to load
    tier: str = ""  # the slowest that it needs


class Worker(ABC):
    """Its calls block, and run on the connector's threads."""

    def __init__(self, state_layout: StateLayout, tiers: Tiers) -> None:
        self._profile = state_layout
        self.tiers = tiers

    @abstractmethod
    def entries(self, transfer: Transfer) -> list[Entry]:
        """In the order of writing: each is of use only with all those before it."""

    @abstractmethod
    def find(self, keys: Sequence[bytes], resident_pages: int, resident_tokens: int) -> StoredPrefix:
        """The device has the first pages of `keys`, and can go on from `resident_tokens` of them."""

    def save(self, transfer: Transfer, mover: Mover) -> bool:
        tiers, codec, entries = self.tiers, self.tiers.codec, self.entries(transfer)
        store = tiers.first_for(sum(entry.label.nbytes for entry in entries))
        labels = fitting([entry.label for entry in entries], store)
        named = {codec.name(entry.label): entry for entry in entries[: len(labels)]}
        try:
            for batch in _batches(named[name] for name in lacking(store, list(named))):
                if store is tiers.outer and time.monotonic() > transfer.deadline:
                    tiers.faults.report(f"{store.location} is too slow to take context whose memory is needed")
                    return False
                blanks = [codec.blank(entry.label) for entry in batch]
                mover.to_host([entry.piece(payload) for entry, (_, payload) in zip(batch, blanks, strict=True)])
                for entry, (whole, _) in zip(batch, blanks, strict=True):
                    tiers.write(store, codec.name(entry.label), codec.seal(entry.label, whole))
        except StoreError:
            return False
        finally:
            store.touch(list(named))
        tiers.write_on(store, labels)
        return True

    def load(self, transfer: Transfer, mover: Mover, each: Callable[..., Iterable[None]]) -> bool:
        """`each` is a `map` over threads. No entry reaches the device before all of it has been checked."""
        lost = [len(transfer.keys) * PAGE_TOKENS + CHUNK_TOKENS]  # where the entries end that did not arrive
        bundles: list[Piece] = []  # one is many stages, which all the threads share once it has been checked
        # The readers take entries from one iterator. Those that take longest to check come first.
        entries = iter(sorted(self.entries(transfer), key=lambda entry: entry.label.nbytes <= STAGE_BYTES))

        def checked_chunks() -> Iterator[Piece]:
            for entry in entries:
                is_wanted = entry.label.tokens < min(lost) and time.monotonic() < transfer.deadline
                if not is_wanted or (payload := self.tiers.read(entry.label)) is None:
                    lost.append(entry.label.tokens)
                elif entry.label.kind is EntryKind.SNAPSHOT:
                    bundles.append(entry.piece(payload))
                else:
                    yield entry.piece(payload)

        list(each(mover.to_device, [checked_chunks() for _ in range(LOAD_THREADS)]))
        if len(lost) == 1:
            list(each(mover.to_device, by_stage(bundles, STAGE_BYTES)))
        if len(lost) > 1 and 0 < transfer.deadline < time.monotonic():
            self.tiers.faults.report(f"{self.tiers.stores[-1].location} is too slow to give context back")
        transfer.reached = min(lost) - CHUNK_TOKENS
        return len(lost) == 1


def _batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    """As many as fit a stage, since a launch costs the engine's thread its turn at the interpreter."""
    batch: list[Entry] = []
    nbytes = 0
    for entry in entries:
        if batch and nbytes + entry.label.payload_bytes > STAGE_BYTES:
            yield batch
            batch, nbytes = [], 0
        batch.append(entry)
        nbytes += entry.label.payload_bytes
    if batch:
        yield batch
