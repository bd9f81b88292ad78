"""Queues steps on the device. It never waits for one: the engine does, when it commits."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from stoker.engine import batch as batches
from stoker.engine.logprobs import Scores
from stoker.engine.lookups import DiskLookups
from stoker.engine.request import Request
from stoker.engine.sampler import Sampler
from stoker.engine.scheduler import Chunk
from stoker.experts.schedule import ExpertSchedule
from stoker.hardware.device import Device
from stoker.kernels.ops import Batch, Kernels
from stoker.layers.decoder import Decoder
from stoker.layers.step import Step
from stoker.state.offload.completion import Transfer
from stoker.state.pool import StatePool
from stoker.state.windows import Span

SCORED_ROWS = 64  # prompt positions whose logits exist at once


@dataclass
class Flight:
    """A queued step. Its results are valid once `done` has passed."""

    sampling: list[Chunk]
    tokens: Tensor | None = None  # one for each of those
    scores: Scores | None = None
    prompt_scores: list[tuple[Chunk, int, Scores]] = field(default_factory=list)  # with the first one's position
    done: torch.Event | None = None
    decoded: int = 0  # tokens, if it ran one of every sequence
    prefilled: int = 0  # tokens, otherwise
    transfers: list[Transfer] = field(default_factory=list)  # that start when it has ended
    launched: float = field(default_factory=time.perf_counter)


@dataclass(frozen=True)
class _Graph:
    packed: Tensor  # its input
    replay: Callable[[], None]
    logits: Tensor  # valid until any graph is replayed


class Runner:
    def __init__(
        self,
        device: Device,
        kernels: Kernels,
        model: Decoder,
        pool: StatePool,
        decode_experts: Sequence[ExpertSchedule],  # decode steps take them in turn
        prefill_experts: ExpertSchedule,
        rows: int,
        trace: Tensor | None,
        route_log: Tensor | None,  # for decode steps
        lookups: DiskLookups | None = None,
    ) -> None:
        self._lookups = lookups
        self._device = device
        self._kernels = kernels
        self._model = model
        self._pool = pool
        self._decode_experts, self._turns = dict.fromkeys(decode_experts), itertools.cycle(decode_experts)
        self._prefill_experts = prefill_experts
        self._trace, self._route_log = trace, route_log
        self._trace_tokens = 1 if trace is None else trace.shape[1]
        self._sampler = Sampler(device, rows, model.vocab_size)
        self._sampled = torch.zeros(rows, dtype=torch.int32, device=device.torch)
        self._graphs: dict[tuple[int, ExpertSchedule], _Graph] = {}
        self._prompt_graphs: dict[int, _Graph] = {}

    def capture(self, size: int) -> None:
        """Captures decode for batches of up to `size` sequences. Kernels cannot compile during a capture."""
        packed = batches.pack([], size, self._trace_tokens).to(self._device.torch)
        for experts in self._decode_experts:
            self._graphs[size, experts] = self._capture(packed, self._step(batches.view(packed, [1] * size), experts))

    def capture_prompt(self, size: int) -> None:
        """Captures a lone prompt of up to `size` tokens, whose launches would take longer than its work."""
        packed = batches.pack([], size, self._trace_tokens).to(self._device.torch)
        self._prompt_graphs[size] = self._capture(
            packed, self._step(batches.view(packed, [size]), self._prefill_experts)
        )

    def take_turns(self, decode_experts: Sequence[ExpertSchedule]) -> None:
        """Later decode steps use these in turn. They are among those that it was made with."""
        self._turns = itertools.cycle(decode_experts)

    def reserve(self, tokens: int) -> None:
        """Leaves one block with torch's allocator, from which it cuts every step's activations."""
        torch.empty(tokens * self._model.activation_bytes, dtype=torch.uint8, device=self._device.torch)

    def run_idle(self, counts: Sequence[int]) -> None:
        """Launches the layers' kernels as for sequences of these lengths, with padding for tokens."""
        packed = batches.pack([], sum(counts), self._trace_tokens)
        packed[-1] = 0  # every sequence is empty
        batch = batches.view(self._device.upload(packed), counts)
        for experts in self._decode_experts if batch.is_decode else [self._prefill_experts]:
            self._model.forward(self._step(batch, experts), self._model.sample_layers)
            experts.end_step()

    def idle_logits(self, rows: int) -> Tensor:
        return self._model.logits(
            self._kernels, torch.zeros(rows, self._model.residual_size, device=self._device.torch)
        )

    def sample_idle(self, requests: Sequence[Request]) -> None:
        """Only while no request is running."""
        chunks = [Chunk(request, row, 0, 1, True, True, 0, []) for row, request in enumerate(requests)]
        self._sample(self.idle_logits(len(chunks)), Flight(chunks))

    def abandon_step(self) -> None:
        """After a launch that broke off. No sequence's state can be trusted."""
        self._prefill_experts.abandon_step()

    def launch(self, chunks: Sequence[Chunk]) -> Flight:
        for chunk in chunks:
            if chunk.new_pages:
                self._pool.map_pages(chunk.row, chunk.first_new_page, chunk.new_pages)
            if chunk.admitted:
                self._sampler.admit(chunk.request, chunk.row)
        spans = [Span(chunk.row, chunk.start, chunk.end, chunk.checkpoint, chunk.marks) for chunk in chunks]
        self._pool.before_step(spans)
        flight = Flight([chunk for chunk in chunks if chunk.samples])
        flight.decoded = len(chunks) * all(chunk.tokens == 1 for chunk in chunks)
        flight.prefilled = sum(chunk.tokens for chunk in chunks) - flight.decoded
        experts = next(self._turns) if flight.decoded else self._prefill_experts
        found = self._find_graph(experts, chunks) if len(flight.sampling) == len(chunks) else None
        if self._lookups:  # in a prompt's graph, padding comes first
            first_token = int(found[1][-1, 0]) if found else 0
            self._lookups.stage(chunks, first_token, self._sampled)
        logits = self._replay(*found)[: len(chunks)] if found else self._run_eagerly(experts, chunks, flight)
        if logits is not None:
            self._sample(logits, flight)
        self._pool.after_step(spans)
        flight.done = self._device.mark()
        if self._lookups:
            self._lookups.look_ahead(chunks)
        return flight

    def _step(self, batch: Batch, experts: ExpertSchedule) -> Step:
        log = self._route_log if batch.is_decode else None
        return Step(self._kernels, batch, self._pool.layers, experts, self._sampled, self._trace, log)

    def _capture(self, packed: Tensor, step: Step) -> _Graph:
        logits = []

        def work() -> None:
            logits.append(self._model.logits(self._kernels, self._model.forward(step)[-step.batch.sequences :]))
            step.experts.end_step()  # after the head, which hides the last promotions

        return _Graph(packed, self._kernels.capture(work), logits[0])

    def _find_graph(self, experts: ExpertSchedule, chunks: Sequence[Chunk]) -> tuple[_Graph, Tensor] | None:
        """The smallest that holds these chunks, with its input."""
        if all(chunk.tokens == 1 for chunk in chunks):
            if size := min((size for size, _ in self._graphs if size >= len(chunks)), default=0):
                return self._graphs[size, experts], batches.pack(chunks, size - len(chunks), self._trace_tokens)
        elif len(chunks) == 1 and not chunks[0].request.scores_prompt:
            size = min((size for size in self._prompt_graphs if size >= chunks[0].tokens), default=0)
            if size:
                return self._prompt_graphs[size], batches.pack_prompt(chunks[0], size, self._trace_tokens)
        return None

    def _replay(self, graph: _Graph, packed: Tensor) -> Tensor:
        graph.packed.copy_(self._device.staged(packed), non_blocking=True)
        graph.replay()
        return graph.logits

    def _run_eagerly(self, experts: ExpertSchedule, chunks: Sequence[Chunk], flight: Flight) -> Tensor | None:
        packed = self._device.upload(batches.pack(chunks, 0, self._trace_tokens))
        step = self._step(batches.view(packed, [chunk.tokens for chunk in chunks]), experts)
        residual = self._model.forward(step)
        step.experts.end_step()
        last_rows = []
        for chunk, rows in zip(chunks, residual.split([chunk.tokens for chunk in chunks]), strict=True):
            if chunk.request.scores_prompt:
                self._score_prompt(chunk, rows, flight)
            if chunk.samples:
                last_rows.append(rows[-1])
        return self._model.logits(self._kernels, torch.stack(last_rows)) if last_rows else None

    def _score_prompt(self, chunk: Chunk, residual: Tensor, flight: Flight) -> None:
        request = chunk.request
        end = min(chunk.end, request.prompt_tokens - 1)
        for first in range(chunk.start, end, SCORED_ROWS):
            following = self._device.upload(torch.tensor(request.tokens[first + 1 : min(first + SCORED_ROWS, end) + 1]))
            logits = self._model.logits(self._kernels, residual[first - chunk.start :][: len(following)])
            flight.prompt_scores.append(
                (chunk, first, Scores(logits, following, request.sampling.prompt_logprobs or 0))
            )

    def _sample(self, logits: Tensor, flight: Flight) -> None:
        requests = [chunk.request for chunk in flight.sampling]
        rows = self._device.upload(torch.tensor([chunk.row for chunk in flight.sampling]))
        tokens = self._sampler.sample(logits, requests, [chunk.end for chunk in flight.sampling], rows)
        self._sampled.scatter_(0, rows, tokens.int())
        flight.tokens = tokens.to("cpu", non_blocking=True)
        tops = [request.sampling.logprobs for request in requests if request.sampling.logprobs is not None]
        flight.scores = Scores(logits, tokens, max(tops)) if tops else None
