"""Prefix reuse for models that keep more than pages. Host data only.

A checkpoint is a row that no request runs in: a slot and a window, frozen as they were after a prefix. Rows are handed
out like pages, so a checkpoint lasts until its row is needed.
"""

from collections.abc import Iterable, Sequence, Set

from stoker.engine.request import Request
from stoker.kernels.ops import PAGE_TOKENS
from stoker.state.layout import CHUNK_TOKENS
from stoker.state.offload.policy import aligned, snapshot_positions
from stoker.state.pages import PageAllocator, key_at


class Snapshots:
    def __init__(self, rows: PageAllocator, marker_ids: Set[int]) -> None:
        self.rows = rows
        self._marker_ids = marker_ids

    def find(self, keys: Sequence[bytes], tokens: int) -> tuple[int, list[int]]:
        """The last place up to `tokens` that has one, and its row in a list. Otherwise 0 and no row."""
        for place in range(aligned(tokens), 0, -CHUNK_TOKENS):
            if row := self.rows.match([key_at(keys, place)]):
                return place, row
        return 0, []

    def plan(self, request: Request, fork: int) -> None:
        request.places = snapshot_positions(request.tokens, request.computed, fork, self._marker_ids)
        request.rolling = 0

    def is_coming(self, request: Request, start: int, spans: Iterable[tuple[Request, int, int]]) -> bool:
        """Whether a step with these spans will leave one that takes `request` further than `start`."""
        return any(
            key_at(request.keys, place) == key_at(other.keys, place)
            for other, first, end in spans
            for place in other.places
            if max(start, first) < place <= min(end, request.length - 1)
        )

    def mark(self, request: Request, start: int, end: int) -> dict[int, int]:
        """Takes rows for the checkpoints in (start, end], and returns them by place.

        Besides those that its prompt wants, a request keeps one at the last boundary that it has crossed. A retry, a
        preempted request and the next turn go on from there.
        """
        if aligned(end) <= start:
            return {}
        if request.rolling:
            self.rows.withdraw(key_at(request.keys, request.rolling))
            request.rolling = 0
        places = list(dict.fromkeys([*(place for place in request.places if start < place <= end), aligned(end)]))
        rows = self.rows.acquire((), min(len(places), (self.rows.available + 1) // 2))  # others keep theirs
        marks = dict(zip(places, rows or (), strict=False))
        request.marks |= marks
        return marks

    def settle(self, request: Request) -> None:
        """Once the step that writes them is launched, offers the marked rows whose tokens the host has seen."""
        for place in sorted(request.marks):
            if place <= len(request.keys) * PAGE_TOKENS:
                row, key = request.marks.pop(place), key_at(request.keys, place)
                if place not in request.places and not self.rows.match([key]):
                    request.rolling = place
                self.rows.publish(row, key)
                self.rows.release([row])

    def release(self, request: Request) -> None:
        self.settle(request)
        self.rows.release(list(request.marks.values()))
        request.marks = {}
