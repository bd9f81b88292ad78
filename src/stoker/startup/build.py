"""From a model's name to a ready engine, with its other ranks if it has any."""

import logging
from collections.abc import Set
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from torch import Tensor

from stoker.engine.core import Engine
from stoker.engine.offloading import Offloading
from stoker.engine.runner import Runner
from stoker.engine.scheduler import Scheduler
from stoker.engine.snapshots import Snapshots
from stoker.errors import StokerError
from stoker.hardware.cores import cpu_affinity, default_threads, share_cpus
from stoker.hardware.device import Device
from stoker.options import Options
from stoker.parallel.leader import Team
from stoker.parallel.offloading import JointConnector, JointTiers
from stoker.parallel.rendezvous import Alone
from stoker.planning.describe import ModelDescription
from stoker.planning.plan import Plan
from stoker.startup.download import describe_downloaded
from stoker.startup.follower import follow_under_torchrun
from stoker.startup.load import Job, Rank, load_rank, open_outer_store
from stoker.startup.sampling_defaults import sampling_defaults
from stoker.state.offload.connector import Connector
from stoker.state.offload.policy import LoadPolicy
from stoker.state.offload.stores.base import Store
from stoker.state.pages import PageAllocator

log = logging.getLogger("stoker")


def build_engine(name: str, options: Options, *, trace: Tensor | None = None, count_misses: bool = False) -> Engine:
    """`trace`, [tokens, MoE layers, K], replaces the routers' choices."""
    follow_under_torchrun(options)
    if options.random_format and not options.random_weights:
        raise StokerError("--random-format needs --random-weights.")
    device, store = Device(options.device), open_outer_store(options)
    described = describe_downloaded(name, options, device)
    job = Job(name, options, trace, count_misses)
    if options.tp_size > 1:
        return _lead(replace(job, name=described.name), described, store)
    rank = load_rank(job, described, Alone(), store)
    connector = Connector(*rank.for_connector) if rank.tiers else None
    return _engine(options, described, rank, connector)


def _lead(job: Job, described: ModelDescription, store: Store | None) -> Engine:
    device, ranks = described.weights.device, job.options.tp_size
    if device.is_gpu and not device.is_cuda:
        raise StokerError("Ranks on Intel GPUs cannot be joined. Use --tp-size 1.")
    if device.is_gpu and device.cards < ranks:
        log.warning("%d ranks share %d GPU(s), without graphs. That is slower than fewer ranks.", ranks, device.cards)
    threads = job.options.moe_cpu_threads or default_threads(beside_gpu=device.is_gpu, ranks=ranks)
    cpus = share_cpus(device.nodes_of_ranks(ranks))
    job = replace(job, options=replace(job.options, moe_cpu_threads=threads), cpus=cpus, first_card=device.card)
    with ExitStack() as undo:
        undo.callback((team := Team(ranks)).close)
        team.assemble(job)
        with cpu_affinity(cpus[0]):
            rank = load_rank(job, described, team, store, partial(JointTiers, team))
            connector = JointConnector(rank, team) if rank.tiers else None
        team.gather(None)
        undo.pop_all()
    return _engine(job.options, described, rank, connector)


def _engine(options: Options, described: ModelDescription, rank: Rank, connector: Connector | None) -> Engine:
    assert rank.runner
    scheduler = _make_scheduler(options, rank.plan, rank.runner, described.tokenizer.marker_ids, connector)
    parts = scheduler, rank.runner, rank.bank, rank.backend, rank.counters, rank.recorder
    return Engine(rank.plan, rank.sizes, rank.device, described.tokenizer, *parts, sampling_defaults(described))


def _make_scheduler(
    options: Options, plan: Plan, runner: Runner, marker_ids: Set[int], connector: Connector | None
) -> Scheduler:
    pool = runner.stepper.pool
    pages, rows = runner.lending or PageAllocator(pool.page_ids), PageAllocator(range(plan.rows))
    return Scheduler(
        pages,
        plan.max_running_requests,
        plan.max_step_tokens,
        shares_prefixes=plan.spare_rows > 0 or not pool.state_layout.needs_snapshots,
        checkpoints=Snapshots(rows, marker_ids) if plan.spare_rows else None,
        offloading=Offloading(connector, pool, pages, rows, LoadPolicy(options.kv_min_load)) if connector else None,
    )
