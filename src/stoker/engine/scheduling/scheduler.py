"""Decides what each step runs. It holds host data only, and works one step ahead of the tokens that it has seen.

The device runs steps in order. So a page can be freed, reused or shared as soon as the last step that touches it has
been scheduled, and nothing here waits for a step to end. Only transfers of saved context run outside that order: each
holds its pages, and starts when the steps before it have ended.
"""

import itertools
import math
import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from stoker.engine.group import Group
from stoker.engine.request import Request
from stoker.engine.scheduling.offloading import Offloading
from stoker.engine.scheduling.snapshots import Snapshots, drafts_before_snapshot
from stoker.engine.scheduling.waiting import WaitingQueue
from stoker.engine.speculation.controller import Controller
from stoker.engine.step import Mode, ScheduledSequence, Step
from stoker.kernels.ops import PAGE_TOKENS
from stoker.options import MAX_DRAFT_TOKENS
from stoker.state.layout import pages_for
from stoker.state.lending import LendingPages
from stoker.state.pages import NewPages, PageAllocator, extend_keys
from stoker.state.windows import WindowPages

QUEUE_BOUNDS_S = (0.001, 0.01, 0.05, 0.1, 0.3, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 480.0, 1920.0, math.inf)
# Roughly the context at which attention makes a prompt's token cost twice what it costs at the start.
_DOUBLING_CONTEXT = 32768


