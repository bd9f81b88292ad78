"""Loads one rank's share of a model, which is all of it if there is one rank, and makes it ready for steps."""

import logging
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial

import torch
from rich.console import Console
from rich.progress import DownloadColumn, Progress
from torch import Tensor

from stoker.checkpoint.weights import Weights
from stoker.engine.cache_resizer import CacheResizer
from stoker.engine.ngram_staging import DiskLookups
from stoker.engine.runner import Runner
from stoker.engine.sampler import Sampler
from stoker.engine.stepper import Stepper
from stoker.errors import StokerError
from stoker.experts.backend import CLOCKED_ONE_IN, Backend
from stoker.experts.bank import ExpertBank
from stoker.experts.schedule import ExpertSchedule
from stoker.experts.stats.all_ranks import AllRankCounters
from stoker.experts.stats.recorder import Recorder
from stoker.hardware.arena import Arena
from stoker.hardware.device import Device
from stoker.hardware.machine import Machine
from stoker.hardware.memory import release_heap
from stoker.kernels import kernels_for
from stoker.kernels.interface import Kernels
from stoker.kernels.placement import COUNTERS
from stoker.layers.ranks import Ranks
from stoker.options import Options
from stoker.parallel.leader import Team
from stoker.parallel.rendezvous import Seat
from stoker.planning.advice import disk_notice, loading_warning
from stoker.planning.describe import ModelDescription
from stoker.planning.plan import Plan
from stoker.planning.sizes import ModelSizes
from stoker.startup.backends import empty_bank, make_backend
from stoker.startup.disk_backends import make_disk_backend
from stoker.startup.final_plan import finalise_plan
from stoker.startup.recording import make_recorder
from stoker.startup.tiers import agreed_codec, make_tiers
from stoker.startup.warm_up import check_kernels, load_tables, run_every_sampler, run_every_shape
from stoker.state.layout import StateLayout
from stoker.state.lending import LendingPages
from stoker.state.offload.stores.base import Store
from stoker.state.offload.stores.opening import open_store
from stoker.state.offload.tiers import Tiers
from stoker.state.pool import StatePool

log = logging.getLogger("stoker")


@dataclass(frozen=True)
class Job:
    """What every rank loads."""

    name: str
    options: Options
    trace: Tensor | None = None  # [tokens, MoE layers, K]; it replaces the routers' choices
    count_misses: bool = False
    cpus: Sequence[Set[int]] = ()  # by rank
    first_card: int = 0


@dataclass(frozen=True)
class Rank:
    plan: Plan
    sizes: ModelSizes
    device: Device
    kernels: Kernels
    stepper: Stepper
    runner: Runner | None  # on rank 0
    bank: ExpertBank
    backend: Backend
    counters: Tensor | None  # of all ranks
    recorder: Recorder | None
    tiers: Tiers | None

    @property
    def for_connector(self) -> tuple[Device, Kernels, Arena, StateLayout, Tiers]:
        assert self.tiers
        return self.device, self.kernels, self.stepper.room.arena, self.sizes.state, self.tiers


def open_outer_store(options: Options) -> Store | None:
    return open_store(options.kv_store, int(options.kv_store_size or 0)) if options.kv_store else None


