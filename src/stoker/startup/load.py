"""Loads one rank's share of a model, which is all of it if there is one rank. `load_rank` lists the stages."""

import logging
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import partial

import torch
from rich.console import Console
from rich.progress import DownloadColumn, Progress
from torch import Tensor

from stoker.checkpoint.weights import Weights
from stoker.engine.cache_resizer import CacheResizer
from stoker.engine.measuring import MeasuredRunner
from stoker.engine.model_runner import ModelRunner
from stoker.engine.ngram_staging import NgramStager
from stoker.engine.runner import Runner
from stoker.engine.sampler import Sampler
from stoker.engine.sleep import ReleasableMemory
from stoker.engine.speculation.mtp_runner import MtpRunner
from stoker.errors import StokerError
from stoker.experts.bank import ExpertBank
from stoker.experts.read_back import read_back
from stoker.experts.stats.all_ranks import AllRankCounters
from stoker.experts.stats.recorder import Recorder
from stoker.hardware.machine import Machine
from stoker.hardware.memory import release_heap
from stoker.kernels import kernels_for
from stoker.kernels.placement import COUNTERS
from stoker.layers.ranks import Ranks
from stoker.options import Options
from stoker.parallel.leader import Leader
from stoker.parallel.offloading import LeaderConnector, LeaderTiers
from stoker.parallel.rendezvous import RankGroup
from stoker.planning.advice import disk_notice, ignored_flags_warning, loading_warning
from stoker.planning.dense_gain import dense_format_hint
from stoker.planning.describe import ModelDescription
from stoker.planning.plan import Plan
from stoker.planning.sizes import ModelSizes
from stoker.planning.speculation import plan_speculation
from stoker.startup.backends import empty_bank, make_backend
from stoker.startup.disk_backends import make_disk_backend
from stoker.startup.final_plan import finalise_plan
from stoker.startup.recording import make_recorder
from stoker.startup.tiers import agreed_codec, make_host_store, make_tiers
from stoker.startup.warm_up import WarmUp, load_tables
from stoker.state.offload.codec import Codec
from stoker.state.offload.connector import Connector
from stoker.state.offload.stores.base import Store
from stoker.state.offload.stores.memory import MemoryStore
from stoker.state.offload.stores.opening import open_store
from stoker.state.offload.tiers import Tiers
from stoker.state.pool import StatePool

log = logging.getLogger("stoker")


@dataclass(frozen=True)
class LoadSpec:
    """What every rank loads. Rank 0 sends it to the others."""

    name: str
    options: Options
    trace: Tensor | None = None  # [tokens, MoE layers, K]; it replaces the routers' choices
    count_misses: bool = False  # keep the expert cache's counters even without --moe-collect-stats
    imposes_acceptance: bool = False  # requests will say which of their drafts are accepted
    cpus: Sequence[Set[int]] = ()  # by rank
    first_card: int = 0


@dataclass(frozen=True)
class LoadedRank:
    plan: Plan
    sizes: ModelSizes
    model_runner: ModelRunner
    runner: Runner  # `model_runner`, or a wrapper that measures it
    sampler: Sampler | None  # on rank 0
    bank: ExpertBank
    counters: Tensor | None  # the expert cache's, over all ranks
    recorder: Recorder | None  # on rank 0
    connector: Connector | None  # for saved context
    borrows_pages: bool  # whether any rank's expert cache has slots in unused KV pages


def open_outer_store(options: Options) -> Store | None:
    return open_store(options.kv_store, int(options.kv_store_size or 0)) if options.kv_store else None