class _CachedPrefix(NamedTuple):
    """What the device already has of a waiting request's tokens."""

    known_pages: list[int]
    tokens: int  # how many it can skip. If the model resumes only from a snapshot, `known_pages` may reach further
    snapshot_rows: list[int]  # the state row of the snapshot to resume from, or empty

    @property
    def shared_pages(self) -> list[int]:
        return self.known_pages[: self.tokens // PAGE_TOKENS]


class Scheduler:
    def __init__(
        self,
        pages: PageAllocator,
        max_running: int,
        max_step_tokens: int,
        caches_prefixes: bool = True,
        windows: WindowPages | None = None,
        snapshots: Snapshots | None = None,
        offloading: Offloading | None = None,
        controller: Controller | None = None,
    ) -> None:
        self.pages = pages
        self.rows = snapshots.rows if snapshots else PageAllocator(range(max_running))
        self.offloading, self.controller = offloading, controller
        self.requests: dict[int, Request] = {}  # all that are waiting or running, by id
        self.waiting = WaitingQueue()
        self.running: list[Request] = []  # the oldest first
        self.cancellations: deque[Request] = deque()  # any thread adds to it, so no step has to scan the whole queue
        self.preemptions = 0
        self.hit_tokens = 0  # prompt tokens that were on the device without a load
        self.queue_seconds = 0.0  # the sum of all waits for a first admission
        self.admissions = [0] * len(QUEUE_BOUNDS_S)  # a histogram of those waits
        self._ids = itertools.count()
        self._windows, self._snapshots = windows, snapshots
        self._max_running, self._max_step_tokens = max_running, max_step_tokens
        self._caches_prefixes = caches_prefixes

    @property
    def busy(self) -> bool:
        """Whether there is any work. Paused requests do not count."""
        is_running = not all(request.group.is_paused for request in self.running)
        return is_running or bool(self.cancellations) or self.waiting.has_unpaused or self._is_transferring

    @property
    def upcoming(self) -> list[Request]:
        """Every request that the next step could run."""
        return [*self.running, *self._next_waiting(self._max_running)]

    def add(self, request: Request) -> None:
        request.id, request.cancellations = next(self._ids), self.cancellations
        self.requests[request.id] = request
        self.waiting.append(request)
        if request.cancelled:
            self.cancellations.append(request)

    def remove(self, request: Request) -> None:
        del self.requests[request.id]
        if request.row >= 0:
            self._release(request)
            self.waiting.send_to_back(request.group)  # so that other groups get the row that this frees
        else:
            self._stop_waiting(request)

    def next_step(self) -> Step | None:
        """Returns None if no request can run now."""
        if self.offloading:
            self.offloading.collect_finished()
        if not self.running and not self._is_transferring:
            assert all(pool.available == pool.total for pool in (self.pages, self.rows)), "pages or rows have leaked"
        self._preempt_for_fairness()
        if not (sequences := self._fill_token_budget()):
            return None
        if self._snapshots:  # last, since admitting a request is a better use of a row than a snapshot is
            for sequence in sequences:
                sequence.snapshot_rows = self._snapshots.reserve_rows(self.requests[sequence.request_id], sequence)
        sequences.sort(key=lambda sequence: sequence.query_len > 1)
        mode = Mode.DECODE if sequences[-1].query_len == 1 else Mode.PREFILL
        if self.controller and mode is Mode.DECODE and self._may_draft(self.controller, sequences):
            self._add_drafts(self.controller, sequences)
        if self._windows:
            _slide_windows(self._windows, sequences)
        for sequence in sequences:
            sequence.new_pages = _map_pages(self.requests[sequence.request_id])
        lent = self.pages.before_step(mode is Mode.DECODE) if isinstance(self.pages, LendingPages) else None
        return Step(mode, sequences, lent)

    def requests_of(self, step: Step) -> list[Request]:
        return [self.requests[sequence.request_id] for sequence in step.sequences]

    def launched(self, step: Step, sampled: Mapping[Request, Sequence[int]]) -> None:
        """Call it once the step is queued on the device, with the requests that it samples for and their drafts."""
        for request, drafts in sampled.items():
            request.has_pending_token, request.pending_drafts = True, len(drafts)
        self._release_restored_rows(step)
        for sequence in step.sequences:
            if sequence.request_id not in self.requests:  # it has finished since the step was scheduled
                continue
            request = self.requests[sequence.request_id]
            had_snapshots = self._snapshots is not None and self._snapshots.publish(request)
            if self.offloading and (had_snapshots or (sequence.query_len > 1 and not sequence.drafts)):
                self.offloading.save(request, self._snapshot_positions(request), is_leaving=False)

    def commit(self, sampled: Iterable[Request]) -> None:
        """Call it when the tokens of these requests reach the host, just before they are appended."""
        for request in sampled:
            request.has_pending_token, request.pending_drafts = False, 0

    def accept_draft(self, request: Request) -> None:
        """Call it once an accepted draft has been appended. The step that verified the draft has computed it too."""
        request.num_computed += 1

    def restart(self, failed: Step) -> None:
        """After a step broke off, and with none pending: preempts every request and empties the prefix cache."""
        for request in self.running[::-1]:
            self.commit([request])
            self._preempt(request)
        self._release_restored_rows(failed)
        if self.offloading:
            self.offloading.drop_queued()
        self.pages.forget()
        self.rows.forget()

    def _fill_token_budget(self) -> list[ScheduledSequence]:
        """Schedules running requests first, then admits waiting ones.

        A prompt that this step cannot finish comes last, and new prompts that fit in half of the budget overtake it.
        While other requests are decoding, a prompt's chunks shrink as its context grows, so that the pauses between
        their tokens do not grow.
        """
        unpaused = [request for request in self.running if not request.group.is_paused]
        others_decode = any(request.num_computed >= len(request.prompt) for request in unpaused)

        def chunk_size(request: Request, budget: int) -> int:
            return -(-budget * _DOUBLING_CONTEXT // (_DOUBLING_CONTEXT + others_decode * request.num_computed))

        sequences, long_prompts, budget = [], [], self._max_step_tokens
        for request in unpaused:
            has_work = request.row >= 0 and request.num_computed < request.length < request.max_len
            if budget and has_work and self._allocate_pages(request, unpaused):
                if request.length - request.num_computed > chunk_size(request, budget):
                    long_prompts.append(request)
                else:
                    sequences.append(self._schedule(request, budget))
                    budget -= sequences[-1].query_len
        reserved = (budget + 1) // 2 if long_prompts else 0
        while budget and (admitted := self._admit_next(sequences, budget, reserved)):
            request, restore_row = admitted
            sequences.append(self._schedule(request, chunk_size(request, budget), restore_row))
            budget -= sequences[-1].query_len
        if long_prompts and budget >= _least_chunk(long_prompts[0], long_prompts[0].num_computed):
            sequences.append(self._schedule(long_prompts[0], chunk_size(long_prompts[0], budget)))
        return sequences

    def _schedule(self, request: Request, max_tokens: int, restore_row: int | None = None) -> ScheduledSequence:
        start, end = request.num_computed, min(request.length, request.num_computed + max_tokens)
        end = request.images.chunk_end(start, end) if request.images else end
        sequence = ScheduledSequence(
            request.id,
            request.row,
            start,
            query_len=end - start,
            token_ids=request.tokens[start:end],
            num_logits=int(end == request.length),
            restore_row=restore_row,
            scored_ids=request.prompt[start + 1 : end + 1] if request.scores_prompt else (),
            top_logprobs=request.sampling.prompt_logprobs or 0,
            bench=request.bench,
            pending_drafts=request.pending_drafts,
        )
        if request.images:
            sequence.rope_shift, sequence.images = request.images.rope_shift(start), request.images.in_chunk(start, end)
        request.num_computed = end
        self._publish_pages(request)
        return sequence

    def _may_draft(self, controller: Controller, sequences: Sequence[ScheduledSequence]) -> bool:
        """Drafts go only into steps in which every sequence samples, and none takes a snapshot.

        Drafts follow the clock, and so do the tokens at which requests meet a prompt or are preempted. Both change how
        those tokens round. So a backend that must repeat its bits drafts only where neither can happen.
        """
        if any(not each.num_logits or each.scored_ids or each.snapshot_rows or each.images for each in sequences):
            return False
        if not controller.must_repeat or self._max_running == 1 or len(self.requests) == 1:
            return True
        needed = sum(pages_for(request.max_len) for request in self.running)
        return len(sequences) == len(self.requests) and needed <= self.pages.total

    def _add_drafts(self, controller: Controller, sequences: Sequence[ScheduledSequence]) -> None:
        """Lengthens the sequences by the controller's drafts, unless their pages would take a preemption."""
        requests = [self.requests[sequence.request_id] for sequence in sequences]
        pairs = list(zip(requests, sequences, strict=True))
        limits = [
            drafts_before_snapshot(each.latest_end) if self._snapshots else MAX_DRAFT_TOKENS for each in sequences
        ]
        room = min(request.max_len - sequence.latest_end for request, sequence in pairs)
        if not (plan := controller.choose(requests, limits, max_query_len=room)):
            return
        ends = [sequence.latest_end + plan.query_len - 1 for sequence in sequences]
        needed = [max(0, pages_for(end) - len(request.pages)) for request, end in zip(requests, ends, strict=True)]
        if sum(needed) > self.pages.available:
            return
        for (request, sequence), drafts, count in zip(pairs, plan.drafts, needed, strict=True):
            request.pages += self.pages.acquire((), count) or []
            sequence.query_len = sequence.num_logits = plan.query_len
            sequence.drafts = drafts

    def _allocate_pages(self, request: Request, batch: list[Request]) -> bool:
        """Preempts until `request` has its pages. Returns False if it was preempted, or must wait for a transfer.

        The requests before it in `batch` are already in this step, so they are not preempted.
        """
        needed = max(0, pages_for(request.length + request.pending_drafts) - len(request.pages))
        while (new := self.pages.acquire((), needed)) is None:
            if self.offloading and self.offloading.busy:
                self.offloading.hurry_saves()
                return False
            scheduled = set(batch[: batch.index(request)])
            victim = self._pick_victim([other for other in self.running if other not in scheduled])
            self._preempt(victim)
            if victim is request:
                return False
        request.pages += new
        return True

    def _admit_next(
        self, scheduled: Sequence[ScheduledSequence], budget: int, reserved: int
    ) -> tuple[Request, int | None] | None:
        """Admits the first waiting request that can start, and returns it with the row of the snapshot to restore.

        If some of the step's token `budget` is `reserved` for a long prompt, the request must fit whole in the rest.

        A request that waits for saved context can be overtaken, but a row is kept for it. Once a load has brought it
        something, nobody overtakes it, or those who did could evict what it loaded again and again.
        """
        offloading = self.offloading
        for request in self._next_waiting(self._max_running - len(self.running)):
            if offloading and offloading.is_loading(request):
                if offloading.loaded_tokens(request):
                    return None
                continue
            if request.has_pending_token:  # it was preempted, and needs all of its tokens to compute them again
                return None
            if request.scores_prompt and any(other.prompt is request.prompt for other in self.running):
                continue  # another choice is scoring the prompt for all of them
            prefix = self._find_prefix(request)
            if not self._has_room(request, prefix):
                if offloading:
                    offloading.hurry_saves()
                return None
            others = ((self.requests[sequence.request_id], sequence) for sequence in scheduled)
            if self._snapshots and self._snapshots.is_being_taken_for(request, prefix.tokens, others):
                return None
            if offloading and offloading.should_wait(request, prefix.known_pages, prefix.tokens):
                if offloading.loaded_tokens(request):
                    return None
                continue
            if request.images and not request.images.prepare(prefix.tokens, request.is_wanted):
                continue
            if (
                request.length - prefix.tokens if reserved else _least_chunk(request, prefix.tokens)
            ) > budget - reserved:
                return None
            self._admit(request, prefix)
            return request, prefix.snapshot_rows[0] if prefix.snapshot_rows else None
        return None

    def _find_prefix(self, request: Request) -> _CachedPrefix:
        self._hash_pages(request)
        reusable = 0 if request.scores_prompt else (request.length - 1) // PAGE_TOKENS  # the last token must run
        known = self.pages.match(request.page_keys[:reusable])
        if self._snapshots:
            return _CachedPrefix(known, *self._snapshots.find(request.page_keys, len(known) * PAGE_TOKENS))
        return _CachedPrefix(known, len(known) * PAGE_TOKENS, [])

    def _has_room(self, request: Request, prefix: _CachedPrefix) -> bool:
        new_pages = pages_for(request.length) - len(prefix.shared_pages)
        return self.pages.has_room(prefix.shared_pages, new_pages) and self.rows.has_room(prefix.snapshot_rows, 1)

    def _admit(self, request: Request, prefix: _CachedPrefix) -> None:
        pages = self.pages.acquire(prefix.shared_pages, pages_for(request.length) - len(prefix.shared_pages))
        rows = self.rows.acquire(prefix.snapshot_rows, 1)  # the snapshot's row is held until it has been restored
        assert pages and rows
        self._stop_waiting(request)
        self.running.append(request)
        request.row, request.pages, request.num_computed = rows[-1], pages, prefix.tokens
        request.num_mapped_pages, request.num_published_pages = 0, len(prefix.shared_pages)
        if request.cached_tokens is None:
            request.tokens, request.page_keys = list(request.tokens), list(request.page_keys)  # its answer extends them
            request.cached_tokens = prefix.tokens
            request.report_progress(prefix.tokens)
            loaded = self.offloading.loaded_tokens(request) if self.offloading else 0
            self.hit_tokens += max(0, prefix.tokens - loaded)
            waited = time.perf_counter() - request.arrived_at
            self.queue_seconds += waited
            self.admissions[bisect_left(QUEUE_BOUNDS_S, waited)] += 1
        if self._snapshots:
            self._snapshots.plan(request, fork=len(prefix.known_pages) * PAGE_TOKENS)

    def _preempt_for_fairness(self) -> None:
        """If the next waiting request has no room, preempts one that is paused or whose group has too many rows."""
        request = next(self._next_waiting(1), None)
        if not request or not self.running:
            return
        victim, rows = self._pick_victim(self.running), self._rows_by_group()
        if not victim.group.is_paused and rows[victim.group] <= rows[request.group] + 1:
            return
        has_row = len(self.running) < self._max_running
        # What a transfer holds will soon be free.
        if not (has_row and (self._is_transferring or self._has_room(request, self._find_prefix(request)))):
            self._preempt(victim)

    def _pick_victim(self, candidates: Sequence[Request]) -> Request:
        """Returns a paused request, or else the youngest one in the group that holds the most rows."""
        rows = self._rows_by_group()
        return max(reversed(candidates), key=lambda request: (request.group.is_paused, rows[request.group]))

    def _preempt(self, request: Request) -> None:
        self._release(request)
        self.waiting.prepend(request)
        self.preemptions += 1

    def _release(self, request: Request) -> None:
        """Frees a running request's pages and row. What it computed stays in the prefix cache, and is saved."""
        self._publish_pages(request)
        snapshot_positions = self._snapshot_positions(request)
        if self._snapshots:
            self._snapshots.release(request)
        if self.offloading:
            self.offloading.save(request, snapshot_positions, is_leaving=True)
        if self.controller:
            self.controller.forget(request)
        self.pages.release(request.pages)
        self.rows.release([request.row])
        self.running.remove(request)
        request.row, request.pages = -1, []

    def _release_restored_rows(self, step: Step) -> None:
        self.rows.release([sequence.restore_row for sequence in step.sequences if sequence.restore_row is not None])

    def _stop_waiting(self, request: Request) -> None:
        self.waiting.remove(request)
        if self.offloading:
            self.offloading.cancel_load(request)

    def _hash_pages(self, request: Request) -> None:
        if self._caches_prefixes:  # a request without keys neither finds a prefix nor offers one
            images = request.images.page_digests if request.images else None
            extend_keys(request.page_keys, request.tokens, request.sampling.cache_salt, images)

    def _publish_pages(self, request: Request) -> None:
        self._hash_pages(request)
        while (index := request.num_published_pages) < min(len(request.page_keys), request.num_computed // PAGE_TOKENS):
            self.pages.publish(request.pages[index], request.page_keys[index])
            request.num_published_pages += 1

    def _snapshot_positions(self, request: Request) -> list[int]:
        return self._snapshots.planned_positions(request) if self._snapshots else []

    def _rows_by_group(self) -> Counter[Group]:
        return Counter(request.group for request in self.running)

    def _next_waiting(self, count: int) -> Iterator[Request]:
        """Skips the requests that wait for the vision tower, which may take a minute."""
        in_order = self.waiting.in_fair_order(self._rows_by_group()) if self.waiting else ()
        return itertools.islice((each for each in in_order if not (each.images and each.images.is_waiting)), count)

    @property
    def _is_transferring(self) -> bool:
        return self.offloading is not None and self.offloading.busy


def _least_chunk(request: Request, start: int) -> int:
    """Returns the fewest tokens that a chunk from `start` can have, since some images cannot be split."""
    return request.images.chunk_end(start, start + 1) - start if request.images else 1


def _map_pages(request: Request) -> NewPages | None:
    """Returns the request's pages that the device's page table does not list yet, and counts them as listed."""
    first, request.num_mapped_pages = request.num_mapped_pages, len(request.pages)
    return NewPages(first, request.pages[first:]) if first < len(request.pages) else None


def _slide_windows(windows: WindowPages, sequences: Sequence[ScheduledSequence]) -> None:
    """Extends every window and only then frees old pages, since this step still reads the pages that it frees."""
    for sequence in sequences:
        row, end = sequence.row, sequence.latest_end
        sequence.new_window_pages = windows.extend(row, sequence.start, end, sequence.restore_row)
    for sequence in sequences:
        windows.slide(sequence.row, sequence.start + 1 if sequence.drafts else sequence.end, sequence.snapshot_rows)
