"""Decides each step's batch. It holds host data only, and runs a step ahead of the tokens that it has seen.

The device runs steps in order. So a page can be freed, reused or shared as soon as the last step that touches it
is scheduled, and nothing here waits for a step to end.
"""

import itertools
import math
import time
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass

from stoker.engine.request import Request
from stoker.kernels.ops import PAGE_TOKENS
from stoker.state.pages import PageAllocator, extend_keys
from stoker.state.profile import pages_for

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

    @property
    def tokens(self) -> int:
        return self.end - self.start


class Scheduler:
    def __init__(
        self, pages: PageAllocator, max_running: int, max_step_tokens: int, shares_prefixes: bool = True
    ) -> None:
        self.pages = pages
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # the oldest first
        self.preemptions = 0
        self.queue_seconds = 0.0  # the sum of the waits for a first admission
        self.admissions = [0] * len(QUEUE_BOUNDS_S)  # how many of those waits fell under each bound
        self._numbers = itertools.count()
        self._rows = list(reversed(range(max_running)))
        self._max_step_tokens = max_step_tokens
        self._shares_prefixes = shares_prefixes

    def add(self, request: Request) -> None:
        request.number = next(self._numbers)
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        if request.row >= 0:
            self._release(request)
        else:
            self.waiting.remove(request)

    def restart(self) -> None:
        """After a step that never ran, with none in flight: preempts every request, and forgets every prefix."""
        for request in self.running[::-1]:
            request.unseen = 0
            self._preempt(request)
        self.pages.forget()

    def schedule(self) -> list[Chunk]:
        """Running requests go first, and single tokens lead the batch.

        A prompt that this step cannot finish comes last, and lets new ones that need up to half of it overtake.
        While others wait on each step for their next token, a prompt's chunks shrink as its context grows, so that
        late steps take no longer than early ones.
        """
        is_streaming = any(request.computed >= request.prompt_tokens for request in self.running)

        def reach(request: Request, tokens: int) -> int:
            return -(-tokens * _DOUBLING_CONTEXT // (_DOUBLING_CONTEXT + is_streaming * request.computed))

        chunks, unfinished, budget = [], [], self._max_step_tokens
        for request in list(self.running):
            if budget and request.row >= 0 and request.length < request.max_len and self._make_room(request):
                if request.length - request.computed > reach(request, budget):
                    unfinished.append(request)
                else:
                    chunks.append(self._advance(request, budget))
                    budget -= chunks[-1].tokens
        kept = (budget + 1) // 2 if unfinished else 0
        while budget and self.waiting and self._admit(self.waiting[0], budget - kept if kept else None):
            request = self.waiting.popleft()
            chunks.append(self._advance(request, reach(request, budget)))
            budget -= chunks[-1].tokens
        if budget and unfinished:
            chunks.append(self._advance(unfinished[0], reach(unfinished[0], budget)))
        return sorted(chunks, key=lambda chunk: chunk.tokens > 1)

    def _make_room(self, request: Request) -> bool:
        """Preempts the youngest until `request` has its pages. False if that was `request` itself."""
        while (new := self.pages.acquire((), pages_for(request.length) - len(request.pages))) is None:
            youngest = self.running[-1]
            self._preempt(youngest)
            if youngest is request:
                return False
        request.pages += new
        return True

    def _preempt(self, request: Request) -> None:
        self._release(request)
        self.waiting.appendleft(request)
        self.preemptions += 1

    def _admit(self, request: Request, most_tokens: int | None) -> bool:
        """Takes a row and pages for all its tokens. A preempted request waits until its last token is seen."""
        if not self._rows or request.unseen:
            return False
        self._extend_keys(request)
        reusable = 0 if request.scores_prompt else (request.length - 1) // PAGE_TOKENS  # the last token must run
        shared = self.pages.match(request.keys[:reusable])
        if most_tokens is not None and request.length - len(shared) * PAGE_TOKENS > most_tokens:
            return False
        pages = self.pages.acquire(shared, pages_for(request.length) - len(shared))
        if pages is None:
            return False
        request.row, request.pages, request.mapped = self._rows.pop(), pages, 0
        request.published, request.computed = len(shared), len(shared) * PAGE_TOKENS
        if request.cached_tokens is None:
            request.cached_tokens = request.computed
            waited = time.perf_counter() - request.arrived
            self.queue_seconds += waited
            self.admissions[bisect_left(QUEUE_BOUNDS_S, waited)] += 1
        self.running.append(request)
        return True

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
            extend_keys(request.keys, request.tokens)

    def _publish(self, request: Request) -> None:
        self._extend_keys(request)
        while request.published < min(len(request.keys), request.computed // PAGE_TOKENS):
            self.pages.publish(request.pages[request.published], request.keys[request.published])
            request.published += 1

    def _release(self, request: Request) -> None:
        self._publish(request)
        self.pages.release(request.pages)
        self._rows.append(request.row)
        self.running.remove(request)
        request.row, request.pages = -1, []
        assert self.running or self.pages.available == self.pages.total, "KV pages have leaked"
