"""Allocates the expert bank, and builds the backend that the plan names."""

import logging
from bisect import bisect_right
from dataclasses import replace
from functools import partial
from itertools import accumulate

from torch import Tensor

from stoker.checkpoint.weights import Weights
from stoker.engine.cache_resizer import CacheResizer
from stoker.experts.backend import CLOCKED_ONE_IN, Backend
from stoker.experts.bank import ExpertBank
from stoker.experts.cache import ExpertCache
from stoker.experts.calibration.calibrated import Calibrated
from stoker.experts.calibration.costs import Calibration, split_rule
from stoker.experts.clock import MissClock
from stoker.experts.executor import HybridDecodeExecutor
from stoker.experts.host import HostExperts
from stoker.experts.idle import NO_IDLE_COPIES, IdleLink, idle_bytes
from stoker.experts.ring import PinnedRing, ring_bytes
from stoker.experts.schedule import HostSchedule, ResidentSchedule
from stoker.experts.self_test import self_test
from stoker.experts.staging import rule_for_disk, rule_for_drivers_copy, rule_for_ring
from stoker.hardware.arena import Arena
from stoker.hardware.device import Device, SideStream
from stoker.hardware.machine import Machine, asks_for_plain
from stoker.hardware.memory import host_bytes, partly_pinned_bytes
from stoker.kernels import kernels_for
from stoker.kernels.interface import Kernels
from stoker.kernels.placement import NO_CAP, SplitRule
from stoker.options import Options
from stoker.planning.budget import gib
from stoker.planning.plan import Plan
from stoker.startup.calibrate import calibrate

log = logging.getLogger("stoker")

# A prompt counts as this many tokens for the cache policy, which is about the weight of all of decode's history.
_PREFILL_SCORED_TOKENS = 16
_SLOW_CPU_TOKENS = 256  # from this many tokens on, a slow CPU may take a second for one layer's experts


def tested_machine(device: Device, options: Options, *, on_disk: bool = False) -> Machine:
    """Describes this machine. If its GPU fails the self-test, the description allows only the plain schedule."""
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


def empty_bank(plan: Plan, weights: Weights, kernels: Kernels, arena: Arena) -> ExpertBank:
    """Allocates the bank: in the arena for `resident`, and otherwise in host RAM, pinned if the GPU fetches from it."""
    layouts, experts = [layer.layout for layer in weights.expert_layers], weights.experts_per_layer
    if not layouts:
        return ExpertBank(layouts, experts, arena.memory[:0])
    if plan.backend == "resident":
        return ExpertBank(layouts, experts, arena.memory, arena.take(1, weights.expert_bytes).start)
    if not plan.has_cache:
        return ExpertBank(layouts, experts, host_bytes(weights.expert_bytes))

    starts = [0, *accumulate(experts * layout.record_bytes for layout in layouts)]
    lengths, count = [], bisect_right(starts, plan.most_pinned_bytes) - 1
    while count:  # a failed attempt to pin can take seconds, so each retry asks for a fifth fewer layers
        lengths.append(starts[count])
        count = count * 4 // 5
    spares = plan.spare_pinned_bytes, 0 if plan.is_plain else _ring_bytes(weights)
    memory, pinned = partly_pinned_bytes(weights.expert_bytes, weights.device, lengths, *spares)
    if pinned < len(memory):
        log.warning(
            "Only %s of the experts' %s are pinned. %d layers stay unpinned, and their misses cost more.",
            *(gib(pinned), gib(len(memory)), len(layouts) - starts.index(pinned)),
        )
    if plan.is_plain:  # it leaves all copies to torch
        return ExpertBank(layouts, experts, memory, pinned_layers=0)
    ring = make_ring(plan, weights, kernels) if pinned < len(memory) else None
    return ExpertBank(layouts, experts, memory, pinned_layers=starts.index(pinned), ring=ring)


def make_ring(plan: Plan, weights: Weights, kernels: Kernels) -> PinnedRing | None:
    """Returns None if the GPU fails the handshake with the CPU, which only `offload` from RAM has not tried before."""
    device, slot_bytes = weights.device, max(layer.layout.record_bytes for layer in weights.expert_layers)
    is_untried = device.is_gpu and plan.backend == "offload" and not plan.ram_slots
    if is_untried and (failure := self_test(device, kernels, graphs=bool(plan.graph_sizes), handshake=True)):
        log.warning("Decode runs without graphs, so that the driver can copy the unpinned experts: %s.", failure)
        return None
    return PinnedRing(kernels, device, _ring_bytes(weights), slot_bytes, weights.experts_per_layer)


def _ring_bytes(weights: Weights) -> int:
    layers = weights.expert_layers
    return ring_bytes([layer.layout for layer in layers], weights.experts_per_layer, layers[0].top_k)


