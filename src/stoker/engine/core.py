"""A step is schedule, launch, commit. The commit is of the step before, so the device never waits for Python."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from stoker.chat.tokenizer import Tokenizer
from stoker.engine.logprobs import Scores
from stoker.engine.request import Request
from stoker.engine.runner import Flight, Runner
from stoker.engine.scheduler import Chunk, Scheduler
from stoker.errors import EngineError
from stoker.experts.backend import Backend
from stoker.experts.bank import ExpertBank
from stoker.experts.host import HostExperts
from stoker.experts.stats.recorder import Recorder
from stoker.hardware.device import Device
from stoker.output import Output
from stoker.planning.plan import Plan
from stoker.planning.sizes import ModelSizes

log = logging.getLogger("stoker")

_GPU_IS_FULL = "The GPU ran out of memory for this request. Close other programs on it, or lower --memory-ratio."
_HOST_IS_FULL = "The host ran out of memory for this request. Close other programs, or lower --host-memory."
_POLL_SECONDS = 0.002  # how long a new request may wait while only transfers or masks are under way


@dataclass
class Engine:
    """One thread drives it."""

    plan: Plan
    sizes: ModelSizes
    device: Device
    tokenizer: Tokenizer
    scheduler: Scheduler
    runner: Runner
    bank: ExpertBank
    backend: Backend
    counters: Tensor | None  # the decode executor's, if they were asked for
    recorder: Recorder | None
    sampling_defaults: dict[str, float] = field(default_factory=dict)  # the checkpoint's
    decode_steps: int = field(default=0, init=False)  # launched so far
    _flight: Flight | None = field(default=None, init=False)
    _committed: float = field(default=0.0, init=False)  # when the last step was

    @property
    def host_experts(self) -> HostExperts | None:
        return self.backend.host

    @property
    def requests(self) -> list[Request]:
        return [*self.scheduler.running, *self.scheduler.waiting]

    @property
    def busy(self) -> bool:
        return bool(self._flight) or self.scheduler.busy

    def step(self) -> None:
        if self._flight and self._has_landed(self._flight):
            self._commit(self._flight)
            self._flight = None
        self._remove_unwanted()
        chunks = self.scheduler.schedule()
        if self.host_experts and (chunks or self._flight):
            self.host_experts.wake()
        previous, self._flight, shortage = self._flight, None, None
        try:
            self._flight = self.runner.launch(chunks) if chunks else None
        except Exception as error:
            if not (shortage := _shortage(error)):
                raise
        if self._flight:
            self._flight.transfers = self.scheduler.launched(chunks)
        if self._flight and self._flight.decoded:
            self._note_decode(chunks)
        if previous:
            self._commit(previous)
        if shortage:
            self._fail_largest(chunks, shortage)
        if (offloading := self.scheduler.offloading) and not self._flight:
            offloading.connector.start(offloading.take_queued())
        if not chunks and not previous and self.busy:
            self._wait_for_work()

    def drain(self) -> None:
        """Waits for the step in flight, which still uses the engine's memory, and starts the last saves."""
        if self.recorder:
            self.recorder.send()
        self.device.synchronize()
        if offloading := self.scheduler.offloading:
            if self.host_experts:
                self.host_experts.check()
            offloading.connector.start((self._flight.transfers if self._flight else []) + offloading.take_queued())

    def close(self) -> None:
        """Keeps what the run has found out. The saves end last, since a store may be slow."""
        with ExitStack() as closing:
            for part in (
                self.runner.team,
                self.scheduler.offloading,
                self.backend.calibrated,
                self.recorder and self.recorder.statistics,
            ):
                if part:
                    closing.callback(part.close)

    def _remove_unwanted(self) -> None:
        while self.scheduler.cancellations:
            if not (request := self.scheduler.cancellations.popleft()).finished:
                self._answer(request, request.abandon)
        for request in self.scheduler.foremost:
            if request.cancelled:
                self._answer(request, request.abandon)
            elif request.constraint and request.constraint.error:
                self._fail(request, f"The answer cannot be held to its schema or grammar: {request.constraint.error}")

    def _wait_for_work(self) -> None:
        requests = self.scheduler.foremost
        if masks := [each.constraint.mask for each in requests if each.constraint and not each.can_sample]:
            wait(masks, _POLL_SECONDS, FIRST_COMPLETED)
        elif self.scheduler.offloading:
            self.scheduler.offloading.connector.completions.wait(_POLL_SECONDS)

    def _note_decode(self, chunks: Sequence[Chunk]) -> None:
        self.decode_steps += 1
        if self.recorder:
            self.recorder.add_step([chunk.request.number for chunk in chunks])
        if self.backend.calibrated:
            self.backend.calibrated.after_decode_step()

    def _fail_largest(self, chunks: Sequence[Chunk], reason: str) -> None:
        """The plan leaves room for any step, so something else has taken it. The other requests start again."""
        self.runner.abandon_step()
        self.scheduler.restart(chunks)
        self._fail(max(chunks, key=lambda chunk: chunk.tokens).request, reason)

    def _fail(self, request: Request, reason: str) -> None:
        if not request.finished:
            self._remove(request)
            request.fail(EngineError(reason))

    def _remove(self, request: Request) -> None:
        """Before its last piece is delivered, so that statistics read after that include all its steps."""
        self.scheduler.remove(request)
        if self.recorder:
            self.recorder.send()

    def _has_landed(self, flight: Flight) -> bool:
        """Then there is nothing to gain by running ahead, and its tokens should not wait for another launch."""
        return flight.done is None or flight.done.query()

    def _commit(self, flight: Flight) -> None:
        if flight.done:
            flight.done.synchronize()
        if self.host_experts:
            self.host_experts.check()
        began, self._committed = max(flight.launched, self._committed), time.perf_counter()
        if self.recorder and flight.decoded:
            self.recorder.add_time(flight.decoded, self._committed - began)
        if offloading := self.scheduler.offloading:
            offloading.connector.start(flight.transfers)
            if flight.prefilled:
                offloading.policy.prefill.add(flight.prefilled, self._committed - began)
        for chunk, first, scores in flight.prompt_scores:
            self._answer(chunk.request, partial(_read_prompt_scores, chunk.request, first, scores))
        tokens = [] if flight.tokens is None else flight.tokens.tolist()
        for row, (chunk, token) in enumerate(zip(flight.sampling, tokens, strict=True)):
            chunk.request.unseen -= 1
            self._answer(chunk.request, partial(_read_token, chunk.request, token, flight.scores, row))

    def _answer(self, request: Request, make_piece: Callable[[], Output | None]) -> None:
        """Making and delivering a piece touch only their request, so what goes wrong there ends no other."""
        if request.finished:  # such as when a step ran past its stop
            return
        try:
            piece = make_piece()
        except Exception as error:
            self._remove(request)
            request.fail(_blame(error))
            return
        if request.finished:
            self._remove(request)
        try:
            if piece:
                request.deliver(piece)
        except Exception as error:
            if not request.finished:
                self._remove(request)
            request.fail(_blame(error))


def _read_prompt_scores(request: Request, first: int, scores: Scores) -> None:
    known, top = request.prompt_logprobs, request.sampling.prompt_logprobs or 0
    known += [scores.read(row, top) for row in range(len(known) - first, len(scores))]  # a preemption repeats some


def _read_token(request: Request, token: int, scores: Scores | None, row: int) -> Output:
    wanted = request.sampling.logprobs
    return request.accept(token, scores.read(row, wanted) if scores and wanted is not None else None)


def _shortage(error: Exception) -> str | None:
    """What to tell a request, if the error is a lack of memory. For the host's, torch has no class."""
    if isinstance(error, torch.OutOfMemoryError):
        return _GPU_IS_FULL
    return _HOST_IS_FULL if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error) else None


def _blame(error: Exception) -> EngineError:
    log.error("A request has failed", exc_info=error)
    return EngineError(_shortage(error) or f"This request has failed: {error!r}")
