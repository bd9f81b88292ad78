"""Allocates the bank and wires up the backend that the plan names."""

import logging
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from stoker.checkpoint.weights import Weights
from stoker.engine.cache_resizer import CacheResizer
from stoker.experts.backend import CLOCKED_ONE_IN, Backend
from stoker.experts.bank import ExpertBank
from stoker.experts.cache import ExpertCache
from stoker.experts.calibration.costs import Calibration, split_rule
from stoker.experts.executor import HybridDecodeExecutor
from stoker.experts.host import HostExperts
from stoker.experts.idle import IdleLink, idle_bytes
from stoker.experts.schedule import HostSchedule, ResidentSchedule
from stoker.experts.self_test import self_test
from stoker.hardware.arena import Arena
from stoker.hardware.device import Device, SideStream
from stoker.hardware.machine import Machine, asks_for_plain
from stoker.hardware.memory import host_bytes, partly_pinned_bytes
from stoker.kernels import kernels_for
from stoker.kernels.ops import Kernels
from stoker.kernels.placement import NO_CAP, SplitRule
from stoker.options import Options
from stoker.planning.budget import gib
from stoker.planning.plan import Plan
from stoker.startup.calibrate import calibrate

log = logging.getLogger("stoker")

# About the weight that the frequency policy gives to all of a decode's history.
PREFILL_SCORED_TOKENS = 16


def tested_machine(device: Device, options: Options, *, on_disk: bool = False) -> Machine:
    """This machine, held to the plain schedule if its GPU fails at what the options would need of it."""
    failure = None
    if device.is_gpu and device.has_graphs and not asks_for_plain():
        graphs = options.cuda_graph_max_bs != 0
        handshake = on_disk or options.moe_backend not in ("resident", "offload")
        failure = self_test(device, kernels_for(device, 1), graphs=graphs, handshake=handshake)
    machine = Machine.here(device, options.tp_size)  # after the test, which loads kernels into the GPU's memory
    if failure or machine.is_plain:
        log.warning(
            "The plain schedule runs, with no graphs and no experts on the CPU beside a GPU: %s.",
            failure or ("STOKER_PLAIN_SCHEDULE is set" if machine.distrusted else "this GPU has no other"),
        )
    return replace(machine, distrusted=True) if failure else machine


def empty_bank(plan: Plan, weights: Weights, arena: Arena) -> ExpertBank:
    layouts, experts = [layer.layout for layer in weights.expert_layers], len(weights.expert_layers[0].experts)
    if plan.backend == "resident":
        return ExpertBank(layouts, experts, arena.memory, arena.take(1, weights.expert_bytes).start)
    if not plan.has_cache:
        return ExpertBank(layouts, experts, host_bytes(weights.expert_bytes))

    starts = [0, *accumulate(experts * layout.record_bytes for layout in layouts)]
    lengths, count = [], len(layouts)
    while count:  # a failed attempt can take seconds, so each gives up a fifth
        lengths.append(starts[count])
        count = count * 4 // 5
    memory, pinned = partly_pinned_bytes(weights.expert_bytes, weights.device, lengths, plan.spare_pinned_bytes)
    if pinned < len(memory):
        log.warning(
            "The driver pins only %s of the experts' %s. %d layers stay unpinned, and their misses cost more.",
            *(gib(pinned), gib(len(memory)), len(layouts) - starts.index(pinned)),
        )
    # The plain schedule leaves all copies to torch, as for layers that are not pinned.
    return ExpertBank(layouts, experts, memory, pinned_layers=0 if plan.is_plain else starts.index(pinned))


def make_backend(
    plan: Plan,
    options: Options,
    weights: Weights,
    kernels: Kernels,
    bank: ExpertBank,
    room: CacheResizer,
    counters: Tensor | None,
) -> Backend:
    device, top_k = weights.device, weights.expert_layers[0].top_k
    if plan.backend == "resident" or (plan.backend == "cpu" and not device.is_gpu):
        resident = ResidentSchedule(kernels, bank)
        return Backend(resident, resident, calibrated=calibrate(plan, device, kernels, bank, None, room.scratch()))

    host = (
        None
        if plan.backend == "offload"
        else HostExperts(device, bank, top_k, max(plan.max_step_tokens, *plan.graph_sizes, 0), plan.cpu_threads)
    )
    if host and plan.backend == "cpu":
        on_host = HostSchedule(kernels, host, torch.full_like(host.mailbox.routes, -1, device=device.torch))
        return Backend(
            on_host, on_host, host=host, calibrated=calibrate(plan, device, kernels, bank, None, room.scratch())
        )

    cache = make_cache(options, kernels, bank, room)
    calibrated = calibrate(plan, device, kernels, bank, cache, room.scratch())
    found = calibrated.initial if calibrated else None
    decode_rule, prefill_rule = (rule_for_decode(options, found), split_rule(found)) if host else (SplitRule(),) * 2
    executor = partial(HybridDecodeExecutor, kernels, cache, SideStream(device), host=host, overlap=options.moe_overlap)
    decode_waits = host is None and bank.pinned_layers < len(bank.layouts)
    decode_bytes, bytes_per_prompt_token = idle_bytes(weights, found)
    # A fixed cap is the most that the link may copy.
    guesses = options.moe_prefetch and options.moe_hybrid_max_fetch is None
    idle = IdleLink(decode_bytes, promotes=decode_rule.shares, guesses=guesses)
    decoder = partial(executor, decode_rule, idle=idle, may_wait=decode_waits, counters=counters)
    decode = decoder()
    clocked = decoder(wait_weight=CLOCKED_ONE_IN) if options.moe_collect_stats and device.has_clock else None
    idle = IdleLink(bytes_per_prompt_token=bytes_per_prompt_token * options.moe_prefetch)
    prefill = executor(prefill_rule, idle=idle, may_wait=True, scored_tokens=PREFILL_SCORED_TOKENS)

    def apply(for_decode: Calibration, for_prefill: Calibration) -> None:
        for each in filter(None, (decode, clocked)):
            each.set_rule(rule_for_decode(options, for_decode))
        prefill.set_rule(split_rule(for_prefill))

    if calibrated and host:
        calibrated.correct_from(host, apply)
    return Backend(decode, prefill, clocked, host, not decode_waits, calibrated, cache)


def make_cache(options: Options, kernels: Kernels, bank: ExpertBank, room: CacheResizer) -> ExpertCache:
    return ExpertCache(kernels, bank, room.arena.memory, room.take_slots(), options.moe_cache_policy, room.classes)


def rule_for_decode(options: Options, calibration: Calibration | None) -> SplitRule:
    cap = options.moe_hybrid_max_fetch
    return split_rule(calibration) if cap is None else SplitRule(max_fetches=min(cap, NO_CAP))