def load_rank(spec: LoadSpec, description: ModelDescription, group: RankGroup, store: Store | None) -> LoadedRank:
    """Whatever can be refused is refused before a matrix is read."""
    options, weights, is_first = spec.options, description.weights, group.shard.rank == 0
    device, trace = weights.device, None if spec.trace is None else _upload_trace(spec.trace, weights)

    # 1. Agree on a plan.
    sizes = description.sizes(options)
    plan, machine, table_memory = finalise_plan(options, weights, sizes, group)
    if not plan.has_mtp:
        description, sizes, weights = description.without_mtp(), sizes.without_mtp(), weights.without_mtp
    if is_first:
        _log_plan(spec, plan, machine, sizes)
        for file in description.tower_files:
            log.info("Images are read with %s", file.path)
        if hint := dense_format_hint(options, machine, sizes, plan):
            log.info(hint)
    collectives = group.connect_devices(device)
    ranks = Ranks(kernels_for(device, plan.cpu_threads), options.tp_size, collectives)

    # 2. Set up whatever is to be measured.
    counters = all_counters = None
    if (spec.count_misses or options.moe_collect_stats) and plan.has_cache:
        counters = torch.zeros(sizes.bank_layers, COUNTERS, dtype=torch.int64, device=device.torch)
        if options.tp_size > 1:
            shares = [layer.share for layer in weights.expert_layers]
            all_counters = AllRankCounters(counters, collectives, options.tp_size, shares)
    totals = all_counters.totals if all_counters else counters
    totals = None if totals is None else totals[: sizes.layers]  # statistics leave out an MTP head's layer
    recorder = make_recorder(options, plan, sizes, device, totals) if is_first else None

    # 3. Allocate memory, and calibrate on the empty bank.
    tuned_sizes = load_tables(ranks.kernels, weights, spec.name, options, plan)
    bank, model_runner = _allocate(plan, options, description, sizes, ranks, table_memory, counters)
    sampler = Sampler(device, plan.rows, sizes.vocab_size) if is_first else None
    runner: Runner = model_runner
    clocked_runner = None
    if trace is not None or counters is not None or recorder or spec.imposes_acceptance:
        runner = MeasuredRunner(model_runner, options.moe_collect_stats, trace, all_counters, recorder)
        clocked_runner = runner.clocked_runner
    borrows_pages = any(group.gather(plan.spare_slots))
    codec = agreed_codec(description.identity, spec.trace, sizes.state, group, store is not None, description.mtp_files)

    # 4. Read the weights, while the kernels compile on other threads.
    warm_up = WarmUp(plan, model_runner, clocked_runner, tuned_sizes, plan_speculation(options, plan))
    with _progress_bar(is_first) as bar, ranks.kernels.compiling(warm_up.run_every_shape):
        task = bar.add_task("Loading", total=plan.weight_bytes)
        weights.load_dense(partial(bar.advance, task))
        if not plan.ram_slots:
            bank.load(weights.expert_layers, weights.source, partial(bar.advance, task))
        bar.update(task, description="Compiling kernels")
    release_heap()

    # 5. Check the kernels and pinned memory, run every shape once, and capture the graphs.
    if device.is_gpu:
        warm_up.check_kernels(saves_context=bool(plan.kv_host_bytes or store))
        if cache := model_runner.backend.cache:
            read_back(cache)
        warm_up.run_every_shape()
        if sampler:
            warm_up.run_every_sampler(sampler, description.tokenizer)
    if collectives.has_graphs:
        warm_up.capture_graphs(group)
    warm_up.prepare_mtp()
    if device.is_gpu:
        model_runner.reserve_activations()  # again, since a capture empties the allocator
    if model_runner.backend.cache:
        model_runner.backend.cache.clear()  # of what the warm-up has prefetched

    # 6. Open the tiers of saved context.
    host_store = make_host_store(plan, device, machine, bank, sizes.state)
    connector = _make_connector(model_runner, group, host_store, store, codec)
    return LoadedRank(plan, sizes, model_runner, runner, sampler, bank, totals, recorder, connector, borrows_pages)


