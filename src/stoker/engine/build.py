"""From a model's name to a ready engine. Whatever can be refused is refused before a matrix is read."""

import logging
from collections.abc import Set
from dataclasses import replace
from functools import partial

import torch
from rich.console import Console
from rich.progress import DownloadColumn, Progress
from torch import Tensor

from stoker.checkpoint.weights import Weights
from stoker.engine.advice import disk_notice, fitting_plan, loading_warning
from stoker.engine.backends import empty_bank, make_backend, tested_machine
from stoker.engine.checkpoints import Checkpoints
from stoker.engine.core import Engine
from stoker.engine.defaults import sampling_defaults
from stoker.engine.disk_backends import make_disk_backend
from stoker.engine.download import describe_downloaded
from stoker.engine.lookups import DiskLookups
from stoker.engine.offloading import Offloading
from stoker.engine.options import Options
from stoker.engine.plan import Plan
from stoker.engine.recording import make_recorder
from stoker.engine.runner import Runner
from stoker.engine.scheduler import Scheduler
from stoker.engine.sizes import ModelSizes
from stoker.engine.tiers import make_tiers
from stoker.engine.warm_up import load_tables, run_every_sampler, run_every_shape
from stoker.errors import StokerError
from stoker.experts.bank import ExpertBank
from stoker.experts.disk_reads import stamp
from stoker.hardware.arena import Arena
from stoker.hardware.device import Device
from stoker.hardware.machine import Machine
from stoker.hardware.memory import partly_pinned_bytes, release_heap
from stoker.kernels import kernels_for
from stoker.kernels.placement import COUNTERS
from stoker.state.offload.connector import Connector
from stoker.state.offload.policy import LoadPolicy
from stoker.state.offload.stores.opening import open_store
from stoker.state.pages import PageAllocator
from stoker.state.pool import StatePool

log = logging.getLogger("stoker")


def build_engine(name: str, options: Options, *, trace: Tensor | None = None, count_misses: bool = False) -> Engine:
    """`trace`, [tokens, MoE layers, K], replaces the routers' choices."""
    if options.random_format and not options.random_weights:
        raise StokerError("--random-format needs --random-weights.")
    device = Device(options.device)
    store = open_store(options.kv_store, int(options.kv_store_size or 0)) if options.kv_store else None
    described = describe_downloaded(name, options, device)
    model, weights = described.model, described.weights
    stamps = stamp([] if options.random_weights else described.location.weight_files())
    if trace is not None:
        trace = _fitted_trace(trace, weights)
    machine, sizes = tested_machine(device, options), ModelSizes.of(model, weights, options.kv_cache_dtype)
    plan, tables = fitting_plan(options, machine, sizes), None
    if plan.ram_slots and options.moe_backend == "offload" and not machine.is_plain:  # it stages through the mailbox
        machine = tested_machine(device, options, on_disk=True)
        plan = fitting_plan(options, machine, sizes)
    if plan.ple_backend == "pinned" and not _pin_ngram_tables(weights, plan, options):
        options = replace(options, ple_backend="disk")
        plan = fitting_plan(options, machine, sizes)
    if plan.host_table_bytes and (tables := _pinned_tables(plan, device)) is None:
        plan = fitting_plan(options, machine, sizes.with_tables_on_device())
    _log_plan(plan, machine, sizes, loading_warning(name, options, machine))

    counted = (count_misses or options.moe_collect_stats) and plan.has_cache
    counters = torch.zeros(sizes.layers, COUNTERS, dtype=torch.int64, device=device.torch) if counted else None
    recorder = make_recorder(options, plan, sizes, device, counters)
    kernels, arena = kernels_for(device, plan.cpu_threads), Arena(device, plan.arena_bytes)
    edges = load_tables(kernels, weights, name, options)
    weights.allocate_dense(tables)
    with_clocks = replace(options, moe_collect_stats=counted)  # whoever counts misses may time them too
    bank: ExpertBank
    if plan.ram_slots:
        bank, backend = make_disk_backend(plan, with_clocks, weights, stamps, kernels, arena, counters)
    else:
        bank = empty_bank(plan, weights, arena)
        backend = make_backend(plan, with_clocks, weights, kernels, bank, arena, counters)
    rows, profile = plan.rows, sizes.state
    pool = StatePool(device, arena, profile, plan.num_tokens, rows, plan.max_model_len, plan.max_step_tokens)
    route_log = recorder.routes if recorder else None
    most_tokens = max(plan.max_step_tokens, plan.max_running_requests)
    lookups = DiskLookups(device, model.ngram_tables, most_tokens) if plan.ple_backend == "disk" else None
    runner = Runner(device, kernels, model, pool, backend.decode, backend.prefill, rows, trace, route_log, lookups)

    with _progress_bar() as bar, kernels.compiling(lambda: run_every_shape(runner, plan, edges)):
        task = bar.add_task("Loading", total=plan.weight_bytes)
        weights.load_dense(partial(bar.advance, task))
        if not plan.ram_slots:
            bank.load(weights.expert_layers, weights.source, partial(bar.advance, task))
        bar.update(task, description="Compiling kernels")
    release_heap()
    if device.is_gpu:
        run_every_shape(runner, plan, edges)
        run_every_sampler(runner, plan, described.tokenizer)
    for size in plan.prompt_graph_sizes if backend.has_prompt_graphs else ():
        runner.capture_prompt(size)
    for size in plan.graph_sizes if backend.has_graphs else ():
        runner.capture(size)
    if device.is_gpu:
        runner.reserve(plan.max_step_tokens)  # a capture empties the allocator
    if backend.cache:
        backend.cache.clear()  # of what the warm-up has streamed
    tiers = make_tiers(options, plan, store, described.location, profile)
    connector = Connector(device, kernels, arena, profile, tiers) if tiers else None
    scheduler = _make_scheduler(options, plan, pool, described.tokenizer.marker_ids, connector)
    parts = scheduler, runner, bank, backend, counters, recorder
    return Engine(plan, sizes, device, described.tokenizer, *parts, sampling_defaults(described))


