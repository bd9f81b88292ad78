"""Takes a model's name to a ready engine, and starts the other ranks if it has any."""

import logging
from contextlib import ExitStack
from dataclasses import replace

from torch import Tensor

from stoker.engine.core import Engine
from stoker.engine.scheduling.offloading import Offloading
from stoker.engine.scheduling.scheduler import Scheduler
from stoker.engine.scheduling.snapshots import Snapshots
from stoker.engine.speculation.controller import Controller
from stoker.engine.speculation.costs import StepCosts
from stoker.errors import StokerError
from stoker.hardware.cores import cpu_affinity, default_threads, share_cpus
from stoker.hardware.device import Device
from stoker.options import Options
from stoker.parallel.leader import Leader
from stoker.parallel.rendezvous import SingleRank
from stoker.parallel.runner import ParallelRunner
from stoker.planning.describe import ModelDescription
from stoker.planning.speculation import plan_speculation
from stoker.startup import follower
from stoker.startup.download import describe_downloaded
from stoker.startup.load import LoadedRank, LoadSpec, load_rank, open_outer_store
from stoker.startup.sampling_defaults import sampling_defaults
from stoker.state.lending import LendingPages
from stoker.state.offload.policy import LoadPolicy
from stoker.state.offload.stores.base import Store
from stoker.state.pages import PageAllocator
from stoker.vision.encoder import ImageEncoder

log = logging.getLogger("stoker")


def build_engine(
    name: str,
    options: Options,
    *,
    trace: Tensor | None = None,
    count_misses: bool = False,
    imposes_acceptance: bool = False,
) -> Engine:
    """The last three arguments are for benchmarks; see `LoadSpec`."""
    follower.follow_under_torchrun(options)
    if options.random_format and not options.random_weights:
        raise StokerError("--random-format needs --random-weights.")
    device, store = Device(options.device), open_outer_store(options)
    description = describe_downloaded(name, options, device)
    spec = LoadSpec(name, options, trace, count_misses, imposes_acceptance)
    if options.tp_size > 1:
        return _build_with_followers(replace(spec, name=description.name), description, store)
    return _make_engine(options, description, load_rank(spec, description, SingleRank(), store), None)


def _build_with_followers(spec: LoadSpec, description: ModelDescription, store: Store | None) -> Engine:
    device, ranks = description.weights.device, spec.options.tp_size
    if device.is_gpu and not device.is_cuda:
        raise StokerError("Ranks on Intel GPUs cannot be joined. Use --tp-size 1.")
    if device.is_gpu and device.cards < ranks:
        log.warning("%d ranks share %d GPU(s), without graphs. That is slower than fewer ranks.", ranks, device.cards)
    threads = spec.options.moe_cpu_threads or default_threads(beside_gpu=device.is_gpu, ranks=ranks)
    cpus = share_cpus(device.nodes_of_ranks(ranks))
    spec = replace(spec, options=replace(spec.options, moe_cpu_threads=threads), cpus=cpus, first_card=device.card)
    with ExitStack() as on_error:
        on_error.callback((leader := Leader(ranks, follower.__name__)).close)
        leader.accept_followers(spec)
        with cpu_affinity(cpus[0]):
            rank = load_rank(spec, description, leader, store)
        leader.gather(None)  # waits until the followers are ready
        engine = _make_engine(spec.options, description, rank, leader)
        on_error.pop_all()
    return engine


def _make_engine(options: Options, description: ModelDescription, rank: LoadedRank, leader: Leader | None) -> Engine:
    assert rank.sampler
    scheduler = _make_scheduler(options, description, rank)
    tower, device = description.tower, rank.model_runner.device
    return Engine(
        plan=rank.plan,
        sizes=rank.sizes,
        tokenizer=description.tokenizer,
        scheduler=scheduler,
        runner=ParallelRunner(rank.runner, leader) if leader else rank.runner,
        model_runner=rank.model_runner,
        other_ranks=leader,
        sampler=rank.sampler,
        offloading=scheduler.offloading,
        bank=rank.bank,
        counters=rank.counters,
        recorder=rank.recorder,
        sampling_defaults=sampling_defaults(description),
        images=ImageEncoder(tower, rank.plan.max_step_tokens, device if device.is_gpu else None) if tower else None,
    )


def _make_scheduler(options: Options, description: ModelDescription, rank: LoadedRank) -> Scheduler:
    plan, pool, connector = rank.plan, rank.model_runner.pool, rank.connector
    rows, pages = PageAllocator(range(plan.rows)), PageAllocator(pool.page_ids)
    if rank.borrows_pages:
        pages = LendingPages(pool.page_ids, evicts_idle_prefixes=connector is not None)
    speculation = plan_speculation(options, plan)
    # Without a GPU, `hybrid` repeats its answers only because nothing in it follows the clock.
    costs = StepCosts(learns=plan.backend != "hybrid" or plan.gpu is not None)
    fillers = description.tokenizer.ids_of([description.tower.filler] if description.tower else [])
    return Scheduler(
        pages,
        plan.max_running_requests,
        plan.max_step_tokens,
        caches_prefixes=plan.spare_rows > 0 or not pool.state_layout.needs_snapshots,
        windows=pool.windows,
        snapshots=Snapshots(rows, description.tokenizer.marker_ids - {*fillers}) if plan.spare_rows else None,
        offloading=Offloading(connector, pool, pages, rows, LoadPolicy(options.kv_min_load)) if connector else None,
        controller=Controller(speculation, costs) if speculation else None,
    )
