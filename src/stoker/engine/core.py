"""The engine's loop. Each pass schedules a step, queues its forward pass, commits the step before, and samples.

    GPU     ... forward N | sample N | forward N+1                                 | sample N+1 | forward N+2 ...
    host                               commit N, grammar masks, queue sample N+1,
                                       schedule N+2, queue forward N+2

So a forward pass is always queued, and the GPU waits neither for Python nor for a grammar. The price is that a request
which stops at step N has already been scheduled in step N+1, whose result for it is dropped.
"""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from stoker.chat.tokenizer import Tokenizer
from stoker.engine.late_masks import LateMasks
from stoker.engine.logprobs import Logprobs
from stoker.engine.model_runner import ModelRunner
from stoker.engine.request import Request
from stoker.engine.runner import Completion, ForwardOutput, OtherRanks, PromptLogprobs, Runner
from stoker.engine.sampler import KeptTokens, Sampled, Sampler
from stoker.engine.scheduling.offloading import Offloading
from stoker.engine.scheduling.scheduler import Scheduler
from stoker.engine.speculation.verifiable import VerifiableDrafts
from stoker.engine.step import Mode, Step
from stoker.errors import EngineError
from stoker.experts.backend import Backend
from stoker.experts.bank import ExpertBank
from stoker.experts.stats.recorder import Recorder
from stoker.hardware.device import Device
from stoker.output import Output
from stoker.planning.plan import Plan
from stoker.planning.sizes import ModelSizes
from stoker.state.offload.completion import Transfer
from stoker.vision.encoder import ImageEncoder

log = logging.getLogger("stoker")

_GPU_IS_FULL = "The GPU ran out of memory for this request. Close other programs on it, or lower --memory-ratio."
_HOST_IS_FULL = "The host ran out of memory for this request. Close other programs, or lower --host-memory."
_POLL_SECONDS = 0.002  # how long a new request may wait while the engine only waits for transfers or masks
_IMAGE_POLL_SECONDS = 0.01  # the same while it waits for the images' thread, which needs the GIL
_LONE_MASK_SECONDS = 0.05  # how long a step waits for a grammar mask when there is no other request to hold up


@dataclass(frozen=True)
class PendingStep:
    """A step that has been launched and not yet committed."""

    step: Step
    launched_at: float
    prompt_logprobs: list[PromptLogprobs]
    sampled: Sampled
    completion: Completion
    transfers: list[Transfer]  # of saved context, which start when the step has ended
    drafted: Sequence[list[int]]  # if the step has drafts, those of each sequence


