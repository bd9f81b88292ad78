"""Runs steps on one rank's device: by replaying a CUDA graph if one fits the step, and otherwise eagerly."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.engine.batch import pack, unpack
from stoker.engine.cache_resizer import CacheResizer
from stoker.engine.logprobs import Logprobs
from stoker.engine.ngram_staging import NgramStager
from stoker.engine.runner import Completion, ForwardOutput, PromptLogprobs
from stoker.engine.step import Mode, ScheduledSequence, Step
from stoker.errors import StokerError
from stoker.experts.backend import Backend
from stoker.experts.host import HostExperts
from stoker.hardware.collectives import NO_COLLECTIVES
from stoker.hardware.device import Device
from stoker.kernels.cpu import CpuKernels
from stoker.kernels.ops import Batch
from stoker.layers.decoder import Decoder
from stoker.layers.forward_context import ForwardContext
from stoker.layers.ranks import Ranks
from stoker.planning.plan import Plan
from stoker.planning.sizes import SCORED_ROWS
from stoker.state.pool import StatePool


class GraphKey(NamedTuple):
    """The largest step that a graph runs. A smaller one is padded: decode with sequences, and prefill with tokens."""

    mode: Mode
    num_sequences: int
    query_len: int

    @property
    def query_lens(self) -> list[int]:
        return [self.query_len] * self.num_sequences

    def fits(self, step: Step) -> bool:
        if step.mode is not self.mode or len(step.sequences) > self.num_sequences:
            return False
        if any(sequence.scored_ids for sequence in step.sequences):
            return False
        if self.mode is Mode.DECODE:
            return all(sequence.query_len == sequence.num_logits == self.query_len for sequence in step.sequences)
        return all(sequence.query_len <= self.query_len and sequence.num_logits == 1 for sequence in step.sequences)


@dataclass(frozen=True)
class _Graph:
    packed: Tensor  # its input
    replay: Callable[[], None]
    logits: Tensor  # valid until any graph is replayed, since graphs share their memory


@dataclass
class ModelRunner:
    """The `Runner` of one rank. On the CPU, a graph is a recorded list of native calls."""

    device: Device
    ranks: Ranks
    model: Decoder
    pool: StatePool
    backend: Backend
    resizer: CacheResizer
    plan: Plan
    ngrams: NgramStager | None = None
    # `MeasuredRunner` sets these two, which `ForwardContext` describes. Only decode steps log their routes.
    forced_routes: Tensor | None = None
    route_log: Tensor | None = None
    graphs: dict[GraphKey, _Graph] = field(default_factory=dict, init=False)

    def forward(self, step: Step) -> ForwardOutput:
        self._prepare_state(step)
        if self.backend.host:
            self.backend.host.wake()
        if key := min((key for key in self.graphs if key.fits(step)), default=None):
            output = self._replay(key, step)
        else:
            output = self._run_eagerly(step)
        for sequence in step.sequences:  # the layers have saved the snapshots that fall inside a chunk
            if sequence.end in sequence.snapshot_rows:
                self.pool.copy_recurrent_state(sequence.row, sequence.snapshot_rows[sequence.end])
        if self.backend.calibrated and step.mode is Mode.DECODE:
            self.backend.calibrated.after_decode_step()
        return output

    def finish(self, rows: Tensor | None = None, tokens: Tensor | None = None) -> Completion:
        if rows is not None and tokens is not None:
            self.pool.last_tokens.scatter_(0, rows, tokens.int())
        self.ranks.collectives.broadcast(self.pool.last_tokens)
        return _DeviceCompletion(self.device.record_event(), self.backend.host)

    def abort_step(self) -> None:
        self.backend.prefill.abandon_step()

    def set_budget(self, nbytes: int) -> str | None:
        try:
            self.resizer.set_budget(nbytes)
            if self.device.is_gpu:
                self.reserve_activations()
        except (StokerError, torch.OutOfMemoryError) as error:
            return str(error)
        return None

    def heartbeat(self) -> int:
        kernels, host = self.ranks.kernels, self.backend.host
        return (kernels.heartbeat() if isinstance(kernels, CpuKernels) else 0) + (host.heartbeat() if host else 0)

    def capture(self, key: GraphKey) -> None:
        """Captures a graph. Its kernels must have been compiled, since that cannot happen during a capture."""
        packed = pack([], key.query_lens).to(self.device.torch)
        context, logits = self._context(key.mode, unpack(packed, key.mode, key.query_lens)), []

        def work() -> None:
            hidden = self._run_layers(context)
            if key.mode is Mode.PREFILL:
                hidden = self._last_of_each_sequence(hidden, context.batch)
            logits.append(self.model.logits(self.ranks, hidden))
            context.experts.end_step()  # after the head, so that the last promotions overlap with it

        self.graphs[key] = _Graph(packed, self.ranks.kernels.capture(work), logits[0])

    def reserve_activations(self) -> None:
        """Leaves one block in torch's caching allocator, from which it will cut every step's activations."""
        nbytes = self.plan.max_step_tokens * self.model.activation_bytes
        torch.empty(nbytes, dtype=torch.uint8, device=self.device.torch)

    def dummy_forward(self, mode: Mode, query_lens: Sequence[int]) -> None:
        """For warm-up: launches the kernels of a step of this shape on padding, in one layer of each kind."""
        packed = pack([], query_lens)
        packed[-1] = 0  # every sequence is empty
        context = self._context(mode, unpack(self.device.upload(packed), mode, query_lens))
        self._run_layers(replace(context, ranks=self._warm_up_ranks), self.model.sample_layers)
        context.experts.end_step()

    def dummy_logits(self, rows: int) -> Tensor:
        hidden = torch.zeros(rows, self.model.residual_size, device=self.device.torch)
        return self.model.logits(self._warm_up_ranks, hidden)

    @property
    def _warm_up_ranks(self) -> Ranks:
        """Warm-up uses no collective, since ranks on different cards rehearse different shapes."""
        return replace(self.ranks, collectives=NO_COLLECTIVES)

    def _prepare_state(self, step: Step) -> None:
        if step.lent_blocks is not None:
            self.resizer.use_lent_blocks(step.lent_blocks)
        for sequence in step.sequences:
            self.pool.map_pages(sequence.row, sequence.new_pages, sequence.new_window_pages)
            if sequence.restore_row is not None:
                self.pool.copy_recurrent_state(sequence.restore_row, sequence.row)
        if self.ngrams:
            self.ngrams.broadcast(self.ranks.collectives, step.num_tokens)

    def _context(self, mode: Mode, batch: Batch) -> ForwardContext:
        experts, log = (self.backend.decode, self.route_log) if mode is Mode.DECODE else (self.backend.prefill, None)
        return ForwardContext(self.ranks.kernels, self.ranks, batch, self.pool.layers, experts, self.forced_routes, log)

    def _run_layers(self, context: ForwardContext, layers: Sequence[int] | None = None) -> Tensor:
        context.kernels.resolve_batch(context.batch, self.pool.last_tokens, self.pool.lengths)
        return self.model.forward(context, layers)

    def _last_of_each_sequence(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Picks those rows on the device, since a graph does not know where its padding begins."""
        last = hidden.new_empty(batch.sequences, hidden.shape[1])
        self.ranks.kernels.in_torch(lambda: torch.index_select(hidden, 0, batch.starts[1:] - 1, out=last))
        return last

    def _replay(self, key: GraphKey, step: Step) -> ForwardOutput:
        graph = self.graphs[key]
        graph.packed.copy_(self.device.staged(pack(step.sequences, key.query_lens)), non_blocking=True)
        graph.replay()
        return ForwardOutput(graph.logits[: sum(sequence.num_logits for sequence in step.sequences)])

    def _run_eagerly(self, step: Step) -> ForwardOutput:
        packed = self.device.upload(pack(step.sequences, step.query_lens))
        context = self._context(step.mode, unpack(packed, step.mode, step.query_lens))
        hidden = self._run_layers(context)
        context.experts.end_step()
        wanted, prompt_logprobs = [], list[PromptLogprobs]()
        for sequence, rows in zip(step.sequences, hidden.split(step.query_lens), strict=True):
            prompt_logprobs += self._score_prompt(sequence, rows)
            if sequence.num_logits:
                wanted.append(rows[-sequence.num_logits :])
        return ForwardOutput(self.model.logits(self.ranks, torch.cat(wanted)) if wanted else None, prompt_logprobs)

    def _score_prompt(self, sequence: ScheduledSequence, hidden: Tensor) -> Iterator[PromptLogprobs]:
        """Works on a few rows at a time, since the logits of a whole chunk would take gigabytes."""
        for first in range(0, len(sequence.scored_ids), SCORED_ROWS):
            ids = self.device.upload(torch.tensor(sequence.scored_ids[first : first + SCORED_ROWS]))
            logprobs = Logprobs(self.model.logits(self.ranks, hidden[first:][: len(ids)]), ids, sequence.top_logprobs)
            yield PromptLogprobs(sequence.request_id, sequence.start + first, logprobs)


@dataclass(frozen=True)
class _DeviceCompletion:
    event: torch.Event | None  # None on the CPU, where nothing is queued
    host: HostExperts | None

    def is_done(self) -> bool:
        return self.event is None or self.event.query()

    def wait(self) -> None:
        if self.event:
            self.event.synchronize()
        if self.host:
            self.host.check()
