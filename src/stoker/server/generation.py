"""Submits a request's choices to the engine, and brings their output to the event loop. It knows no API's shapes."""

import asyncio
import copy
import functools
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from fastapi.concurrency import run_in_threadpool

from stoker.errors import EngineError
from stoker.llm import Prompt, new_group, share_prompts
from stoker.output import Output
from stoker.sampling import Sampling
from stoker.server.activity.prefixes import Turn
from stoker.server.activity.record import current_record
from stoker.server.activity.timings import PromptProgress, Timings
from stoker.server.errors import RequestError
from stoker.server.request_metrics import ChoiceMetrics
from stoker.server.served_model import ServedModel

MAX_OPEN_REQUESTS = 4096
# Choices beyond each request's first have a limit of their own, so that they never cause a plain request's refusal.
MAX_EXTRA_CHOICES = 16384


@dataclass
class Usage:
    prompt_tokens: int = 0  # each prompt once, however many answers it has
    cached_tokens: int = 0
    answer_tokens: int = 0


class Reader(Protocol):
    """Reads one choice's pieces, as a chat's `Answer` does. It ends the choice by giving a piece a `stop_text`."""

    calls: int
    reasoning_tokens: int

    @property
    def may_parse_slowly(self) -> bool: ...

    def add(self, output: Output) -> Output: ...


class _Delivery(NamedTuple):
    choice: int
    piece: Output | EngineError
    made_at: float  # by `time.perf_counter`