@dataclass
class Engine:
    """Runs requests step by step. One thread drives it, by calling `step` while it is `busy`."""

    plan: Plan
    sizes: ModelSizes
    tokenizer: Tokenizer
    scheduler: Scheduler
    runner: Runner
    model_runner: ModelRunner  # rank 0's own, which `runner` is or wraps
    other_ranks: OtherRanks | None
    sampler: Sampler
    offloading: Offloading | None
    bank: ExpertBank
    counters: Tensor | None  # the expert cache's, if they were asked for
    recorder: Recorder | None
    sampling_defaults: dict[str, float]  # the checkpoint's
    images: ImageEncoder | None = None  # if the model can see
    decode_steps: int = field(default=0, init=False)  # launched so far
    is_asleep: bool = field(default=False, init=False)
    _pending: PendingStep | None = field(default=None, init=False)
    _late_masks: LateMasks = field(default_factory=LateMasks, init=False)
    _committed_at: float = field(default=0.0, init=False)
    _decode_seconds: float = field(default=_POLL_SECONDS, init=False)  # how long the last decode step took

    @property
    def device(self) -> Device:
        return self.model_runner.device

    @property
    def backend(self) -> Backend:
        return self.model_runner.backend

    @property
    def busy(self) -> bool:
        return bool(self._pending) or self.scheduler.busy

    def step(self) -> None:
        if self._pending and not self._may_run_ahead(self._pending):
            self._commit_pending()
        if self.images and self.images.handover.has_work:  # one image at most, so other requests get a step after each
            self._commit_pending()
            self.images.handover.serve(self.model_runner.lend_memory)
        self._remove_unwanted()
        if not (step := self.scheduler.next_step()):
            self._idle()
            return
        try:
            self._pending = self._launch(step)
        except Exception as error:
            if not (reason := _out_of_memory_message(error)):
                raise
            self._recover(step, reason)

    def sleep(self) -> str | None:
        """Frees the GPU's memory, but keeps every cached prefix. Returns the reason if it cannot."""
        if not self.model_runner.memory.can_release:
            return "The model runs on the CPU, so it has no GPU memory to free."
        self._remove_unwanted()
        if self.scheduler.requests:
            return "The model cannot sleep while it has requests. Try again when they have ended."
        if self.is_asleep:
            return None
        if self.offloading:
            self.offloading.hurry_saves()
        while self.busy:  # with saves, or with a step whose requests have left
            self.step()
        self.is_asleep = True
        if refusal := self.runner.sleep():
            self.wake()  # since the graphs are gone, and other ranks may be asleep
            return refusal
        log.info("The model is asleep, and its GPU memory is free.")
        return None

    def wake(self) -> str | None:
        """Takes as much of the GPU's memory back as is free. If that is too little, it sleeps on, and returns why."""
        if not self.is_asleep:
            return None
        began = time.perf_counter()
        if refusal := self.runner.restore() or self.runner.resume():
            self.runner.sleep()
            return refusal
        self.is_asleep = False
        slots = self.model_runner.resizer.occupancy.slots
        log.info("The model woke in %.2f s, with %d expert slots.", time.perf_counter() - began, slots)
        return None

    def drain(self) -> None:
        """Waits for the pending step, which still uses the engine's memory, and starts the last saves."""
        if self.recorder:
            self.recorder.send()
        self.device.synchronize()
        if self.offloading:
            if self.backend.host:
                self.backend.host.check()
            self.offloading.start((self._pending.transfers if self._pending else []) + self.offloading.take_queued())

    def close(self) -> None:
        """Closes every part, even if one fails.

        Saves may be slow, so they are waited for after the quick parts. They need the other ranks, which close last.
        """
        with ExitStack() as closing:
            statistics = self.recorder and self.recorder.statistics
            parts = self.other_ranks, self.offloading, self.backend.calibrated, statistics, self.images
            for part in parts:  # closed in reverse
                if part:
                    closing.callback(part.close)

    def _launch(self, step: Step) -> PendingStep:
        launched_at, requests = time.perf_counter(), self.scheduler.requests_of(step)
        if ngrams := self.model_runner.ngrams:
            ngrams.expect(requests)
        output = self.runner.forward(step)
        self.decode_steps += step.mode is Mode.DECODE
        if ngrams:
            ngrams.read_ahead(step, requests)

        self._commit_pending()  # which also starts each grammar's next mask
        sampling = [request for request, sequence in zip(requests, step.sequences, strict=True) if sequence.num_logits]
        drafted = output.drafts.read() if output.drafts else []
        sampled = self._sample(sampling, output, drafted)
        completion = self.runner.finish(sampled.next_tokens)

        self.scheduler.launched(step, sampled.drafts)
        transfers = self.offloading.take_queued() if self.offloading else []
        return PendingStep(step, launched_at, output.prompt_logprobs, sampled, completion, transfers, drafted)

    def _sample(self, requests: Sequence[Request], output: ForwardOutput, drafted: Sequence[list[int]]) -> Sampled:
        logits, patience = output.logits, self._mask_patience()
        if logits is None or not drafted:
            return self.sampler.sample(*self._late_masks.take_ready(requests, logits, patience))
        logits, deadline = logits.unflatten(0, (len(requests), -1)), time.perf_counter() + patience
        drafts = VerifiableDrafts(requests, drafted, logits)
        ready, first_logits = self._late_masks.take_ready(requests, logits[:, 0], patience)
        return self.sampler.sample(ready, first_logits, drafts.take(max(0.0, deadline - time.perf_counter())))

    def _may_run_ahead(self, pending: PendingStep) -> bool:
        """Whether to launch the next step before committing the pending one.

        A step that has already ended is committed first, so that its tokens do not wait for another launch. N-gram
        tables on disk need every sampled token on the host.
        """
        return not pending.completion.is_done() and not (self.model_runner.ngrams and pending.sampled.draws)

    def _mask_patience(self) -> float:
        """Returns how long to wait for grammar masks. Half a step is free, since the forward pass runs meanwhile."""
        return _LONE_MASK_SECONDS if len(self.scheduler.requests) == 1 else self._decode_seconds / 2

    def _commit_pending(self) -> None:
        """Waits for the pending step, if there is one, and delivers its tokens."""
        pending, self._pending = self._pending, None
        if not pending:
            return
        pending.completion.wait()
        kept = pending.sampled.kept()
        self._record_time(pending, sum(map(len, kept.values())))
        if self.offloading:
            self.offloading.start(pending.transfers)
        for chunk in pending.step.sequences:
            if not chunk.num_logits and (request := self.scheduler.requests.get(chunk.request_id)):
                request.report_progress(chunk.end)
        for scored in pending.prompt_logprobs:
            if request := self.scheduler.requests.get(scored.request_id):
                self._deliver(request, partial(request.add_prompt_logprobs, scored.start, scored.logprobs))
        self._count_drafts(pending, kept)
        self._commit_tokens(kept, pending.sampled.logprobs)

    def _commit_tokens(self, kept: KeptTokens, logprobs: Logprobs | None) -> None:
        self.scheduler.commit(kept)
        for request, tokens in kept.items():
            for depth, (token, row) in enumerate(tokens):
                if depth:
                    self.scheduler.accept_draft(request)
                self._deliver(request, partial(request.add_token, token, logprobs, row))

    def _count_drafts(self, pending: PendingStep, kept: KeptTokens) -> None:
        controller, requests = self.scheduler.controller, self.scheduler.requests
        for sequence, drafts in zip(pending.step.sequences, pending.drafted, strict=False):
            if controller and sequence.drafts and (request := requests.get(sequence.request_id)) and request in kept:
                request.count_drafts(len(drafts), len(kept[request]) - 1)
                controller.observe(request, sequence.drafts, len(drafts), len(kept[request]) - 1)

    def _record_time(self, pending: PendingStep, new_tokens: int) -> None:
        began, self._committed_at = max(pending.launched_at, self._committed_at), time.perf_counter()
        seconds, tokens = self._committed_at - began, pending.step.num_tokens
        if pending.step.mode is Mode.DECODE:
            self._decode_seconds = seconds
            if self.recorder:
                self.recorder.add_time(new_tokens if pending.drafted else tokens, seconds)
            if controller := self.scheduler.controller:
                controller.add_time(pending.step, sum(map(len, pending.drafted)), seconds)
        elif self.offloading:
            self.offloading.policy.prefill.add(tokens, seconds)

    def _idle(self) -> None:
        """With nothing to schedule: commits the pending step, or else waits briefly for a mask, image or transfer."""
        had_pending = self._pending is not None
        self._commit_pending()
        if self.offloading:
            self.offloading.start(self.offloading.take_queued())
        if had_pending:
            return
        if self._late_masks:
            self._late_masks.wait(_POLL_SECONDS)
            self._sample_late_requests()
        elif self.images and self.images.is_busy:
            self.images.wait(_IMAGE_POLL_SECONDS)
        elif self.offloading and self.busy:
            self.offloading.wait(_POLL_SECONDS)

    def _sample_late_requests(self) -> None:
        """Samples and commits, outside any step, for the requests whose late masks have arrived."""
        try:
            sampled = self.sampler.sample(*self._late_masks.take_ready([], None, 0))
        except Exception as error:
            if not (reason := _out_of_memory_message(error)):
                raise
            for request in [request for request in self.scheduler.running if request.needs_token]:
                self._fail(request, EngineError(reason))
        else:
            self.device.synchronize()
            self._commit_tokens(sampled.kept(), sampled.logprobs)

    def _recover(self, step: Step, reason: str) -> None:
        """After running out of memory: fails the step's largest request, and starts the others again.

        The plan leaves room for any step, so something outside the engine must have taken the memory.
        """
        self._commit_pending()
        self.runner.abort_step()
        self.device.synchronize()  # so that no load of saved context can race the part of the step that was queued
        if step.lent_blocks is not None:  # the step may have failed before it told the expert cache
            self.model_runner.resizer.use_lent_blocks(step.lent_blocks)
        self.scheduler.restart(step)
        largest = max(step.sequences, key=lambda sequence: sequence.query_len)
        if request := self.scheduler.requests.get(largest.request_id):
            self._fail(request, EngineError(reason))

    def _remove_unwanted(self) -> None:
        """Removes the requests that have been cancelled, or whose grammars or images have failed."""
        while self.scheduler.cancellations:
            request = self.scheduler.cancellations.popleft()
            self._deliver(request, request.abandon)
        for request in self.scheduler.upcoming:
            if request.cancelled:
                self._deliver(request, request.abandon)
            elif request.constraint and (reason := request.constraint.error):
                self._fail(request, EngineError(f"The answer cannot be held to its schema or grammar: {reason}"))
            elif request.images and (error := request.images.error):
                self._fail(request, EngineError(f"An image cannot be encoded. {error}"))

    def _deliver(self, request: Request, make_output: Callable[[], Output | None]) -> None:
        """Makes and delivers a request's next output. An error in either fails only this request."""
        if request.finished:
            return
        try:
            output = make_output()
        except Exception as error:
            self._fail(request, _request_error(error))
            return
        if request.finished:  # removed before its last output, so that statistics read then include all its steps
            self._remove(request)
        try:
            if output:
                request.deliver(output)
        except Exception as error:
            self._fail(request, _request_error(error))

    def _fail(self, request: Request, error: EngineError) -> None:
        if request.id in self.scheduler.requests:
            self._remove(request)
        request.fail(error)

    def _remove(self, request: Request) -> None:
        self.scheduler.remove(request)
        self._late_masks.forget(request)
        if self.recorder:
            self.recorder.send()


def _request_error(error: Exception) -> EngineError:
    log.error("A request has failed", exc_info=error)
    return EngineError(_out_of_memory_message(error) or f"This request has failed: {error!r}")


def _out_of_memory_message(error: Exception) -> str | None:
    """Returns what to tell a request if `error` is a lack of memory. torch has no exception class for the host's."""
    if isinstance(error, torch.OutOfMemoryError):
        return _GPU_IS_FULL
    return _HOST_IS_FULL if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error) else None
