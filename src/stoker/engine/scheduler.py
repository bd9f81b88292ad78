"""Decides each step's batch. It holds host data only, and runs a step ahead of the tokens that it has seen.

The device runs steps in order. So a page can be freed, reused or shared as soon as the last step that touches it
is scheduled, and nothing here waits for a step to end. Only transfers run out of that order: each holds its pages, and
starts when the steps before it have ended.
"""

import itertools
import math
import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from stoker.engine.group import Group
from stoker.engine.offloading import Offloading
from stoker.engine.request import Request
from stoker.engine.snapshots import Snapshots
from stoker.engine.waiting import WaitingQueue
from stoker.kernels.ops import PAGE_TOKENS
from stoker.state.layout import pages_for
from stoker.state.offload.completion import Transfer
from stoker.state.pages import PageAllocator, extend_keys

QUEUE_BOUNDS_S = (0.001, 0.01, 0.05, 0.1, 0.3, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 480.0, 1920.0, math.inf)
# Roughly the context at which a prompt's token costs twice what it does at the start, since it attends to all that.
_DOUBLING_CONTEXT = 32768


@dataclass(frozen=True)
class Chunk:
    """A request's tokens [start, end) in one step."""

    request: Request
    row: int
    start: int
    end: int
    samples: bool  # it reaches the request's last token
    admitted: bool  # the row held another request before
    first_new_page: int
    new_pages: list[int]  # those that the device's table lacks
    checkpoint: int | None = None  # the row that it goes on from
    marks: Mapping[int, int] = field(default_factory=dict)  # the rows that become checkpoints, by their places

    @property
    def tokens(self) -> int:
        return self.end - self.start