def load_rank(
    job: Job, described: ModelDescription, seat: Seat, store: Store | None, tiers_of: Callable[..., Tiers] = Tiers
) -> Rank:
    """Whatever can be refused is refused before a matrix is read."""
    options, model, weights, is_first = job.options, described.model, described.weights, seat.shard.rank == 0
    trace = None if job.trace is None else _fitted_trace(job.trace, weights)
    device, sizes = weights.device, ModelSizes.of(model, weights, options.kv_cache_dtype)
    plan, machine, table_memory = finalise_plan(options, weights, sizes, seat)
    if is_first:
        _log_plan(plan, machine, sizes, loading_warning(job.name, options, machine))
    collectives = seat.join(device)

    counted = (job.count_misses or options.moe_collect_stats) and plan.has_cache
    counters = torch.zeros(sizes.layers, COUNTERS, dtype=torch.int64, device=device.torch) if counted else None
    joint = None
    if counters is not None and options.tp_size > 1:
        joint = AllRankCounters(counters, collectives, options.tp_size, [each.share for each in weights.expert_layers])
    totals = joint.totals if joint else counters
    recorder = make_recorder(options, plan, sizes, device, totals) if is_first else None
    kernels, room = kernels_for(device, plan.cpu_threads), CacheResizer(plan, sizes, device)
    edges = load_tables(kernels, weights, job.name, options)
    weights.allocate_dense(table_memory)
    # The pool comes first in the arena, so that its offsets are those of every rank, whatever their caches.
    limits = plan.num_tokens, plan.rows, plan.max_model_len, plan.max_step_tokens
    pool = StatePool(device, room.arena, sizes.state, *limits)
    with_clocks = replace(options, moe_collect_stats=counted)  # whoever counts misses may time them too
    bank: ExpertBank
    if plan.ram_slots:
        bank, backend = make_disk_backend(plan, with_clocks, weights, kernels, room, counters)
    else:
        bank = empty_bank(plan, weights, room.arena)
        backend = make_backend(plan, with_clocks, weights, kernels, bank, room, counters)
    if backend.cache:
        room.furnish(backend.cache)
    most_tokens = max(plan.max_step_tokens, plan.max_running_requests)
    lookups = DiskLookups(device, model.ngram_tables, most_tokens) if plan.ple_backend == "disk" else None
    ranks, route_log = Ranks(kernels, options.tp_size, collectives), recorder.routes if recorder else None
    schedules = decode_schedules(backend), backend.prefill
    stepper = Stepper(device, ranks, model, pool, room, *schedules, plan.rows, trace, route_log, lookups, joint)
    runner, lends = None, any(seat.gather(plan.spare_slots))
    if is_first:
        lending = LendingPages(pool.page_ids, gives_up_prefixes=bool(plan.kv_host_bytes or store)) if lends else None
        sampler, team = Sampler(device, plan.rows, sizes.vocab_size), seat if isinstance(seat, Team) else None
        runner = Runner(stepper, sampler, decode_schedules(backend), lending, team)

    codec = agreed_codec(described.identity, job.trace, sizes.state, seat, has_store=store is not None)
    with _progress_bar(is_first) as bar, kernels.compiling(lambda: run_every_shape(stepper, plan, edges)):
        task = bar.add_task("Loading", total=plan.weight_bytes)
        weights.load_dense(partial(bar.advance, task))
        if not plan.ram_slots:
            bank.load(weights.expert_layers, weights.source, partial(bar.advance, task))
        bar.update(task, description="Compiling kernels")
    release_heap()
    if device.is_gpu:
        check_kernels(kernels, stepper, plan, edges, saves_context=bool(plan.kv_host_bytes or store))
        run_every_shape(stepper, plan, edges)
    if device.is_gpu and runner:
        run_every_sampler(runner, plan, described.tokenizer)
    if collectives.has_graphs:
        _capture(stepper, plan, backend, seat)
    if device.is_gpu:
        stepper.reserve(plan.max_step_tokens)  # a capture empties the allocator
    if backend.cache:
        backend.cache.clear()  # of what the warm-up has streamed
    tiers = make_tiers(plan, store, codec, tiers_of)
    return Rank(plan, sizes, device, kernels, stepper, runner, bank, backend, totals, recorder, tiers)


def decode_schedules(backend: Backend) -> list[ExpertSchedule]:
    """The schedules that decode steps rotate through."""
    if backend.clocked_decode is None:
        return [backend.decode]
    return [backend.clocked_decode if i == CLOCKED_ONE_IN // 2 else backend.decode for i in range(CLOCKED_ONE_IN)]


def _capture(stepper: Stepper, plan: Plan, backend: Backend, seat: Seat) -> None:
    """A graph pads its batch, so either all ranks have it or none."""
    for size in plan.prompt_graph_sizes if all(seat.gather(backend.has_prompt_graphs)) else ():
        stepper.capture_prompt(size)
    for size in plan.graph_sizes if all(seat.gather(backend.has_graphs)) else ():
        stepper.capture(size)


def _log_plan(plan: Plan, machine: Machine, sizes: ModelSizes, warning: str | None) -> None:
    log.info(
        "%s: %s backend, %d expert slots, %d tokens of KV, context %d, %d CPU threads",
        *(machine.name, plan.backend, plan.expert_slots, plan.num_tokens, plan.max_model_len, plan.cpu_threads),
    )
    if "request state" in (plan.gpu or plan.host).parts and not plan.spare_rows:
        log.warning("There is no room for checkpoints, so no prefix is reused. Lower --max-running-requests.")
    if plan.ram_slots:
        log.warning(disk_notice(plan, sizes))
    if warning:
        log.warning(warning)


def _progress_bar(is_shown: bool) -> Progress:
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), DownloadColumn(binary_units=True)
    return Progress(*columns, console=console, transient=True, disable=not (is_shown and console.is_terminal))


def _fitted_trace(trace: Tensor, weights: Weights) -> Tensor:
    layers = weights.expert_layers
    experts, top_k = len(layers[0].experts) * layers[0].share.expert_groups, layers[0].top_k
    if trace.shape[1:] != (len(layers), top_k) or int(trace.max()) >= experts:
        raise StokerError(
            f"The trace has {trace.shape[1]} layers, top-{trace.shape[2]} and ids up to {int(trace.max())}, but the "
            f"model has {len(layers)} layers, top-{top_k} and {experts} experts. Replay a trace of this model."
        )
    return trace.transpose(0, 1).int().contiguous().to(weights.device.torch)
