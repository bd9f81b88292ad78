"""Builds the backend that the plan names when the experts do not fit in RAM, and stay on disk."""

import logging

from torch import Tensor

from stoker.checkpoint.weights import Weights
from stoker.engine.cache_resizer import CacheResizer
from stoker.experts.backend import Backend
from stoker.experts.disk.bank import DiskBank, ram_cache_bytes
from stoker.experts.disk.reads import DiskReads, reading_threads
from stoker.experts.disk.worker import DiskExperts
from stoker.experts.schedule import HostSchedule
from stoker.hardware.memory import host_bytes, partly_pinned_bytes
from stoker.kernels.interface import Kernels
from stoker.options import Options
from stoker.planning.budget import gib
from stoker.planning.plan import Plan
from stoker.startup.backends import cached_backend, make_cache_and_calibrate, make_ring

log = logging.getLogger("stoker")


def make_disk_backend(
    plan: Plan, options: Options, weights: Weights, kernels: Kernels, resizer: CacheResizer, counters: Tensor | None
) -> tuple[DiskBank, Backend]:
    device, bank = weights.device, _empty_bank(plan, weights, kernels)
    cache, calibrated = make_cache_and_calibrate(plan, options, device, kernels, bank, resizer)
    disk = _start_disk(plan, options, weights, bank)
    if cache:
        host = disk if plan.backend == "hybrid" else None
        return bank, cached_backend(options, weights, kernels, cache, counters, calibrated, host, disk)
    schedule = HostSchedule(kernels, disk, device)
    return bank, Backend(schedule, schedule, host=disk, calibrated=calibrated)


def _empty_bank(plan: Plan, weights: Weights, kernels: Kernels) -> DiskBank:
    """Allocates the RAM cache. Any slot may come to hold any layer's expert, so all of it is pinned or none."""
    nbytes, layers = ram_cache_bytes(plan.ram_classes), weights.expert_layers
    if plan.has_cache:
        lengths = [nbytes] if nbytes <= plan.most_pinned_bytes else []
        memory, pinned = partly_pinned_bytes(nbytes, weights.device, lengths, plan.spare_pinned_bytes)
        if not pinned:
            log.warning(
                "The experts' %s of RAM are not pinned, so misses cost more. A lower --host-memory may help.",
                gib(nbytes),
            )
    else:
        memory, pinned = host_bytes(nbytes), 0
    ring = make_ring(plan, weights, kernels) if plan.has_cache and not (pinned or plan.is_plain) else None
    model = [layer.layout for layer in layers], len(layers[0].experts)
    return DiskBank(kernels, weights.device, *model, plan.ram_classes, memory, pinned > 0 and not plan.is_plain, ring)


def _start_disk(plan: Plan, options: Options, weights: Weights, bank: DiskBank) -> DiskExperts:
    layers = weights.expert_layers
    reads = DiskReads(bank, layers, weights.source, reading_threads(plan.cpu_threads))
    tokens, threads = max((plan.max_step_tokens, *plan.graph_sizes)), plan.cpu_threads
    if plan.backend == "offload":  # the worker only stages experts, and never runs one
        tokens, threads = 0, threads if bank.ring else 1
    return DiskExperts(weights.device, bank, reads, options.moe_cache_policy, layers[0].top_k, tokens, threads)