def make_backend(
    plan: Plan,
    options: Options,
    weights: Weights,
    kernels: Kernels,
    bank: ExpertBank,
    resizer: CacheResizer,
    counters: Tensor | None,
) -> Backend:
    """Builds the backend over a bank that holds every expert. With `counters`, decode counts and times its misses."""
    device, host = weights.device, None
    is_resident = plan.backend == "resident" or (plan.backend == "cpu" and not device.is_gpu)
    runs_experts = not is_resident and plan.backend != "offload"
    if runs_experts or bank.ring:
        max_tokens = max((plan.max_step_tokens, *plan.graph_sizes)) if runs_experts else 0
        slow_from = _SLOW_CPU_TOKENS if plan.backend == "cpu" else None  # `hybrid` fetches most of a prompt's experts
        top_k = weights.expert_layers[0].top_k
        host = HostExperts(device, bank, top_k, max_tokens, plan.cpu_threads, slow_from_tokens=slow_from)
    cache, calibrated = make_cache_and_calibrate(plan, options, device, kernels, bank, resizer)
    if cache:
        hybrid_host, stager = host if runs_experts else None, host if bank.ring else None
        return cached_backend(options, weights, kernels, cache, counters, calibrated, hybrid_host, stager)
    if host:
        schedule = HostSchedule(kernels, host, device)
        return Backend(schedule, schedule, host=host, calibrated=calibrated)
    decode, prefill = ResidentSchedule(kernels, bank, SideStream(device)), ResidentSchedule(kernels, bank)
    return Backend(decode, prefill, calibrated=calibrated)


def make_cache_and_calibrate(
    plan: Plan, options: Options, device: Device, kernels: Kernels, bank: ExpertBank, resizer: CacheResizer
) -> tuple[ExpertCache | None, Calibrated | None]:
    """Makes the expert cache if the plan has one, and calibrates the machine while that cache is still empty."""
    cache = None
    if plan.has_cache:
        slots = resizer.take_slots()
        cache = ExpertCache(kernels, bank, resizer.arena.memory, slots, options.moe_cache_policy, resizer.classes)
    return cache, calibrate(plan, device, kernels, bank, cache, resizer.scratch())


def cached_backend(
    options: Options,
    weights: Weights,
    kernels: Kernels,
    cache: ExpertCache,
    counters: Tensor | None,
    calibrated: Calibrated | None,
    host: HostExperts | None,
    stager: HostExperts | None,
) -> Backend:
    """Builds `hybrid`, or `offload` if there is no `host`. All its executors share one cache and one copy stream."""
    device, bank, calibration = weights.device, cache.bank, calibrated.initial if calibrated else None
    decode_rule = prefill_rule = SplitRule()
    if host:
        decode_rule, prefill_rule = _decode_rule(options, calibration), split_rule(calibration)
    on_disk = bank.most_staged is not None
    if host and (most := bank.most_staged):
        decode_rule, prefill_rule = rule_for_disk(decode_rule, most), rule_for_disk(prefill_rule, most)

    decode_idle = prefill_idle = NO_IDLE_COPIES  # on disk, a prefetch would take the disk's time from a miss
    if not on_disk:
        decode_bytes, bytes_per_prompt_token = idle_bytes(weights, calibration)
        # --moe-hybrid-max-fetch caps all that the link copies in decode, so it turns router prefetch off.
        router_prefetch = options.moe_prefetch and options.moe_hybrid_max_fetch is None
        idle_link = partial(IdleLink, has_mtp=weights.model_layers < len(bank.layouts))
        decode_idle = idle_link(decode_bytes, promotes=decode_rule.shares, router_prefetch=router_prefetch)
        prefill_idle = idle_link(bytes_per_prompt_token=bytes_per_prompt_token if options.moe_prefetch else 0)

    # A prompt fetches far more than the ring holds, so the driver copies its unpinned experts while the host waits.
    # Decode does the same only if there is no ring.
    decode_waits = bank.ring is None and bank.pinned_layers < len(bank.layouts)
    for_ring = for_driver = None
    if host and bank.ring:
        for_ring = partial(rule_for_ring, slots=bank.ring.slots, calibration=calibration)
        for_driver = None if on_disk else rule_for_drivers_copy
    link = SideStream(device)
    executor = partial(
        HybridDecodeExecutor, kernels, cache, link, host=host, stager=stager, overlap=options.moe_overlap
    )
    decoder = partial(executor, decode_rule, for_unpinned=for_ring, idle=decode_idle, may_wait=decode_waits)
    decoder = partial(decoder, aside=SideStream(device), counters=counters)
    decode, clocked = decoder(), None
    if counters is not None and device.has_clock:
        clocked = decoder(clock=MissClock(kernels, counters, CLOCKED_ONE_IN))
    prefill = executor(
        prefill_rule, for_unpinned=for_driver, idle=prefill_idle, may_wait=True, scored_tokens=_PREFILL_SCORED_TOKENS
    )

    def set_rules(for_decode: Calibration, for_prefill: Calibration) -> None:
        for each in filter(None, (decode, clocked)):
            each.set_rule(_decode_rule(options, for_decode))
        prefill.set_rule(split_rule(for_prefill))

    if calibrated and host and not on_disk:  # on disk, the CPU's measured times would include the reads
        calibrated.correct_from(host, set_rules)
    return Backend(decode, prefill, clocked, host or stager, not decode_waits, calibrated, cache)


def _decode_rule(options: Options, calibration: Calibration | None) -> SplitRule:
    cap = options.moe_hybrid_max_fetch
    return split_rule(calibration) if cap is None else SplitRule(max_fetches=min(cap, NO_CAP))