def _allocate(
    plan: Plan,
    options: Options,
    description: ModelDescription,
    sizes: ModelSizes,
    ranks: Ranks,
    table_memory: Tensor | None,
    counters: Tensor | None,
) -> tuple[ExpertBank, ModelRunner]:
    model, weights, device = description.model, description.weights, description.weights.device
    resizer = CacheResizer(plan, sizes, device)
    memory = ReleasableMemory(device, resizer, weights.allocate_dense(table_memory), options.tp_size)
    # The pool comes first in the arena, so that a page has the same id on every rank, whatever their caches.
    pool = StatePool(
        device, resizer.arena, sizes.state, plan.num_tokens, plan.rows, plan.max_model_len, plan.max_step_tokens
    )
    bank: ExpertBank
    if plan.ram_slots:
        bank, backend = make_disk_backend(plan, options, weights, ranks.kernels, resizer, counters)
    else:
        bank = empty_bank(plan, weights, ranks.kernels, resizer.arena)
        backend = make_backend(plan, options, weights, ranks.kernels, bank, resizer, counters)
    if backend.cache:
        resizer.attach(backend.cache)
    ngrams = NgramStager(device, model.ngram_tables, plan.max_batch_tokens) if plan.ple_backend == "disk" else None
    mtp = MtpRunner(device, model.mtp, pool) if model.mtp else None
    return bank, ModelRunner(device, ranks, model, pool, backend, resizer, memory, plan, ngrams, mtp)


def _make_connector(
    runner: ModelRunner, group: RankGroup, host_store: MemoryStore | None, store: Store | None, codec: Codec
) -> Connector | None:
    tiers_of: Callable[..., Tiers] = Tiers
    connector_of: Callable[..., Connector] = Connector
    if isinstance(group, Leader):
        tiers_of, connector_of = partial(LeaderTiers, group), partial(LeaderConnector, group)
    if not (tiers := make_tiers(host_store, store, codec, tiers_of)):
        return None
    return connector_of(runner.device, runner.ranks.kernels, runner.resizer.arena, runner.pool.state_layout, tiers)


def _log_plan(spec: LoadSpec, plan: Plan, machine: Machine, sizes: ModelSizes) -> None:
    kind = "dense model" if sizes.is_dense else f"{plan.backend} backend, {plan.expert_slots} expert slots"
    log.info(
        "%s: %s, %d tokens of KV, context %d, %d CPU threads",
        *(machine.name, kind, plan.num_tokens, plan.max_model_len, plan.cpu_threads),
    )
    if "request state" in (plan.gpu or plan.host).parts and not plan.spare_rows:
        log.warning("There is no room for snapshots, so no prefix is reused. Lower --max-running-requests.")
    if plan.ram_slots:
        log.warning(disk_notice(plan, sizes))
    for warning in loading_warning(spec.name, spec.options, machine), ignored_flags_warning(spec.options, sizes):
        if warning:
            log.warning(warning)


def _progress_bar(is_shown: bool) -> Progress:
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), DownloadColumn(binary_units=True)
    return Progress(*columns, console=console, transient=True, disable=not (is_shown and console.is_terminal))


def _upload_trace(trace: Tensor, weights: Weights) -> Tensor:
    """Checks that the trace is of this model, and returns it on the device as [MoE layers, tokens, K]."""
    if not (layers := weights.without_mtp.expert_layers):
        raise StokerError("This model is dense, so it has no routing that a trace could replace. Leave out --replay.")
    experts, top_k = len(layers[0].experts) * layers[0].share.expert_groups, layers[0].top_k
    if trace.shape[1:] != (len(layers), top_k) or int(trace.max()) >= experts:
        raise StokerError(
            f"The trace has {trace.shape[1]} layers, top-{trace.shape[2]} and ids up to {int(trace.max())}, but the "
            f"model has {len(layers)} layers, top-{top_k} and {experts} experts. Replay a trace of this model."
        )
    return trace.transpose(0, 1).int().contiguous().to(weights.device.torch)
