"""Submits a request's choices to the engine, and brings their output to the event loop. It knows no API's shapes."""

import asyncio
import copy
import functools
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

from fastapi.concurrency import run_in_threadpool

from stoker.chat.answer import Answer
from stoker.errors import EngineError
from stoker.llm import Prompt, new_group, share_prompts
from stoker.output import Output
from stoker.sampling import Sampling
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


class Generation:
    """A running request: `n` choices for each prompt, where choice `i` answers prompt `i // n`.

    The engine delivers each choice's output in *pieces*, usually of one token. The owner must call `cancel` at the end.
    """

    def __init__(self, served: ServedModel, prompt_count: int, n: int) -> None:
        """Counts the request as open at once, so that the limits hold for requests that arrive together."""
        self.prompts: Sequence[list[int]] = ()  # set by `submit`
        self.n = n
        self.count = prompt_count * n
        self.usage = Usage()  # complete once `pieces` has ended
        self.answers: Sequence[Answer] = ()  # in a chat, the parser of each choice, which also finds stop strings
        self._served = served
        self._group = new_group(served.llm)
        self._loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[tuple[int, Output | EngineError]] = asyncio.Queue()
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
        samplings = [_for_choice(sampling, choice) for choice in range(self.n)]
        for index in range(self.count):
            prompt, choice = divmod(index, self.n)
            self._choice_metrics.append(ChoiceMetrics(self._served.metrics, arrived))
            deliver = functools.partial(self._deliver, index)
            self._cancels.append(llm.submit(self.prompts[prompt], samplings[choice], deliver))
            if self._is_cancelled:
                self._cancels[index]()
                return

    async def pieces(self, keep_alive_seconds: float | None = None) -> AsyncIterator[tuple[int, Output] | None]:
        """Yields each piece with its choice's index as it is made, and None after `keep_alive_seconds` without one."""
        running = set(range(self.count))
        while running:
            try:
                async with asyncio.timeout(keep_alive_seconds):
                    index, piece = await self._inbox.get()
            except TimeoutError:
                yield None
                continue
            self._group.output_read()
            if index not in running:  # the engine had gone past a stop string
                continue
            if isinstance(piece, EngineError):
                raise EngineError(str(piece))
            if self.answers and (piece := await _parse(self.answers[index], piece)).stop_text is not None:
                self._choice_metrics[index].stop(piece)
                self._cancels[index]()
            self.usage.answer_tokens += len(piece.token_ids)
            if piece.finish_reason:
                running.remove(index)
                self._cancels[index] = lambda: None  # frees the engine's request and its copy of the prompt
                if index % self.n == 0:
                    self.usage.cached_tokens += piece.cached_tokens
            yield index, piece

    async def outputs(self) -> list[list[Output]]:
        """Waits for the end, and returns the pieces of each choice."""
        answers: list[list[Output]] = [[] for _ in range(self.count)]
        async for item in self.pieces():
            if item:
                answers[item[0]].append(item[1])
        return answers

    def cancel(self) -> None:
        """Stops the choices that still run, and counts the request as closed."""
        if self._is_cancelled:
            return
        self._is_cancelled = True
        self._served.metrics.open_requests -= 1
        self._served.metrics.extra_choices -= self._extra_choices
        for cancel in self._cancels:
            cancel()

    def _deliver(self, index: int, piece: Output | EngineError) -> None:
        self._group.output_delivered()
        self._loop.call_soon_threadsafe(self._receive, index, piece)

    def _receive(self, index: int, piece: Output | EngineError) -> None:
        """Queues a piece and updates the metrics. `pieces` cannot do that, since a slow or absent client stalls it."""
        self._inbox.put_nowait((index, piece))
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


async def _parse(answer: Answer, piece: Output) -> Output:
    """Parses a piece. Slow parsing goes to Starlette's threads, since asyncio's may be busy with new requests."""
    return await run_in_threadpool(answer.add, piece) if answer.may_parse_slowly else answer.add(piece)


def _for_choice(sampling: Sampling, choice: int) -> Sampling:
    """Gives each choice its own seed, since with the same seed a prompt's choices would be identical."""
    if sampling.seed is None or choice == 0:
        return sampling
    seeded = copy.copy(sampling)  # `replace` would check and copy every other field again
    object.__setattr__(seeded, "seed", (sampling.seed + choice) % 2**64)
    return seeded