class Scheduler:
    def __init__(
        self,
        pages: PageAllocator,
        max_running: int,
        max_step_tokens: int,
        shares_prefixes: bool = True,
        checkpoints: Snapshots | None = None,
        offloading: Offloading | None = None,
    ) -> None:
        self.pages = pages
        self.rows = checkpoints.rows if checkpoints else PageAllocator(range(max_running))
        self.offloading = offloading
        self.waiting = WaitingQueue()
        self.cancellations: deque[Request] = deque()  # any thread adds to it, so that no step reads the whole queue
        self.running: list[Request] = []  # the oldest first
        self.preemptions = 0
        self.hit_tokens = 0  # of prompts, that were on the device without a load
        self.queue_seconds = 0.0  # the sum of the waits for a first admission
        self.admissions = [0] * len(QUEUE_BOUNDS_S)  # how many of those waits fell under each bound
        self._numbers = itertools.count()
        self._checkpoints = checkpoints
        self._max_running = max_running
        self._max_step_tokens = max_step_tokens
        self._shares_prefixes = shares_prefixes

    @property
    def busy(self) -> bool:
        """Whether a step has anything to do. Paused requests give it nothing."""
        is_running = not all(request.group.is_paused for request in self.running)
        return is_running or bool(self.cancellations) or self.waiting.has_unpaused or self._is_transferring

    @property
    def foremost(self) -> list[Request]:
        """All that the next step could run."""
        return [*self.running, *self._next_in_turn(self._max_running)]

    @property
    def _is_transferring(self) -> bool:
        return self.offloading is not None and self.offloading.busy

    def add(self, request: Request) -> None:
        request.number, request.cancellations = next(self._numbers), self.cancellations
        self.waiting.append(request)
        if request.cancelled:
            self.cancellations.append(request)

    def remove(self, request: Request) -> None:
        if request.row >= 0:
            self._release(request)
            self.waiting.send_to_back(request.group)  # it has had a turn
        else:
            self._stop_waiting(request)

    def launched(self, chunks: Sequence[Chunk]) -> list[Transfer]:
        """Call once the step is on the device. Returns the transfers to start when it has ended."""
        self._release_checkpoints(chunks)
        for chunk in chunks:
            if chunk.tokens > 1 or chunk.request.marks:
                if self._checkpoints:
                    self._checkpoints.settle(chunk.request)
                if self.offloading:
                    self.offloading.save(chunk.request, is_leaving=False)
        return self.offloading.take_queued() if self.offloading else []

    def restart(self, chunks: Sequence[Chunk]) -> None:
        """After a step that never ran, with none in flight: preempts every request, and forgets every prefix."""
        for request in self.running[::-1]:
            request.unseen = 0
            self._preempt(request)
        self._release_checkpoints(chunks)
        if self.offloading:
            self.offloading.drop_queued()
        self.pages.forget()
        self.rows.forget()

    def schedule(self) -> list[Chunk]:
        """Running requests go first, and single tokens lead the batch.

        A prompt that this step cannot finish comes last, and lets new ones that need up to half of it overtake.
        While others wait on each step for their next token, a prompt's chunks shrink as its context grows, so that
        late steps take no longer than early ones.
        """
        if self.offloading:
            self.offloading.collect()
        if not self.running and not self._is_transferring:
            assert all(each.available == each.total for each in (self.pages, self.rows)), "pages or rows have leaked"
        self._make_way()
        unpaused = [request for request in self.running if not request.group.is_paused]
        is_streaming = any(request.computed >= request.prompt_tokens for request in unpaused)

        def reach(request: Request, tokens: int) -> int:
            return -(-tokens * _DOUBLING_CONTEXT // (_DOUBLING_CONTEXT + is_streaming * request.computed))

        chunks, unfinished, budget = [], [], self._max_step_tokens
        for request in unpaused:
            is_due = request.row >= 0 and request.length < request.max_len and request.can_sample
            if budget and is_due and self._make_room(request, unpaused):
                if request.length - request.computed > reach(request, budget):
                    unfinished.append(request)
                else:
                    chunks.append(self._advance(request, budget))
                    budget -= chunks[-1].tokens
        kept = (budget + 1) // 2 if unfinished else 0
        while budget and (admitted := self._admit_next(chunks, budget - kept if kept else None)):
            request, checkpoint = admitted
            chunks.append(replace(self._advance(request, reach(request, budget)), checkpoint=checkpoint))
            budget -= chunks[-1].tokens
        if budget and unfinished:
            chunks.append(self._advance(unfinished[0], reach(unfinished[0], budget)))
        for index, chunk in enumerate(chunks):  # last, since a request needs a row more than a checkpoint does
            if self._checkpoints and (marks := self._checkpoints.mark(chunk.request, chunk.start, chunk.end)):
                chunks[index] = replace(chunk, marks=marks)
        return sorted(chunks, key=lambda chunk: chunk.tokens > 1)

    def _rows_held(self) -> Counter[Group]:
        return Counter(request.group for request in self.running)

    def _next_in_turn(self, count: int) -> Iterator[Request]:
        return itertools.islice(self.waiting.in_turn(self._rows_held()), count) if self.waiting else iter(())

    def _first_to_preempt(self, candidates: Sequence[Request]) -> Request:
        """A paused request, or else the youngest in the group that holds the most rows."""
        held = self._rows_held()
        return max(reversed(candidates), key=lambda request: (request.group.is_paused, held[request.group]))

    def _make_way(self) -> None:
        """If the next in turn has no room, preempts one request that is paused or whose group has over its share."""
        request = next(self._next_in_turn(1), None)
        if not request or not self.running:
            return
        other, held = self._first_to_preempt(self.running), self._rows_held()
        if not other.group.is_paused and held[other.group] <= held[request.group] + 1:
            return
        if len(self.running) < self._max_running:
            known, start, checkpoint = self._find_prefix(request)
            if self._is_transferring or self._has_room(request, known[: start // PAGE_TOKENS], checkpoint):
                return  # what a transfer holds will soon be free
        self._preempt(other)

    def _has_room(self, request: Request, shared: list[int], checkpoint: list[int]) -> bool:
        count = pages_for(request.length) - len(shared)
        return self.pages.has_room(shared, count) and self.rows.has_room(checkpoint, 1)

    def _make_room(self, request: Request, batch: list[Request]) -> bool:
        """Preempts until `request` has its pages. False if it was preempted itself, or a transfer holds some.

        Those before it in `batch` are already in this step, so they stay.
        """
        while (new := self.pages.acquire((), pages_for(request.length) - len(request.pages))) is None:
            if self.offloading and self.offloading.busy:
                self.offloading.hurry()
                return False
            earlier = set(batch[: batch.index(request)])
            other = self._first_to_preempt([each for each in self.running if each not in earlier])
            self._preempt(other)
            if other is request:
                return False
        request.pages += new
        return True

    def _preempt(self, request: Request) -> None:
        self._release(request)
        self.waiting.prepend(request)
        self.preemptions += 1

    def _admit_next(self, chunks: Sequence[Chunk], most_tokens: int | None) -> tuple[Request, int | None] | None:
        """The first in line that does not wait for a store, and the row of the checkpoint that it goes on from.

        Those that do wait keep their places in the batch. After one load they are passed no more, or those that pass
        could evict what it brought for ever. A preempted request waits until its last token is seen.
        """
        for request in self._next_in_turn(self._max_running - len(self.running)):
            if self.offloading and self.offloading.is_loading(request):
                if request.loaded:
                    return None
                continue
            if request.unseen or not request.can_sample:
                return None
            if request.scores_prompt and any(other.prompt is request.prompt for other in self.running):
                continue  # another choice is scoring the prompt for all of them
            known, start, checkpoint = self._find_prefix(request)
            shared = known[: start // PAGE_TOKENS]
            count = pages_for(request.length) - len(shared)
            if not self._has_room(request, shared, checkpoint):
                if self.offloading:
                    self.offloading.hurry()
                return None
            spans = ((chunk.request, chunk.start, chunk.end) for chunk in chunks)
            if self._checkpoints and self._checkpoints.is_coming(request, start, spans):
                return None
            if self.offloading and self.offloading.delays(request, known, start):
                if request.loaded:
                    return None
                continue
            if most_tokens is not None and request.length - start > most_tokens:
                return None
            self._admit(request, self.pages.acquire(shared, count), self.rows.acquire(checkpoint, 1), start)
            if self._checkpoints:
                self._checkpoints.plan(request, len(known) * PAGE_TOKENS)
            return request, checkpoint[0] if checkpoint else None
        return None

    def _find_prefix(self, request: Request) -> tuple[list[int], int, list[int]]:
        """The known pages of its prefix, how many tokens it can skip, and the checkpoint's row if that takes one."""
        self._extend_keys(request)
        reusable = 0 if request.scores_prompt else (request.length - 1) // PAGE_TOKENS  # the last token must run
        known = self.pages.match(request.keys[:reusable])
        if self._checkpoints:
            return known, *self._checkpoints.find(request.keys, len(known) * PAGE_TOKENS)
        return known, len(known) * PAGE_TOKENS, []

    def _admit(self, request: Request, pages: list[int] | None, rows: list[int] | None, start: int) -> None:
        assert pages and rows
        self._stop_waiting(request)
        request.row, request.pages, request.mapped, request.saved = rows[-1], pages, 0, 0
        request.published, request.computed = start // PAGE_TOKENS, start
        if request.cached_tokens is None:
            request.tokens, request.keys = list(request.tokens), list(request.keys)  # its answer will extend them
            request.cached_tokens = start
            self.hit_tokens += max(0, start - request.loaded)
            waited = time.perf_counter() - request.arrived
            self.queue_seconds += waited
            self.admissions[bisect_left(QUEUE_BOUNDS_S, waited)] += 1
        self.running.append(request)

    def _stop_waiting(self, request: Request) -> None:
        self.waiting.remove(request)
        if self.offloading:
            self.offloading.forget(request)

    def _advance(self, request: Request, budget: int) -> Chunk:
        start, end, mapped = request.computed, min(request.length, request.computed + budget), request.mapped
        chunk = Chunk(
            request, request.row, start, end, end == request.length, mapped == 0, mapped, request.pages[mapped:]
        )
        request.computed, request.mapped = end, len(request.pages)
        request.unseen += chunk.samples
        self._publish(request)
        return chunk

    def _extend_keys(self, request: Request) -> None:
        """A request without keys neither finds a prefix nor offers one."""
        if self._shares_prefixes:
            extend_keys(request.keys, request.tokens, request.sampling.cache_salt)

    def _publish(self, request: Request) -> None:
        self._extend_keys(request)
        while request.published < min(len(request.keys), request.computed // PAGE_TOKENS):
            self.pages.publish(request.pages[request.published], request.keys[request.published])
            request.published += 1

    def _release(self, request: Request) -> None:
        self._publish(request)
        if self._checkpoints:
            self._checkpoints.release(request)
        if self.offloading:
            self.offloading.save(request, is_leaving=True)
        self.pages.release(request.pages)
        self.rows.release([request.row])
        self.running.remove(request)
        request.row, request.pages = -1, []

    def _release_checkpoints(self, chunks: Sequence[Chunk]) -> None:
        self.rows.release([chunk.checkpoint for chunk in chunks if chunk.checkpoint is not None])
