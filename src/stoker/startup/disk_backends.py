"""Wires up the backend that the plan names, over experts that stay on disk."""

import logging
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from stoker.checkpoint.weights import Weights
from stoker.engine.cache_resizer import CacheResizer
from stoker.experts.backend import CLOCKED_ONE_IN, Backend
from stoker.experts.calibration.costs import split_rule
from stoker.experts.disk.bank import DiskBank, ram_cache_bytes
from stoker.experts.disk.reads import DiskReads, reading_threads
from stoker.experts.disk.worker import DiskExperts
from stoker.experts.executor import HybridDecodeExecutor
from stoker.experts.schedule import HostSchedule
from stoker.hardware.device import SideStream
from stoker.hardware.memory import host_bytes, partly_pinned_bytes
from stoker.kernels.ops import Kernels
from stoker.kernels.placement import SplitRule
from stoker.options import Options
from stoker.planning.budget import gib
from stoker.planning.plan import Plan
from stoker.startup.backends import PREFILL_SCORED_TOKENS, make_cache, rule_for_decode
from stoker.startup.calibrate import calibrate

log = logging.getLogger("stoker")


def make_disk_backend(
    plan: Plan,
    options: Options,
    weights: Weights,
    kernels: Kernels,
    room: CacheResizer,
    counters: Tensor | None,
) -> tuple[DiskBank, Backend]:
    """The CPU's costs stay as calibrated: what its threads take in decode would be the disk's time too."""
    device, bank = weights.device, _empty_bank(plan, weights, kernels)
    cache = make_cache(options, kernels, bank, room) if plan.has_cache else None
    calibrated = calibrate(plan, device, kernels, bank, cache, room.scratch())
    disk = _start_disk(plan, options, weights, bank)
    if cache is None:
        on_host = HostSchedule(kernels, disk, torch.full_like(disk.mailbox.routes, -1, device=device.torch))
        return bank, Backend(on_host, on_host, host=disk, calibrated=calibrated)

    host, decode_rule, prefill_rule = None, SplitRule(), SplitRule()
    if plan.backend == "hybrid":
        host, found = disk, calibrated.initial if calibrated else None
        decode_rule, prefill_rule = (
            _staging(rule, bank) for rule in (rule_for_decode(options, found), split_rule(found))
        )
    link, decode_waits = SideStream(device), host is None and not bank.pinned_layers
    executor = partial(HybridDecodeExecutor, kernels, cache, link, host=host, disk=disk, overlap=options.moe_overlap)
    decoder = partial(executor, decode_rule, may_wait=decode_waits, counters=counters)
    clocked = decoder(wait_weight=CLOCKED_ONE_IN) if options.moe_collect_stats and device.has_clock else None
    prefill = executor(prefill_rule, may_wait=True, scored_tokens=PREFILL_SCORED_TOKENS)
    return bank, Backend(decoder(), prefill, clocked, disk, not decode_waits, calibrated, cache)


def _empty_bank(plan: Plan, weights: Weights, kernels: Kernels) -> DiskBank:
    """Any slot may come to hold any layer's expert, so it is pinned whole or not at all."""
    nbytes, layers = ram_cache_bytes(plan.ram_classes), weights.expert_layers
    if plan.has_cache:
        memory, pinned = partly_pinned_bytes(nbytes, weights.device, [nbytes], plan.spare_pinned_bytes)
        if not pinned:
            log.warning(
                "The driver will not pin the experts' %s of RAM, so misses cost more. A lower --host-memory may help.",
                gib(nbytes),
            )
    else:
        memory, pinned = host_bytes(nbytes), 0
    model = [layer.layout for layer in layers], len(layers[0].experts)
    return DiskBank(kernels, weights.device, *model, plan.ram_classes, memory, pinned > 0 and not plan.is_plain)


def _start_disk(plan: Plan, options: Options, weights: Weights, bank: DiskBank) -> DiskExperts:
    layers = weights.expert_layers
    reads = DiskReads(bank, layers, weights.source, reading_threads(plan.cpu_threads))
    tokens, threads = max((plan.max_step_tokens, *plan.graph_sizes)), plan.cpu_threads
    if plan.backend == "offload":  # its worker only stages
        tokens, threads = 0, 1
    return DiskExperts(weights.device, bank, reads, options.moe_cache_policy, layers[0].top_k, tokens, threads)


def _staging(rule: SplitRule, bank: DiskBank) -> SplitRule:
    """Nothing is promoted, so a layer's best miss is fetched however fast the CPU is, or the cache would not fill."""
    most, start_cost = min(rule.max_fetches, bank.most_staged), max(rule.cpu_start_cost, rule.link_cost)
    return replace(rule, max_fetches=most, cpu_start_cost=start_cost, shares=False)
