"""Runs steps on one rank's device: by replaying a CUDA graph if one fits the step, and otherwise eagerly."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.engine.batch import insert_drafts, pack, routed_batch, unpack, upload_images
from stoker.engine.cache_resizer import CacheResizer
from stoker.engine.logprobs import Logprobs
from stoker.engine.ngram_staging import NgramStager
from stoker.engine.runner import Completion, ForwardOutput, NextTokens, PromptLogprobs
from stoker.engine.sleep import ReleasableMemory
from stoker.engine.speculation.acceptance import accepted_batch, apply_accepted, rewind
from stoker.engine.speculation.device_drafts import StepDrafts, resolve_drafts
from stoker.engine.speculation.mtp_runner import MtpRunner
from stoker.engine.step import Mode, ScheduledSequence, Step
from stoker.errors import StokerError
from stoker.experts.backend import Backend
from stoker.experts.host import HostExperts
from stoker.hardware.collectives import NO_COLLECTIVES
from stoker.hardware.device import Device, SideStream
from stoker.kernels.cpu import CpuKernels
from stoker.kernels.ops import Batch
from stoker.layers.decoder import Decoder
from stoker.layers.forward_context import ForwardContext
from stoker.layers.ranks import Ranks
from stoker.planning.plan import Plan
from stoker.planning.sizes import SCORED_ROWS
from stoker.state.pool import StatePool

_IN_TURN = SideStream()


class GraphKey(NamedTuple):
    """The largest step that a graph runs. A smaller one is padded: decode with sequences, and prefill with tokens."""

    mode: Mode
    num_sequences: int
    query_len: int
    has_drafts: bool = False

    @property
    def query_lens(self) -> list[int]:
        return [self.query_len] * self.num_sequences

    def fits(self, step: Step) -> bool:
        if step.mode is not self.mode or step.has_drafts != self.has_drafts or len(step.sequences) > self.num_sequences:
            return False
        if any(sequence.scored_ids or sequence.images for sequence in step.sequences):
            return False
        if self.mode is Mode.DECODE:
            return all(sequence.query_len == sequence.num_logits == self.query_len for sequence in step.sequences)
        return all(sequence.query_len <= self.query_len and sequence.num_logits == 1 for sequence in step.sequences)


class _Acceptance(NamedTuple):
    """The second half of a step with drafts, which runs after sampling."""

    batch: Batch  # once it has run, the step's batch with position -1 for each rejected row
    run: Callable[[], None]


@dataclass(frozen=True)
class _Graph:
    packed: Tensor  # its input
    replay: Callable[[], None]
    logits: Tensor  # valid until any graph is replayed, since graphs share their memory
    acceptance: _Acceptance | None


@dataclass
class ModelRunner:
    """The `Runner` of one rank. On the CPU, a graph is a recorded list of native calls."""

    device: Device
    ranks: Ranks
    model: Decoder
    pool: StatePool
    backend: Backend
    resizer: CacheResizer
    memory: ReleasableMemory
    plan: Plan
    ngrams: NgramStager | None = None
    mtp: MtpRunner | None = None
    # `MeasuredRunner` sets these two, which `ForwardContext` describes. Only decode steps log their routes.
    forced_routes: Tensor | None = None
    route_log: Tensor | None = None
    graphs: dict[GraphKey, _Graph] = field(default_factory=dict, init=False)
    acceptance: _Acceptance | None = field(default=None, init=False)  # of the latest step
    _dropped_graphs: list[GraphKey] = field(default_factory=list, init=False)  # by sleep, and not yet captured again

    def forward(self, step: Step) -> ForwardOutput:
        self._prepare_state(step)
        if self.backend.host:
            self.backend.host.wake()
        drafts = self._draft(step) if step.has_drafts else None
        if self.ngrams:
            self.ngrams.stage(step, drafts, self.ranks.collectives)
        key = self._graph_for(step)
        output = self._replay(key, step, drafts) if key else self._run_eagerly(step, drafts)
        for sequence in step.sequences:  # the layers have saved the snapshots that fall inside a chunk
            if sequence.end in sequence.snapshot_rows:
                self.pool.copy_recurrent_state(sequence.row, sequence.snapshot_rows[sequence.end])
        if self.backend.calibrated and step.mode is Mode.DECODE:
            self.backend.calibrated.after_decode_step()
        return output

    def finish(self, sampled: NextTokens | None = None) -> Completion:
        if sampled:
            self.pool.last_tokens.scatter_(0, sampled.rows, sampled.tokens.int())
            if sampled.accepted is not None:
                self.pool.lengths.index_add_(0, sampled.rows, sampled.accepted.int())
        self.ranks.collectives.broadcast(self.pool.progress)
        if self.acceptance:
            self.acceptance.run()
        return _DeviceCompletion(self.device.record_event(), self.backend.host)

    def abort_step(self) -> None:
        self.device.synchronize()  # the step may have left work on other streams
        self.backend.prefill.abandon_step()

    def set_budget(self, nbytes: int) -> str | None:
        return _refusal_of(partial(self.resizer.set_budget, nbytes), self._reserve_on_gpu)

    def sleep(self) -> str | None:
        self.drop_graphs()
        if self.mtp:
            self.mtp.drop_graphs()
        self.device.renew_graph_pool()
        return _refusal_of(self.memory.release)

    def restore(self) -> str | None:
        return _refusal_of(self.memory.restore)

    def resume(self) -> str | None:
        head = [self.mtp.capture_again] if self.mtp else []
        return _refusal_of(self.resizer.grow_back, *head) or self.capture_again()

    def drop_graphs(self) -> None:
        self.device.synchronize()
        self._dropped_graphs = [*self.graphs, *self._dropped_graphs]
        self.graphs, self.acceptance = {}, None

    def capture_again(self) -> str | None:
        """Captures dropped graphs. Returns the reason if there is no memory for them.

        Each takes about 0.1 s, so a lone rank captures only the largest of each mode, whose memory the others share.
        The rest wait until a step needs them. Several ranks capture all, since they must agree on which they have.
        """
        keys = sorted(self._dropped_graphs, key=lambda key: key.num_sequences * key.query_len)
        return self._capture_dropped(*({key.mode: key for key in keys}.values() if self.ranks.is_alone else keys[::-1]))

    def heartbeat(self) -> int:
        kernels, host = self.ranks.kernels, self.backend.host
        return (kernels.heartbeat() if isinstance(kernels, CpuKernels) else 0) + (host.heartbeat() if host else 0)

    def capture(self, key: GraphKey) -> None:
        """Captures a graph. Its kernels must have been compiled, since that cannot happen during a capture."""
        packed = pack([], key.query_lens).to(self.device.torch)
        context, logits = self._context(packed, key.mode, key.query_lens, key.has_drafts), []
        # In decode without drafts, the MTP head's KV is stored on a side stream while the LM head runs.
        is_plain = key.mode is Mode.DECODE and not key.has_drafts
        aside = self.mtp.aside if self.mtp and is_plain and self.ranks.is_alone else _IN_TURN

        def work() -> None:
            hidden = self._run_layers(context, aside=aside)
            if key.mode is Mode.PREFILL:
                hidden = self._last_of_each_sequence(hidden, context.batch)
            logits.append(self.model.logits(self.ranks, hidden))
            aside.join()
            context.experts.end_step()  # after the head, so that the last promotions overlap with it

        replay = self.ranks.kernels.capture(work)
        if acceptance := self._acceptance(context):
            acceptance = acceptance._replace(run=self.ranks.kernels.capture(acceptance.run))
        self.graphs[key] = _Graph(packed, replay, logits[0], acceptance)

    def prepare_mtp(self, batch_size: int, *, capture: bool) -> None:
        assert self.mtp
        self.mtp.prepare(batch_size, partial(self._context, mode=Mode.DECODE), capture=capture)

    def reserve_activations(self) -> None:
        """Leaves one block in torch's caching allocator, from which it will cut every step's activations."""
        self._reserve(self._activation_bytes)

    @contextmanager
    def lend_memory(self, nbytes: int) -> Iterator[None]:
        """Between steps, leaves a block of `nbytes` in torch's allocator. Its tensors must be freed before the end.

        The block of the activations is idle then. If that is too small, it is traded for a larger one, for which the
        expert cache shrinks. Raises `StokerError` if the budget has no room even so.
        """
        missing = nbytes - self._activation_bytes
        self.device.synchronize()
        self.device.release_matmul_workspace()
        try:
            if missing > 0:
                self.resizer.make_room(missing)
                self._reserve(nbytes)
            yield
        finally:
            self.device.release_matmul_workspace()
            if missing > 0:  # if another program has taken the memory meanwhile, the cache stays smaller
                self.device.release_unused()
                _refusal_of(self.resizer.grow_back)
                _refusal_of(self._reserve_on_gpu)

    def dummy_forward(self, mode: Mode, query_lens: Sequence[int], has_drafts: bool = False) -> None:
        """For warm-up: launches the kernels of a step of this shape on padding, in one layer of each kind."""
        packed = pack([], query_lens)
        packed[-1] = 0  # every sequence is empty
        context = self._context(self.device.upload(packed), mode, query_lens, has_drafts, self._warm_up_ranks)
        self._run_layers(context, self.model.sample_layers)
        context.experts.end_step()
        if acceptance := self._acceptance(context):
            acceptance.run()

    def dummy_mtp(self, batch_size: int) -> None:
        assert self.mtp
        self.mtp.rehearse(batch_size, partial(self._context, mode=Mode.DECODE, ranks=self._warm_up_ranks))

    def dummy_logits(self, rows: int) -> Tensor:
        hidden = torch.zeros(rows, self.model.residual_size, device=self.device.torch)
        return self.model.logits(self._warm_up_ranks, hidden)

    @property
    def _activation_bytes(self) -> int:
        return self.plan.max_step_tokens * self.model.activation_bytes

    def _reserve(self, nbytes: int) -> None:
        torch.empty(nbytes, dtype=torch.uint8, device=self.device.torch)

    def _graph_for(self, step: Step) -> GraphKey | None:
        """Returns the smallest graph that fits the step, and captures it if sleep has dropped it."""
        key = min((key for key in (*self.graphs, *self._dropped_graphs) if key.fits(step)), default=None)
        if key not in self._dropped_graphs:
            return key
        self._dropped_graphs.remove(key)  # if another program has taken the memory, such steps do without
        self._capture_dropped(key)
        return self._graph_for(step)

    def _capture_dropped(self, *keys: GraphKey) -> str | None:
        refusal = _refusal_of(*(partial(self.capture, key) for key in keys), self._reserve_on_gpu)
        self._dropped_graphs = [key for key in self._dropped_graphs if key not in self.graphs]
        return refusal

    def _reserve_on_gpu(self) -> None:
        if self.device.is_gpu:
            self.reserve_activations()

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
            if self.mtp and sequence.new_pages and sequence.new_pages.first == 0:
                self.mtp.start_sequence(sequence.row)

    def _draft(self, step: Step) -> StepDrafts:
        from_head = self.mtp.draft(step) if self.mtp and step.head_depth else None
        drafts = resolve_drafts(self.device, self.pool, step, from_head)
        self.ranks.collectives.broadcast(drafts)  # so that rounding cannot make the ranks' heads disagree
        return StepDrafts.of(self.device, drafts)

    def _context(
        self,
        packed: Tensor,
        mode: Mode,
        query_lens: Sequence[int],
        has_drafts: bool = False,
        ranks: Ranks | None = None,
    ) -> ForwardContext:
        experts, log = (self.backend.decode, self.route_log) if mode is Mode.DECODE else (self.backend.prefill, None)
        batch, ranks = unpack(packed, mode, query_lens, has_drafts), ranks or self.ranks
        context = ForwardContext(ranks.kernels, ranks, batch, self.pool.layers, experts, self.forced_routes, log)
        return replace(context, routed_batch=routed_batch(packed, batch), deferred=[]) if has_drafts else context

    def _acceptance(self, context: ForwardContext) -> _Acceptance | None:
        if not context.batch.has_drafts:
            return None
        accepted = accepted_batch(context.batch)
        return _Acceptance(accepted, partial(apply_accepted, context, accepted, self.pool.lengths))

    def _run_layers(
        self, context: ForwardContext, layers: Sequence[int] | None = None, aside: SideStream = _IN_TURN
    ) -> Tensor:
        context.kernels.resolve_batch(context.batch, self.pool.last_tokens, self.pool.lengths)
        residual = self.model.forward(context, layers)
        if self.mtp:
            with aside.branch():
                self.mtp.fill(context, residual)
        if context.batch.has_drafts:
            rewind(context, self.pool.lengths)
        return residual

    def _last_of_each_sequence(self, hidden: Tensor, batch: Batch) -> Tensor:
        """Picks those rows on the device, since a graph does not know where its padding begins."""
        last = hidden.new_empty(batch.sequences, hidden.shape[1])
        self.ranks.kernels.in_torch(lambda: torch.index_select(hidden, 0, batch.starts[1:] - 1, out=last))
        return last

    def _replay(self, key: GraphKey, step: Step, drafts: StepDrafts | None) -> ForwardOutput:
        graph = self.graphs[key]
        graph.packed.copy_(self.device.staged(pack(step.sequences, key.query_lens)), non_blocking=True)
        if drafts:
            insert_drafts(graph.packed, drafts.tokens)
        graph.replay()
        self.acceptance = graph.acceptance
        return ForwardOutput(graph.logits[: sum(sequence.num_logits for sequence in step.sequences)], drafts=drafts)

    def _run_eagerly(self, step: Step, drafts: StepDrafts | None) -> ForwardOutput:
        packed = self.device.upload(pack(step.sequences, step.query_lens))
        if drafts:
            insert_drafts(packed, drafts.tokens)
        context = self._context(packed, step.mode, step.query_lens, step.has_drafts)
        if images := upload_images(step, self.device):
            context = replace(context, images=images)
        hidden = self._run_layers(context)
        context.experts.end_step()
        self.acceptance = self._acceptance(context)
        wanted, prompt_logprobs = [], list[PromptLogprobs]()
        for sequence, rows in zip(step.sequences, hidden.split(step.query_lens), strict=True):
            prompt_logprobs += self._score_prompt(sequence, rows)
            if sequence.num_logits:
                wanted.append(rows[-sequence.num_logits :])
        logits = self.model.logits(self.ranks, torch.cat(wanted)) if wanted else None
        return ForwardOutput(logits, prompt_logprobs, drafts)

    def _score_prompt(self, sequence: ScheduledSequence, hidden: Tensor) -> Iterator[PromptLogprobs]:
        """Works on a few rows at a time, since the logits of a whole chunk would take gigabytes."""
        for first in range(0, len(sequence.scored_ids), SCORED_ROWS):
            ids = self.device.upload(torch.tensor(sequence.scored_ids[first : first + SCORED_ROWS]))
            logprobs = Logprobs(self.model.logits(self.ranks, hidden[first:][: len(ids)]), ids, sequence.top_logprobs)
            yield PromptLogprobs(sequence.request_id, sequence.start + first, logprobs)


def _refusal_of(*actions: Callable[[], None]) -> str | None:
    """Does each in turn. If one is refused or runs out of memory, returns the reason, and the engine goes on."""
    try:
        for action in actions:
            action()
    except (StokerError, torch.OutOfMemoryError) as error:
        return str(error)
    return None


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
