"""Estimates one request's speed: decode as bytes over bandwidths, and a prompt as arithmetic beside copies.

docs/architecture.md gives the formulas, and the measurements that the constants come from.
"""

from dataclasses import dataclass, replace

import numpy as np

from stoker.experts.calibration.costs import Calibration
from stoker.experts.staging import DRIVER_COPY_SHARE, RING_COPY_SHARE
from stoker.hardware.machine import Machine
from stoker.planning.plan import Plan
from stoker.planning.rates import Rates, disk_gb_s, rates_of
from stoker.planning.sizes import ModelSizes
from stoker.state.layout import pages_for, window_page_indices

# A real figure is expected between these multiples of its estimate.
DECODE_RANGE, FIRST_TOKEN_RANGE = (0.55, 1.35), (0.6, 2.5)

_LAUNCH_SECONDS = 40e-6  # launching one layer's kernels on a GPU
_LAUNCH_SECONDS_WITHOUT_GRAPH = 500e-6  # the same from Python; assumed, not measured
_HANDOFF_SECONDS = 8e-6  # added for a layer that has a cache miss, and again if it goes through the ring
_REDUCTION_SECONDS = 30e-6  # one token's all-reduce between ranks over PCIe; assumed, not measured
_OF_PEAK = 0.85  # the share of their peak bandwidth that the PCIe link and the CPU reach in bursts as short as a layer
_ATTENTION_OF_PEAK = 0.7  # the same for attention, as it reads a long context
_CORE_READ_GB_S = 12  # one core's plain read of RAM; assumed, not measured
_ACCEPTED_ON_CODE = (0.84, 0.71, 0.60)  # the share of steps that accept each draft, as reported for Qwen3.6's head
_USED_BY_A_STEP = 0.85  # the share of all experts that a long step of a prompt routes to
_MISS_RATE_BY_SHARE_CACHED = {0.0: 1.0, 0.1: 0.52, 0.25: 0.21, 0.5: 0.03, 1.0: 0.0}


@dataclass(frozen=True)
class SpeedEstimate:
    tok_s: float
    miss_rate: float | None  # None without a cache
    rates: Rates
    calibrated: bool  # whether the rates that the plan uses were measured
    disk_miss_rate: float | None = None  # the share of routed experts that are read from disk, if they stay there
    disk_gb_s: float | None = None
    pinned_share: float = 1.0  # of the layers whose experts the GPU fetches without the ring


def estimate_decode(
    plan: Plan,
    machine: Machine,
    sizes: ModelSizes,
    calibration: Calibration | None = None,
    context: int = 0,
    rows: int = 1,
) -> SpeedEstimate:
    """Estimates one rank's speed after `context` tokens, given its share of the host's bandwidth and of the disk.

    With several `rows`, `tok_s` counts steps. Each row is taken to have experts of its own.
    """
    rates, pinned = rates_of(plan, machine, sizes, calibration), _pinned_share(plan, machine, sizes)
    own = sizes.without_mtp()  # the estimate is of a step without drafts
    routed_gb = own.expert_bytes * own.routed_share * rows / 1e9
    state_bytes = pages_for(context) * sizes.state.page_bytes
    state_bytes += len(window_page_indices(sizes.state.window, context)) * sizes.state.window_page_bytes
    read_gb = (own.dense_bytes + state_bytes / _ATTENTION_OF_PEAK) / 1e9 + routed_gb
    slots = plan.expert_slots + plan.spare_slots * (1 - context / plan.num_tokens)
    miss_rate = 0.0 if sizes.is_dense else _miss_rate(slots / sizes.experts)
    if not machine.gpu:  # without a GPU, a miss costs one more copy by the same cores
        seconds = (read_gb + miss_rate * routed_gb * plan.has_cache) / (_OF_PEAK * rates.cpu_gb_s)
    elif plan.backend == "resident":
        seconds = read_gb / rates.gpu_gb_s
    else:
        seconds_per_gb = miss_rate * _seconds_per_missed_gb(plan, rates, pinned)
        seconds = (read_gb - miss_rate * routed_gb) / rates.gpu_gb_s + routed_gb * seconds_per_gb
        seconds += sizes.layers * (2 - pinned) * _HANDOFF_SECONDS * min(1, miss_rate * sizes.top_k * rows)
    if machine.gpu:
        seconds += sizes.arithmetic.layers * (_LAUNCH_SECONDS if plan.graph_sizes else _LAUNCH_SECONDS_WITHOUT_GRAPH)
    seconds += 2 * sizes.arithmetic.layers * _REDUCTION_SECONDS * (sizes.ranks > 1)
    estimate = SpeedEstimate(
        1 / seconds, miss_rate if plan.has_cache else None, rates, calibration is not None, pinned_share=pinned
    )
    if not plan.ram_slots:
        return estimate
    # The device's experts came through RAM and are likely to be in both caches, so their sizes are not added up.
    read_share, disk = min(miss_rate, _miss_rate(plan.ram_slots / sizes.experts)), disk_gb_s(plan, sizes)
    seconds += read_share * routed_gb / disk
    return replace(estimate, tok_s=1 / seconds, disk_miss_rate=read_share, disk_gb_s=disk)