def _make_scheduler(
    options: Options, plan: Plan, pool: StatePool, marker_ids: Set[int], connector: Connector | None
) -> Scheduler:
    pages, rows = PageAllocator(pool.page_ids), PageAllocator(range(plan.rows))
    return Scheduler(
        pages,
        plan.max_running_requests,
        plan.max_step_tokens,
        shares_prefixes=plan.spare_rows > 0 or not pool.profile.needs_checkpoints,
        checkpoints=Checkpoints(rows, marker_ids) if plan.spare_rows else None,
        offloading=Offloading(connector, pool, pages, rows, LoadPolicy(options.kv_min_load)) if connector else None,
    )


def _pin_ngram_tables(weights: Weights, plan: Plan, options: Options) -> bool:
    count = weights.large_table_bytes
    memory, pinned = partly_pinned_bytes(count, weights.device, [count], plan.spare_pinned_bytes)
    if pinned:
        weights.allocate_large_tables(memory)
    elif options.ple_backend == "pinned":
        raise StokerError(
            f"The driver could not pin the n-gram table's {count / 2**30:.1f} GiB. Use --ple-backend disk."
        )
    return bool(pinned)


def _pinned_tables(plan: Plan, device: Device) -> Tensor | None:
    count = plan.host_table_bytes
    memory, pinned = partly_pinned_bytes(count, device, [count], plan.spare_pinned_bytes)
    return memory if pinned else None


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


def _progress_bar() -> Progress:
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), DownloadColumn(binary_units=True)
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def _fitted_trace(trace: Tensor, weights: Weights) -> Tensor:
    layers = weights.expert_layers
    experts, top_k = len(layers[0].experts), layers[0].top_k
    if trace.shape[1:] != (len(layers), top_k) or int(trace.max()) >= experts:
        raise StokerError(
            f"The trace has {trace.shape[1]} layers, top-{trace.shape[2]} and ids up to {int(trace.max())}, but the "
            f"model has {len(layers)} layers, top-{top_k} and {experts} experts. Replay a trace of this model."
        )
    return trace.transpose(0, 1).int().contiguous().to(weights.device.torch)
