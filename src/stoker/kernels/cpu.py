"""The ops on the CPU. This module only passes arguments to `csrc/`; `interface.py` says what each op computes."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple, dataclass, field
from functools import partial

import torch
from torch import Tensor

from stoker.errors import StokerError
from stoker.formats import Activation, ExpertLayout, Matrix
from stoker.hardware.cores import on_compute_cpus
from stoker.hardware.host import cpu_name
from stoker.kernels import _native
from stoker.kernels.hyper_connections.cpu import CpuHyperConnectionOps
from stoker.kernels.hyper_connections.ops import HyperConnectionOps
from stoker.kernels.latent.cpu import CpuLatentOps
from stoker.kernels.latent.ops import LatentOps
from stoker.kernels.mailbox import Mailbox
from stoker.kernels.native_formats import native_blocking, native_format, native_kv, native_layout
from stoker.kernels.ngrams.cpu import CpuNgramOps
from stoker.kernels.ngrams.ops import NgramOps
from stoker.kernels.ops import KV_DTYPE, Batch, DeltaRule, KvPages, QkNorm, Rotary, Routed, Scoring, Slots, Workspace
from stoker.kernels.placement import WAITED_NS, CacheTables, Demand, Placement, Source, assign_arguments
from stoker.kernels.tables import Blocking, Shape, Table, Target


def pick_isa() -> str:
    """Returns the widest instruction set that this processor has, unless STOKER_CPU_ISA names a narrower one."""
    supported = _native.supported_isas()
    name = os.environ.get("STOKER_CPU_ISA", "").strip().lower() or supported[0]
    if name not in supported:
        raise StokerError(f"STOKER_CPU_ISA is {name!r}, but this processor runs only {', '.join(supported)}.")
    return name


def start_worker(mailbox: Mailbox, bank: Slots, layouts: Sequence[ExpertLayout], threads: int) -> _native.Worker:
    """Starts the threads that answer the mailbox with the experts in `bank`, whose offsets are [layers, E].

    The mailbox and the bank must outlive the worker.
    """
    box = (tensor.data_ptr() for tensor in (mailbox.control, mailbox.x, mailbox.routes, mailbox.weights, mailbox.out))
    records = bank.memory.data_ptr(), bank.offsets.data_ptr(), bank.offsets.shape[1]
    native_layouts = [native_layout(layout) for layout in layouts]
    with on_compute_cpus(threads):
        return _native.Worker(pick_isa(), threads, *box, mailbox.routes.shape[1], *records, native_layouts)


@dataclass
class _Replay:
    """A captured graph on the CPU."""

    parts: list[Callable[[], object]] = field(default_factory=list)  # runs of native calls, and torch ops between them
    # Keeps tensors alive, since native calls hold only their addresses.
    arguments: list[object] = field(default_factory=list)

    def __call__(self) -> None:
        for part in self.parts:
            part()


class CpuKernels:
    """Implements `Kernels` on a thread pool of its own, which one thread at a time may use."""

    def __init__(self, threads: int) -> None:
        with on_compute_cpus(threads):
            self._runner = _native.Runner(pick_isa(), threads)
        self._captured: _Replay | None = None
        self.target = Target(f"{cpu_name()} {pick_isa()}", has_tiles=False)
        self.tables: dict[ExpertLayout, Table] = {}

    @property
    def latent(self) -> LatentOps:
        return CpuLatentOps(self, self._call)

    @property
    def hyper_connections(self) -> HyperConnectionOps:
        return CpuHyperConnectionOps(self._call)

    @property
    def ngrams(self) -> NgramOps:
        return CpuNgramOps(self)

    def heartbeat(self) -> int:
        """Returns a number that changes as ops advance, even within a long op. Any thread may call this."""
        return self._runner.heartbeat()

    def check_table(self, shape: Shape, table: Table) -> None:
        """Accepts every table, because the CPU can run any blocking that a file can hold."""

    def _call(self, op: str, *arguments: object) -> None:
        if self._captured is not None:
            self._captured.arguments.append(arguments)
        addresses = (
            value.data_ptr() if isinstance(value, Tensor) else 0 if value is None else value for value in arguments
        )
        getattr(self._runner, op)(*addresses)

    def in_torch(self, work: Callable[[], object]) -> None:
        if self._captured is None:
            work()
        else:
            self._captured.parts += [partial(self._runner.replay, self._runner.end_capture()), work]
            self._runner.begin_capture()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        replay = self._captured = _Replay()
        self._runner.begin_capture()
        try:
            work()
        finally:
            replay.parts.append(partial(self._runner.replay, self._runner.end_capture()))
            self._captured = None
        return replay

    def read_memory(self, memory: Tensor) -> None:
        """Reads these bytes and does nothing else, so that DRAM bandwidth can be timed."""
        self._call("read_memory", memory, len(memory))

    def resolve_batch(self, batch: Batch, last_tokens: Tensor, lengths: Tensor) -> None:
        tokens = batch.ids, batch.positions, batch.rope_positions, batch.rows
        self._call("resolve_batch", *tokens, batch.starts, last_tokens, lengths, batch.sequences)

    def embed(self, table: Matrix, ids: Tensor, scale: float) -> Tensor:
        out = torch.empty(len(ids), table.cols, dtype=torch.float32)
        stack = table.data, native_format(table.format), table.stride
        self._call("embed", *stack, ids, scale, out, table.rows, *out.shape)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x, dtype=torch.bfloat16)
        hidden = x.shape[-1]
        self._call("rms_norm", x, weight, weight.numel() // hidden, eps, out, x.numel() // hidden, hidden)
        return out

    def add_normed(self, x: Tensor, weight: Tensor, eps: float, plus: Tensor | None, scale: float) -> None:
        self._call("add_normed", x, weight, eps, plus, scale, *x.shape)

    def linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, bias: Tensor | None, scale: float, accumulate: bool
    ) -> None:
        sizes = out.stride(0), len(x), matrix.rows, matrix.cols
        self._call("linear", x, matrix.data, native_format(matrix.format), bias, scale, accumulate, out, *sizes)

    def stacked_linear(self, x: Tensor, stack: Matrix, out: Tensor) -> None:
        matrices = stack.data, native_format(stack.format), stack.stride
        target = out, out.stride(1), out.dtype == torch.bfloat16
        self._call("stacked_linear", x, x.stride(1), *matrices, *target, len(x), stack.count, stack.rows, stack.cols)

    def gated(
        self, x: Tensor, gate: Matrix, up: Matrix, logits: Tensor | None, activation: Activation = Activation()
    ) -> Tensor:
        out = x.new_empty(len(x), gate.rows)
        matrices = gate.data, native_format(gate.format), up.data, native_format(up.format)
        finish = _native.Activation(*astuple(activation)), logits, 0 if logits is None else logits.stride(0)
        self._call("gated", x, *matrices, *finish, out, *out.shape, gate.cols)
        return out

    def rope_store(self, qkv: Tensor, batch: Batch, kv: KvPages, rotary: Rotary, norm: QkNorm | None) -> Tensor:
        queries = torch.empty(len(qkv), qkv.shape[1] // kv.dim - 2 * kv.heads, kv.dim, dtype=KV_DTYPE)
        rope = (
            batch.positions,
            batch.rope_positions,
            batch.rows,
            rotary.inverse_frequencies,
            len(rotary.inverse_frequencies),
            rotary.magnitude,
        )
        norms = (norm.q, norm.k, norm.v, norm.per_head, norm.eps) if norm else (None, None, None, False, 0.0)
        self._call("rope_store", qkv, qkv.stride(0), *rope, *norms, native_kv(kv), queries, *queries.shape[:2])
        return queries

    def attention(
        self,
        queries: Tensor,
        batch: Batch,
        kv: KvPages,
        scale: float,
        sinks: Tensor | None = None,
        gates: Tensor | None = None,
    ) -> Tensor:
        out = torch.empty_like(queries, dtype=torch.bfloat16)
        tokens = batch.positions, batch.rows, batch.starts
        weighing = scale, sinks, gates, 0 if gates is None else gates.stride(0)
        sizes = batch.sequences, batch.decode_sequences, queries.shape[1]
        self._call("attention", queries, *tokens, native_kv(kv), *weighing, out, *sizes)
        return out.flatten(1)

    def delta_net(self, projected: Tensor, batch: Batch, recurrent: Tensor, rule: DeltaRule) -> Tensor:
        out = torch.empty(len(projected), rule.shape.value_width, dtype=torch.bfloat16)
        tokens = batch.positions, batch.rows, batch.starts, batch.snapshot_rows, recurrent, recurrent.stride(0)
        weights = _native.DeltaShape(*astuple(rule.shape)), rule.filters, rule.rates, rule.biases, rule.norm, rule.eps
        self._call("delta_net", projected, *tokens, *weights, out, batch.sequences, not batch.has_drafts)
        return out

    def route(
        self, logits: Tensor, batch: Batch, top_k: int, renormalise: bool, forced: Tensor | None, log: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        routes = torch.empty(len(logits), top_k, dtype=torch.int32)
        weights = torch.empty_like(routes, dtype=torch.float32)
        choice = batch.positions, forced, renormalise
        self._call("route", logits, logits.stride(0), *choice, routes, log, weights, *logits.shape, top_k)
        return routes, weights

    def route_scored(
        self,
        logits: Tensor,
        batch: Batch,
        top_k: int,
        scoring: Scoring,
        forced: Tensor | None,
        log: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        routes = torch.empty(len(logits), top_k, dtype=torch.int32)
        weights = torch.empty_like(routes, dtype=torch.float32)
        tokens = batch.positions, batch.ids, forced
        rule = (
            int(scoring.score),
            scoring.renormalise,
            scoring.scales,
            scoring.bias,
            scoring.groups,
            scoring.kept_groups,
            scoring.by_token,
        )
        self._call("route_scored", logits, logits.stride(0), *tokens, *rule, routes, log, weights, *logits.shape, top_k)
        return routes, weights

    def group_routes(self, routes: Tensor, layout: ExpertLayout, experts: int) -> None:
        """Returns None, because the native `experts` op groups the routes itself."""

    def experts(self, routed: Routed, layout: ExpertLayout, slots: Slots, groups: Tensor | None, out: Tensor) -> None:
        records = native_layout(layout), slots.memory, slots.offsets
        routing = routed.routes, routed.weights, routed.weight_on_input, routed.share
        [blocking] = (layout in self.tables and self.tables[layout].at(len(routed.x))) or [Blocking()]
        self._call("experts", routed.x, *records, *routing, out, *routed.routes.shape, native_blocking(blocking))

    def combine(
        self, rows: Tensor, routes: Tensor, host: tuple[Mailbox, Tensor] | None, residual: Tensor, scale: float
    ) -> None:
        if host:
            self.await_answer(host[0])
        answer = (host[0].out, host[1]) if host else (None, None)
        self._call("combine", rows, routes, *answer, scale, residual, *routes.shape, residual.shape[1])

    def assign(self, tables: CacheTables, demand: Demand, record_bytes: int) -> Placement:
        placement, arguments = assign_arguments(tables, demand, record_bytes)
        self._call("assign", *arguments)
        return placement

    def fetch(self, placement: Placement, addresses: Tensor, slots: Slots, record_bytes: int, source: Source) -> None:
        sizes = record_bytes // placement.slices, placement.slices
        self._call("fetch", placement.transfers, addresses, slots.memory, slots.offsets, *sizes, source is Source.RING)

    def promote(self, placement: Placement, addresses: Tensor, slots: Slots) -> None:
        self._call("promote", placement.transfers, addresses, slots.memory, slots.offsets)

    def gather(self, memory: Tensor, extents: Tensor, staging: Tensor) -> None:
        """Copies on the calling thread: the pool belongs to the engine, and torch's threads would spin on its cores."""
        for offset, staged, nbytes in extents.tolist():
            staging.numpy()[staged : staged + nbytes] = memory.numpy()[offset : offset + nbytes]

    def scatter(self, memory: Tensor, extents: Tensor, staging: Tensor) -> None:
        self.gather(staging, extents[:, [1, 0, 2]], memory)

    def compiling(self, rehearsal: Callable[[], None]) -> AbstractContextManager[None]:
        return nullcontext()

    def check(self, rehearsal: Callable[[], None], workspace: Workspace) -> None:
        """Does nothing, because the CPU kernels are compiled ahead of time and checked by the tests."""

    def add_clock(self, counters: Tensor, placement: Placement, weight: int) -> None:
        self._call("add_clock", counters[WAITED_NS:], placement.transfers, weight)

    def address_of(self, host: Tensor) -> int:
        return host.data_ptr()

    def post(self, mailbox: Mailbox, layer: int, routed: Routed, needed: Tensor | None) -> None:
        box = mailbox.control, mailbox.x, mailbox.routes, mailbox.weights
        header = layer, routed.weight_on_input, *routed.routes.shape, routed.x.shape[1]
        self._call("post", routed.x, routed.routes, routed.weights, routed.share, needed, *box, *header)

    def await_answer(self, mailbox: Mailbox) -> None:
        self._call("await_answer", mailbox.control)