def estimate_mtp_gain(
    plan: Plan, machine: Machine, sizes: ModelSizes, calibration: Calibration | None = None
) -> float | None:
    """Estimates by what factor the MTP head's drafts speed up the decoding of code on a GPU, at their best depth."""
    if not (plan.has_mtp and sizes.mtp and machine.gpu):
        return None
    depths = range(len(_ACCEPTED_ON_CODE) + 1)
    steps = [1 / estimate_decode(plan, machine, sizes, calibration, rows=1 + depth).tok_s for depth in depths]
    # A pass of the head reads its own dense weights and the LM head, and has one layer's experts.
    read_gb = (sizes.mtp.dense_bytes + sizes.mtp.lm_head_bytes) / 1e9
    head = read_gb / rates_of(plan, machine, sizes, calibration).gpu_gb_s + 2 * _LAUNCH_SECONDS
    head += (steps[1] - steps[0]) / max(1, sizes.layers)
    return max((1 + sum(_ACCEPTED_ON_CODE[:depth])) * steps[0] / (steps[depth] + depth * head) for depth in depths)


def estimate_first_token(
    plan: Plan, machine: Machine, sizes: ModelSizes, tokens: int, calibration: Calibration | None = None
) -> float:
    """Estimates the seconds until the first token of a long prompt, of which no prefix is known."""
    rates, arithmetic = rates_of(plan, machine, sizes, calibration), sizes.arithmetic
    dense_tflops = rates.gpu_tflops if machine.gpu else rates.cpu_tflops
    expert_tflops = rates.cpu_tflops if plan.backend == "cpu" else dense_tflops
    own = sizes.without_mtp()  # a prompt does not run an MTP head's experts
    expert_flops = 2 * arithmetic.expert_weights * own.experts * sizes.routed_share

    # Every step moves the experts that it uses, however many tokens it has.
    used_gb, link = _USED_BY_A_STEP * own.expert_bytes / 1e9, 0.0
    if machine.gpu and plan.has_cache:
        pinned = _pinned_share(plan, machine, sizes)
        link = used_gb * (1 - plan.expert_slots / sizes.experts) / rates.link_gb_s
        link *= pinned + (1 - pinned) / DRIVER_COPY_SHARE
    disk = used_gb * (1 - plan.ram_slots / sizes.experts) / disk_gb_s(plan, sizes) if plan.ram_slots else 0
    # Copies hide behind the arithmetic only where the next layer can be prefetched.
    overlaps = plan.expert_slots >= 3 * sizes.experts_per_layer and not plan.ram_slots and not plan.is_plain

    seconds = 0.0
    for first in range(0, tokens, plan.max_step_tokens):
        count = min(plan.max_step_tokens, tokens - first)
        dense_flops = 2 * arithmetic.dense_weights + arithmetic.attention_flops(sizes.state, first + count / 2)
        compute = count * (dense_flops / dense_tflops + expert_flops / expert_tflops) / 1e12
        seconds += max(compute, link) if overlaps else compute + link + disk
    return seconds


def _seconds_per_missed_gb(plan: Plan, rates: Rates, pinned: float) -> float:
    """Averages over the layers, of which those that are not pinned copy their fetches to the ring first."""
    together = min(rates.link_gb_s + rates.cpu_gb_s, rates.ram_gb_s)
    direct = 1 / {"offload": rates.link_gb_s, "cpu": rates.cpu_gb_s, "hybrid": together}[plan.backend]
    copy = 1 / (RING_COPY_SHARE * min(rates.ram_gb_s, plan.cpu_threads * _CORE_READ_GB_S))
    if plan.is_plain:
        unpinned = direct / DRIVER_COPY_SHARE
    elif plan.backend == "hybrid":
        unpinned = direct + copy * rates.link_gb_s / (rates.link_gb_s + rates.cpu_gb_s)
    else:
        unpinned = direct + copy
    return (pinned * direct + (1 - pinned) * unpinned) / _OF_PEAK


def _pinned_share(plan: Plan, machine: Machine, sizes: ModelSizes) -> float:
    """The share of layers whose experts the driver pins, after the tables and buffers that start-up pins first."""
    if not (machine.gpu and plan.has_cache):
        return 1.0
    left = machine.pinnable_bytes // sizes.ranks - plan.host_table_bytes - plan.spare_pinned_bytes
    if plan.ram_slots:  # RAM's cache is pinned whole or not at all
        return float(min(left, plan.most_pinned_bytes) >= sum(size * count for size, count in plan.ram_classes.items()))
    if plan.ple_backend == "pinned" and left >= sizes.ngram_bytes:
        left -= sizes.ngram_bytes
    left = min(left, plan.most_pinned_bytes)
    return min(max(0, left) * sizes.layers // sizes.expert_bytes, sizes.layers) / sizes.layers


def _miss_rate(share_cached: float) -> float:
    shares, miss_rates = zip(*_MISS_RATE_BY_SHARE_CACHED.items(), strict=True)
    return float(np.interp(share_cached, shares, miss_rates))