class Generation:
    """A running request: `n` choices for each prompt, where choice `i` answers prompt `i // n`.

    The engine delivers each choice's output in *pieces*, usually of one token. The owner must call `cancel` at the end.
    """

    timings: Timings  # set by `submit`

    def __init__(self, served: ServedModel, prompt_count: int, n: int) -> None:
        """Counts the request as open at once, so that the limits hold for requests that arrive together."""
        self.prompts: Sequence[list[int]] = ()  # set by `submit`
        self.n = n
        self.count = prompt_count * n
        self.usage = Usage()  # complete once `pieces` has ended
        self.answers: Sequence[Reader] = ()  # one for each choice, or none
        self.turn: Turn | None = None  # in a chat, what the conversation's next prompt is compared with
        self.record = current_record.get()
        self._served = served
        self._group = new_group(served.llm)
        self._group.on_progress = self._report_progress
        self._running = set(range(self.count))  # the choices whose last piece has not been read
        self._in_prompt = set(self._running)  # the choices whose first piece has not come
        self._loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[_Delivery | PromptProgress] = asyncio.Queue()
        self._cancels: list[Callable[[], None]] = []
        self._choice_metrics: list[ChoiceMetrics] = []
        self._is_cancelled = False
        self._extra_choices = max(0, self.count - 1)
        if served.metrics.open_requests >= MAX_OPEN_REQUESTS:
            raise _queue_is_full(f"{MAX_OPEN_REQUESTS} requests")
        if served.metrics.extra_choices + self._extra_choices > MAX_EXTRA_CHOICES:
            raise _queue_is_full(f"{MAX_EXTRA_CHOICES} choices beyond the first of each request")
        served.metrics.open_requests += 1
        served.metrics.extra_choices += self._extra_choices

    def submit(self, prompts: Sequence[Prompt], sampling: Sampling, arrived: float) -> None:
        """Hands every choice to the engine. This may be slow, so it runs on a thread, and can race with `cancel`."""
        llm = self._served.llm
        self.prompts = share_prompts(llm, prompts, sampling, self._group)
        self.usage.prompt_tokens = sum(map(len, self.prompts))
        self.timings = self.record.timings = Timings(self.usage.prompt_tokens, arrived)
        samplings = [_for_choice(sampling, choice) for choice in range(self.n)]
        for index in range(self.count):
            prompt, choice = divmod(index, self.n)
            self._choice_metrics.append(ChoiceMetrics(self._served.metrics, arrived))
            deliver = functools.partial(self._deliver, index)
            self._cancels.append(llm.submit(self.prompts[prompt], samplings[choice], deliver))
            if self._is_cancelled:
                self._cancels[index]()
                return

    @property
    def has_ended(self) -> bool:
        """Whether `pieces` has yielded the last piece of every choice."""
        return not self._running

    async def pieces(
        self, keep_alive_seconds: float | None = None, with_progress: bool = False
    ) -> AsyncIterator[tuple[int, Output] | PromptProgress | None]:
        """Yields each piece with its choice's index as it is made, and None after `keep_alive_seconds` without one."""
        while self._running:
            item = await self._next_item(keep_alive_seconds, with_progress)
            if not isinstance(item, _Delivery):
                yield item
                continue
            index, piece, made_at = item
            self._group.output_read()
            if index not in self._running:  # the engine had gone past a stop string
                continue
            if isinstance(piece, EngineError):
                raise EngineError(str(piece))
            if self.answers and (piece := await _parse(self.answers[index], piece)).stop_text is not None:
                self._choice_metrics[index].stop(piece)
                self._cancels[index]()
            self.usage.answer_tokens += len(piece.token_ids)
            self.timings.add_piece(index, piece, made_at)
            if self.turn and index == 0:
                self.turn.add_answer(piece.token_ids)
            if piece.finish_reason:
                self._running.remove(index)
                self.record.finish_reasons.add(self.finish_reason(index, piece))
                self._cancels[index] = lambda: None  # frees the engine's request and its copy of the prompt
                if index % self.n == 0:
                    self.usage.cached_tokens += piece.cached_tokens
            yield index, piece

    async def outputs(self) -> list[list[Output]]:
        """Waits for the end, and returns the pieces of each choice."""
        answers: list[list[Output]] = [[] for _ in range(self.count)]
        async for item in self.pieces():
            if isinstance(item, tuple):
                answers[item[0]].append(item[1])
        return answers

    def finish_reason(self, index: int, piece: Output) -> str:
        """Returns OpenAI's name for why a choice ended with this piece."""
        has_calls = bool(self.answers) and self.answers[index].calls > 0
        return "tool_calls" if piece.finish_reason == "stop" and has_calls else str(piece.finish_reason)

    def cancel(self) -> None:
        """Stops the choices that still run, and counts the request as closed."""
        if self._is_cancelled:
            return
        self._is_cancelled = True
        self._served.metrics.open_requests -= 1
        self._served.metrics.extra_choices -= self._extra_choices
        for cancel in self._cancels:
            cancel()
        self._group.on_progress = lambda *_: None  # or the two would hold each other until a full collection
        if self._running:
            self.record.finish_reasons.add("cancelled")
        if self.turn:
            self.turn.end()

    async def _next_item(self, seconds: float | None, with_progress: bool) -> _Delivery | PromptProgress | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while isinstance(item := await self._inbox.get(), PromptProgress) and not with_progress:
                    continue
                return item
        return None

    def _report_progress(self, index: int, cached: int, done: int) -> None:
        with suppress(RuntimeError):  # the event loop has closed, and an error here would stop the engine
            self._loop.call_soon_threadsafe(self._receive_progress, index, cached, done, time.perf_counter())

    def _receive_progress(self, index: int, cached: int, done: int, at: float) -> None:
        if index not in self._in_prompt:  # a preempted answer computes its prompt again
            return
        prompt, choice = divmod(index, self.n)
        self._choice_metrics[index].add_progress(len(self.prompts[prompt]), cached, done)
        if choice == 0 and not self._is_cancelled:
            self.timings.add_progress(prompt, cached, done, at)
            self.record.log_progress()
            self._inbox.put_nowait(self.timings.progress())

    def _deliver(self, index: int, piece: Output | EngineError) -> None:
        self._group.output_delivered()
        self._loop.call_soon_threadsafe(self._receive, _Delivery(index, piece, time.perf_counter()))

    def _receive(self, delivery: _Delivery) -> None:
        """Queues a piece and updates the metrics. `pieces` cannot do that, since a slow or absent client stalls it."""
        index, piece, made_at = delivery
        if index in self._in_prompt and isinstance(piece, Output) and piece.finish_reason != "cancelled":
            self._receive_progress(index, piece.cached_tokens, piece.prompt_tokens, made_at)
            self._in_prompt.remove(index)
        self._inbox.put_nowait(delivery)
        self._choice_metrics[index].add(piece)


async def start_generation(
    served: ServedModel, prompts: Sequence[Prompt], sampling: Sampling, n: int, arrived: float
) -> Generation:
    """Submits a request. Any mistake in it is raised here, before the response's status has been sent."""
    generation = Generation(served, len(prompts), n)
    try:
        await asyncio.to_thread(generation.submit, prompts, sampling, arrived)
    except BaseException:
        generation.cancel()
        raise
    return generation


def _queue_is_full(limit: str) -> RequestError:
    return RequestError(f"The queue is at its limit of {limit}. Try again later.", status=429)


async def _parse(answer: Reader, piece: Output) -> Output:
    """Parses a piece. Slow parsing goes to Starlette's threads, since asyncio's may be busy with new requests."""
    return await run_in_threadpool(answer.add, piece) if answer.may_parse_slowly else answer.add(piece)


def _for_choice(sampling: Sampling, choice: int) -> Sampling:
    """Gives each choice its own seed, since with the same seed a prompt's choices would be identical."""
    if sampling.seed is None or choice == 0:
        return sampling
    seeded = copy.copy(sampling)  # `replace` would check and copy every other field again
    object.__setattr__(seeded, "seed", (sampling.seed + choice) % 2**64)
    return seeded
