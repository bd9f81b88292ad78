"""Prefix caching for models that keep more than KV pages: recurrent state, or a sliding window. Host data only.

Such a model can resume a prefix only where it has a snapshot of that state. A snapshot lives in a state row that no
request runs in. Rows are handed out as pages are, so a snapshot lasts until its row is needed.
"""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field

from stoker.engine.request import Request
from stoker.engine.step import ScheduledSequence
from stoker.kernels.ops import PAGE_TOKENS
from stoker.state.layout import CHUNK_TOKENS
from stoker.state.offload.policy import aligned, snapshot_positions
from stoker.state.pages import PageAllocator, key_at


def drafts_before_snapshot(end: int) -> int:
    """Returns how many drafts may follow a token that ends at `end` at the latest.

    A snapshot is taken by a step of one token whose position the host knows. So the step before has no drafts either.
    """
    return max(0, -end % CHUNK_TOKENS - 2)


@dataclass
class _RequestSnapshots:
    planned: list[int]  # the positions in its prompt that deserve a snapshot
    unpublished: dict[int, int] = field(default_factory=dict)  # by position, rows that are not in the prefix cache yet
    rolling: int = 0  # the position of its rolling snapshot (see `reserve_rows`), or 0


class Snapshots:
    def __init__(self, rows: PageAllocator, marker_ids: Set[int]) -> None:
        self.rows = rows
        self._marker_ids = marker_ids
        self._running: dict[Request, _RequestSnapshots] = {}

    def find(self, page_keys: Sequence[bytes], max_tokens: int) -> tuple[int, list[int]]:
        """Returns the last position up to `max_tokens` that has a snapshot, and its row in a list; or 0 and no row."""
        for position in range(aligned(max_tokens), 0, -CHUNK_TOKENS):
            if row := self.rows.match([key_at(page_keys, position)]):
                return position, row
        return 0, []

    def plan(self, request: Request, fork: int) -> None:
        """Call it when the request is admitted. `fork` is where its prompt leaves the longest cached prefix."""
        planned = snapshot_positions(request.tokens, request.num_computed, fork, self._marker_ids)
        self._running[request] = _RequestSnapshots(planned)

    def planned_positions(self, request: Request) -> list[int]:
        return self._running[request].planned

    def is_being_taken_for(
        self, request: Request, start: int, scheduled: Iterable[tuple[Request, ScheduledSequence]]
    ) -> bool:
        """Whether this step takes a snapshot from which `request` could resume beyond `start`, if it waits for that."""
        return any(
            key_at(request.page_keys, position) == key_at(other.page_keys, position)
            for other, sequence in scheduled
            for position in self.planned_positions(other)
            if max(start, sequence.start) < position <= min(sequence.end, request.length - 1)
        )

    def reserve_rows(self, request: Request, sequence: ScheduledSequence) -> dict[int, int]:
        """Takes rows for the snapshots that fall within `sequence`, and returns them by position.

        Besides the planned ones, a request keeps a rolling snapshot at the last boundary that it has crossed. A retry,
        a preempted request and the conversation's next turn resume from there.
        """
        start, end, own = sequence.start, sequence.end, self._running[request]
        if aligned(end) <= start:
            return {}
        if own.rolling:
            self.rows.withdraw(key_at(request.page_keys, own.rolling))
            own.rolling = 0
        positions = dict.fromkeys([*(position for position in own.planned if start < position <= end), aligned(end)])
        # It takes half of the free rows at most, so that other conversations keep their snapshots.
        rows = self.rows.acquire((), min(len(positions), (self.rows.available + 1) // 2))
        reserved = dict(zip(positions, rows or (), strict=False))
        own.unpublished |= reserved
        return reserved

    def publish(self, request: Request) -> bool:
        """Offers its new snapshots to the prefix cache, and returns whether it had any.

        Call it once the step that writes them has been launched. A snapshot is offered only once the host has all the
        tokens before it, since its key is their hash.
        """
        own = self._running[request]
        positions = sorted(own.unpublished)
        for position in positions:
            if position <= len(request.page_keys) * PAGE_TOKENS:
                row, key = own.unpublished.pop(position), key_at(request.page_keys, position)
                if position not in own.planned and not self.rows.match([key]):
                    own.rolling = position
                self.rows.publish(row, key)
                self.rows.release([row])
        return bool(positions)

    def release(self, request: Request) -> None:
        self.publish(request)
        self.rows.release(list(self._running.pop(request).unpublished.values()))
