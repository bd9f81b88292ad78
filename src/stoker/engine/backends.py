"""Loads the experts and wires up the backend that the plan names."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stoker.checkpoint.weights import Progress, Weights
from stoker.engine.options import Options
from stoker.engine.plan import Plan
from stoker.experts.bank import ExpertBank
from stoker.experts.cache import ExpertCache
from stoker.experts.executor import HybridDecodeExecutor
from stoker.experts.host import HostExperts
from stoker.experts.rates import measure_split
from stoker.experts.schedule import ExpertSchedule, HostSchedule, ResidentSchedule
from stoker.hardware.arena import Arena
from stoker.hardware.device import SideStream
from stoker.hardware.memory import host_bytes
from stoker.kernels.ops import Kernels
from stoker.kernels.placement import NO_CAP, SplitRule

# About the weight that the frequency policy gives to all of a decode's history.
_PREFILL_SCORED_TOKENS = 16


@dataclass(frozen=True)
class Backend:
    decode: ExpertSchedule
    prefill: ExpertSchedule
    host: HostExperts | None = None


def load_bank(plan: Plan, weights: Weights, arena: Arena, progress: Progress) -> ExpertBank:
    if plan.backend == "resident":
        memory, [offset] = arena.memory, arena.take(1, weights.expert_bytes)
    else:
        memory, offset = host_bytes(weights.expert_bytes, weights.device if plan.has_cache else None), 0
    layers = weights.expert_layers
    bank = ExpertBank([layer.layout for layer in layers], len(layers[0].experts), memory, offset)
    bank.load(layers, weights.source, progress)
    return bank


def make_backend(
    plan: Plan,
    options: Options,
    weights: Weights,
    kernels: Kernels,
    bank: ExpertBank,
    arena: Arena,
    counters: Tensor | None,
) -> Backend:
    device, top_k = weights.device, weights.expert_layers[0].top_k
    if plan.backend == "resident" or (plan.backend == "cpu" and not device.is_gpu):
        resident = ResidentSchedule(kernels, bank)
        return Backend(resident, resident)

    host = (
        None
        if plan.backend == "offload"
        else HostExperts(device, bank, top_k, max(plan.max_step_tokens, *plan.graph_sizes, 0), plan.cpu_threads)
    )
    if host and plan.backend == "cpu":
        on_host = HostSchedule(kernels, host, torch.full_like(host.mailbox.routes, -1, device=device.torch))
        return Backend(on_host, on_host, host)

    cache = ExpertCache(
        kernels, bank, arena.memory, arena.take(plan.expert_slots, plan.slot_bytes), options.moe_cache_policy
    )
    decode_rule = prefill_rule = measure_split(device, cache, plan.cpu_threads) if host else SplitRule()
    if host and options.moe_hybrid_max_fetch is not None:
        decode_rule = SplitRule(max_fetches=min(options.moe_hybrid_max_fetch, NO_CAP))
    link, overlap = SideStream(device), options.moe_overlap
    return Backend(
        HybridDecodeExecutor(kernels, cache, link, decode_rule, host, overlap=overlap, counters=counters),
        HybridDecodeExecutor(
            kernels, cache, link, prefill_rule, host, overlap=overlap, scored_tokens=_PREFILL_SCORED_TOKENS
        ),
        host,
    )
