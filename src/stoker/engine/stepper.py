"""Queues a rank's steps on its device, as graphs where it has them. It never waits for one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stoker.engine import batch as batches
from stoker.engine.batch import Order, Orders
from stoker.engine.cache_resizer import CacheResizer
from stoker.engine.ngram_staging import DiskLookups
from stoker.errors import StokerError
from stoker.experts.schedule import ExpertSchedule
from stoker.experts.stats.all_ranks import AllRankCounters
from stoker.hardware.collectives import NO_COLLECTIVES
from stoker.hardware.device import Device
from stoker.kernels.cpu import CpuKernels
from stoker.kernels.ops import Batch
from stoker.layers.decoder import Decoder
from stoker.layers.forward_context import ForwardContext
from stoker.layers.ranks import Ranks
from stoker.planning.sizes import SCORED_ROWS
from stoker.state.pool import StatePool

_Score = Callable[[int, int, Tensor], None]  # takes a sequence's index, a position, and the logits from there on


@dataclass(frozen=True)
class _Graph:
    packed: Tensor  # its input
    replay: Callable[[], None]
    logits: Tensor  # valid until any graph is replayed


class Stepper:
    def __init__(
        self,
        device: Device,
        ranks: Ranks,
        model: Decoder,
        pool: StatePool,
        room: CacheResizer,
        decode_experts: Sequence[ExpertSchedule],
        prefill_experts: ExpertSchedule,
        rows: int,
        trace: Tensor | None,
        route_log: Tensor | None,  # for decode steps
        lookups: DiskLookups | None,
        counters: AllRankCounters | None,
    ) -> None:
        self.device, self.pool, self.room, self.lookups = device, pool, room, lookups
        self.decode_experts, self.prefill_experts = list(dict.fromkeys(decode_experts)), prefill_experts
        self.sampled = torch.zeros(rows, dtype=torch.int32, device=device.torch)  # each row's last token
        self._lengths = torch.zeros_like(self.sampled)
        self._model, self._counters = model, counters
        self._kernels, self._ranks = ranks.kernels, ranks
        self._idle_ranks = replace(ranks, collectives=NO_COLLECTIVES)  # each warms up by itself, for its own card
        self._trace, self._route_log = trace, route_log
        self._trace_tokens = 1 if trace is None else trace.shape[1]
        self._graphs: dict[tuple[int, ExpertSchedule], _Graph] = {}
        self._prompt_graphs: dict[int, _Graph] = {}

    def capture(self, size: int) -> None:
        """Captures decode for batches of up to `size` sequences. Kernels cannot compile during a capture."""
        packed = batches.pack([], size, self._trace_tokens).to(self.device.torch)
        for experts in self.decode_experts:
            self._graphs[size, experts] = self._capture(packed, self._step(batches.view(packed, [1] * size), experts))

    def capture_prompt(self, size: int) -> None:
        """Captures a lone prompt of up to `size` tokens, whose launches would take longer than its work."""
        packed = batches.pack([], size, self._trace_tokens).to(self.device.torch)
        self._prompt_graphs[size] = self._capture(
            packed, self._step(batches.view(packed, [size]), self.prefill_experts)
        )

    def reserve(self, tokens: int) -> None:
        """Leaves one block with torch's allocator, from which it cuts every step's activations."""
        torch.empty(tokens * self._model.activation_bytes, dtype=torch.uint8, device=self.device.torch)

    def set_budget(self, nbytes: int, step_tokens: int) -> str | None:
        """Between steps. Returns why it cannot keep to it, if so."""
        try:
            self.room.set_budget(nbytes)
            if self.device.is_gpu:
                self.reserve(step_tokens)
        except (StokerError, torch.OutOfMemoryError) as error:
            return str(error)
        return None

    def heartbeat(self) -> int:
        """A number that changes as a step advances on the CPU. A GPU has no such sign. Any thread may ask."""
        return self._kernels.heartbeat() if isinstance(self._kernels, CpuKernels) else 0

    def run_idle(self, counts: Sequence[int]) -> None:
        """Launches the layers' kernels as for sequences of these lengths, with padding for tokens."""
        packed = batches.pack([], sum(counts), self._trace_tokens)
        packed[-1] = 0  # every sequence is empty
        batch = batches.view(packed := self.device.upload(packed), counts)
        for experts in self.decode_experts if batch.max_query_len == 1 else [self.prefill_experts]:
            self._forward(
                packed, replace(self._step(batch, experts), ranks=self._idle_ranks), self._model.sample_layers
            )
            experts.end_step()

    def idle_logits(self, rows: int) -> Tensor:
        return self._model.logits(
            self._idle_ranks, torch.zeros(rows, self._model.residual_size, device=self.device.torch)
        )

    def begin(
        self, orders: Orders, stage: Callable[[int], None] = lambda _: None, score: _Score = lambda *_: None
    ) -> Tensor | None:
        """The logits of the sequences that sample. Rank 0 alone stages n-grams, from a token on, and reads scores."""
        if orders.lent is not None:
            self.room.lend(orders.lent)
        for order in orders.sequences:
            if order.new_pages:
                self.pool.map_pages(order.span.row, order.first_new_page, order.new_pages)
        self.pool.before_step(orders.spans, orders.windows)
        experts = self.prefill_experts if orders.turn is None else self.decode_experts[orders.turn]
        found = self._find_graph(experts, orders)
        if self.lookups:  # in a prompt's graph, padding comes first
            stage(first_token := int(found[1][-1, 0]) if found else 0)
            self.lookups.share(self._ranks.collectives, first_token, orders.tokens)
        if found:
            return self._replay(*found)[: len(orders.sequences)]
        return self._run_eagerly(experts, orders.sequences, score)

    def end(self, orders: Orders) -> torch.Event | None:
        """Once rank 0 has written to `sampled`."""
        self._ranks.collectives.broadcast(self.sampled)
        self.pool.after_step(orders.spans)
        if self._counters and orders.is_decode:
            self._counters.all_reduce()
        return self.device.record_event()

    def _step(self, batch: Batch, experts: ExpertSchedule) -> ForwardContext:
        log = self._route_log if batch.max_query_len == 1 else None
        return ForwardContext(self._kernels, self._ranks, batch, self.pool.layers, experts, None, log)

    def _forward(self, packed: Tensor, step: ForwardContext, layers: Sequence[int] | None = None) -> Tensor:
        self._kernels.resolve_batch(step.batch, self.sampled, self._lengths)
        if (trace := self._trace) is not None:
            forced = trace.new_empty(len(trace), packed.shape[1], trace.shape[2])
            self._kernels.in_torch(lambda: torch.index_select(trace, 1, packed[0], out=forced))
            step = replace(step, forced_routes=forced)
        return self._model.forward(step, layers)

    def _capture(self, packed: Tensor, step: ForwardContext) -> _Graph:
        logits = []

        def work() -> None:
            logits.append(self._model.logits(self._ranks, self._forward(packed, step)[-step.batch.sequences :]))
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
        graph.packed.copy_(self.device.staged(packed), non_blocking=True)
        graph.replay()
        return graph.logits

    def _run_eagerly(self, experts: ExpertSchedule, orders: Sequence[Order], score: _Score) -> Tensor | None:
        counts = [order.tokens for order in orders]
        packed = self.device.upload(batches.pack(orders, 0, self._trace_tokens))
        step = self._step(batches.view(packed, counts), experts)
        residual = self._forward(packed, step)
        step.experts.end_step()
        last_rows = []
        for index, (order, rows) in enumerate(zip(orders, residual.split(counts), strict=True)):
            for at in range(0, len(order.scored), SCORED_ROWS):
                scored = rows[at : min(at + SCORED_ROWS, len(order.scored))]
                score(index, order.scored[at], self._model.logits(self._ranks, scored))
            if order.samples:
                last_rows.append(rows[-1])
        return self._model.logits(self._ranks, torch.stack(last_rows)) if last_rows else None
