"""Queues steps on the device. It never waits for one: the engine does, when it commits."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import torch
from torch import Tensor

from stoker.engine import batch as batches
from stoker.engine.batch import Order, Orders
from stoker.engine.logprobs import Scores
from stoker.engine.lookups import DiskLookups
from stoker.engine.ranks.team import JointMark, Team
from stoker.engine.request import Request
from stoker.engine.room import Room
from stoker.engine.sampler import Sampler
from stoker.engine.scheduler import Chunk
from stoker.engine.sizes import SCORED_ROWS
from stoker.errors import StokerError
from stoker.experts.schedule import ExpertSchedule
from stoker.experts.stats.joint import JointCounters
from stoker.hardware.collectives import APART
from stoker.hardware.device import Device
from stoker.kernels.ops import Batch
from stoker.layers.decoder import Decoder
from stoker.layers.ranks import Ranks
from stoker.layers.step import Step
from stoker.state.lending import LendingPages
from stoker.state.offload.completion import Transfer
from stoker.state.pool import StatePool

_Score = Callable[[int, int, Tensor], None]  # takes a sequence's index, a position, and the logits from there on


@dataclass
class Flight:
    """A queued step. Its results are valid once `done` has passed."""

    sampling: list[Chunk]
    tokens: Tensor | None = None  # one for each of those
    scores: Scores | None = None
    prompt_scores: list[tuple[Chunk, int, Scores]] = field(default_factory=list)  # with the first one's position
    done: torch.Event | JointMark | None = None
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
        ranks: Ranks,
        model: Decoder,
        pool: StatePool,
        room: Room,
        decode_experts: Sequence[ExpertSchedule],  # decode steps take them in turn
        prefill_experts: ExpertSchedule,
        rows: int,
        trace: Tensor | None,
        route_log: Tensor | None,  # for decode steps
        lookups: DiskLookups | None = None,
        counters: JointCounters | None = None,
    ) -> None:
        self.team: Team | None = None  # of rank 0, once the others are ready to follow its steps
        self.lending: LendingPages | None = None  # likewise, if the cache borrows from the scheduler's pages
        self._lookups, self._counters = lookups, counters
        self._device = device
        self._kernels, self._ranks = ranks.kernels, ranks
        self._idle_ranks = replace(ranks, collectives=APART)  # each warms up by itself, for its own card
        self._model = model
        self._pool, self._room = pool, room
        self.occupancy = room.occupancy
        self._decode_experts, self._turns = list(dict.fromkeys(decode_experts)), itertools.cycle(decode_experts)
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

    def set_budget(self, nbytes: int, step_tokens: int) -> str | None:
        """Between steps, on every rank. Returns why one of them cannot keep to it, if so."""
        answers, refusal = self.team.ask("budget", nbytes, step_tokens) if self.team else [], None
        try:
            self._room.set_budget(nbytes)
            if self._device.is_gpu:
                self.reserve(step_tokens)
        except (StokerError, torch.OutOfMemoryError) as error:
            refusal = str(error)
        return next(filter(None, [refusal, *(answer.result() for answer in answers)]), None)

    def run_idle(self, counts: Sequence[int]) -> None:
        """Launches the layers' kernels as for sequences of these lengths, with padding for tokens."""
        packed = batches.pack([], sum(counts), self._trace_tokens)
        packed[-1] = 0  # every sequence is empty
        batch = batches.view(self._device.upload(packed), counts)
        for experts in self._decode_experts if batch.is_decode else [self._prefill_experts]:
            self._model.forward(replace(self._step(batch, experts), ranks=self._idle_ranks), self._model.sample_layers)
            experts.end_step()

    def idle_logits(self, rows: int) -> Tensor:
        return self._model.logits(
            self._idle_ranks, torch.zeros(rows, self._model.residual_size, device=self._device.torch)
        )

    def sample_idle(self, requests: Sequence[Request]) -> None:
        """Only while no request is running."""
        chunks = [Chunk(request, row, 0, 1, True, True, 0, []) for row, request in enumerate(requests)]
        self._sample(self.idle_logits(len(chunks)), Flight(chunks))

    def abandon_step(self) -> None:
        """After a launch that broke off. No sequence's state can be trusted."""
        self._prefill_experts.abandon_step()

    def launch(self, chunks: Sequence[Chunk]) -> Flight:
        sequences, is_decode = list(map(Order.of, chunks)), all(chunk.tokens == 1 for chunk in chunks)
        windows = self._pool.slide_windows([order.span for order in sequences])
        turn = self._decode_experts.index(next(self._turns)) if is_decode else None
        orders = Orders(sequences, windows, turn, self.lending.before_step(is_decode) if self.lending else None)
        if not self.team:
            return self._lead(chunks, orders)
        with self.team.step(orders) as for_all:
            flight = self._lead(chunks, orders)
        flight.done = for_all(cast(torch.Event | None, flight.done))
        return flight

    def follow(self, orders: Orders) -> torch.Event | None:
        """The step that rank 0 launches, but for reading its logits."""
        self._forward(orders, lambda first_token: None, lambda index, first, logits: None)
        return self._finish(orders)

    def _lead(self, chunks: Sequence[Chunk], orders: Orders) -> Flight:
        flight = Flight([chunk for chunk in chunks if chunk.samples], decoded=len(chunks) * orders.is_decode)
        flight.prefilled = orders.tokens - flight.decoded
        for chunk in chunks:
            if chunk.admitted:
                self._sampler.admit(chunk.request, chunk.row)

        def stage(first_token: int) -> None:
            assert self._lookups
            self._lookups.stage(chunks, first_token, self._sampled)

        def score(index: int, first: int, logits: Tensor) -> None:
            request = chunks[index].request
            following = self._device.upload(torch.tensor(request.tokens[first + 1 : first + 1 + len(logits)]))
            scores = Scores(logits, following, request.sampling.prompt_logprobs or 0)
            flight.prompt_scores.append((chunks[index], first, scores))

        if (logits := self._forward(orders, stage, score)) is not None:
            self._sample(logits, flight)
        flight.done = self._finish(orders)
        if self._lookups:
            self._lookups.look_ahead(chunks)
        return flight

    def _forward(self, orders: Orders, stage: Callable[[int], None], score: _Score) -> Tensor | None:
        """The logits of the sequences that sample."""
        if orders.lent is not None:
            self._room.lend(orders.lent)
        for order in orders.sequences:
            if order.new_pages:
                self._pool.map_pages(order.span.row, order.first_new_page, order.new_pages)
        self._pool.before_step(orders.spans, orders.windows)
        experts = self._prefill_experts if orders.turn is None else self._decode_experts[orders.turn]
        found = self._find_graph(experts, orders)
        if self._lookups:  # in a prompt's graph, padding comes first
            stage(first_token := int(found[1][-1, 0]) if found else 0)
            self._lookups.share(self._ranks.collectives, first_token, orders.tokens)
        if found:
            return self._replay(*found)[: len(orders.sequences)]
        return self._run_eagerly(experts, orders.sequences, score)

    def _finish(self, orders: Orders) -> torch.Event | None:
        self._ranks.collectives.copy_from_first(self._sampled)
        self._pool.after_step(orders.spans)
        if self._counters and orders.is_decode:
            self._counters.add_up()
        return self._device.mark()

    def _step(self, batch: Batch, experts: ExpertSchedule) -> Step:
        log = self._route_log if batch.is_decode else None
        return Step(self._kernels, self._ranks, batch, self._pool.layers, experts, self._sampled, self._trace, log)

    def _capture(self, packed: Tensor, step: Step) -> _Graph:
        logits = []

        def work() -> None:
            logits.append(self._model.logits(self._ranks, self._model.forward(step)[-step.batch.sequences :]))
            step.experts.end_step()  # after the head, which hides the last promotions

        return _Graph(packed, self._kernels.capture(work), logits[0])

    def _find_graph(self, experts: ExpertSchedule, orders: Orders) -> tuple[_Graph, Tensor] | None:
        """The smallest that holds these sequences, with its input."""
        each, count = orders.sequences, len(orders.sequences)
        if any(order.scored or not order.samples for order in each):
            return None
        if orders.is_decode:
            if size := min((size for size, _ in self._graphs if size >= count), default=0):
                return self._graphs[size, experts], batches.pack(each, size - count, self._trace_tokens)
        elif count == 1 and (size := min((size for size in self._prompt_graphs if size >= orders.tokens), default=0)):
            return self._prompt_graphs[size], batches.pack_prompt(each[0], size, self._trace_tokens)
        return None

    def _replay(self, graph: _Graph, packed: Tensor) -> Tensor:
        graph.packed.copy_(self._device.staged(packed), non_blocking=True)
        graph.replay()
        return graph.logits

    def _run_eagerly(self, experts: ExpertSchedule, orders: Sequence[Order], score: _Score) -> Tensor | None:
        packed, counts = (
            self._device.upload(batches.pack(orders, 0, self._trace_tokens)),
            [each.tokens for each in orders],
        )
        step = self._step(batches.view(packed, counts), experts)
        residual = self._model.forward(step)
        step.experts.end_step()
        last_rows = []
        for index, (order, rows) in enumerate(zip(orders, residual.split(counts), strict=True)):
            for at in range(0, len(order.scored), SCORED_ROWS):
                scored = rows[at : min(at + SCORED_ROWS, len(order.scored))]
                score(index, order.scored[at], self._model.logits(self._ranks, scored))
            if order.samples:
                last_rows.append(rows[-1])
        return self._model.logits(self._ranks, torch.stack(last_rows)) if last_rows else None

    def _sample(self, logits: Tensor, flight: Flight) -> None:
        requests = [chunk.request for chunk in flight.sampling]
        rows = self._device.upload(torch.tensor([chunk.row for chunk in flight.sampling]))
        tokens = self._sampler.sample(logits, requests, [chunk.end for chunk in flight.sampling], rows)
        self._sampled.scatter_(0, rows, tokens.int())
        flight.tokens = tokens.to("cpu", non_blocking=True)
        tops = [request.sampling.logprobs for request in requests if request.sampling.logprobs is not None]
        flight.scores = Scores(logits, tokens, max(tops)) if tops else None
