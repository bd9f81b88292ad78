"""Estimates the decode speed of one short request, as bytes over bandwidths plus a fixed cost per layer.

docs/memory.md gives the measurements that the constants come from.
"""

from dataclasses import astuple, dataclass, replace

import numpy as np

from stoker.experts.calibration.costs import Calibration
from stoker.hardware.machine import Machine
from stoker.planning.plan import Plan
from stoker.planning.sizes import ModelSizes

_LAUNCH_SECONDS = 40e-6  # launching one layer's kernels on a GPU
_HANDOFF_SECONDS = 8e-6  # added for a layer that has a cache miss
_REDUCTION_SECONDS = 30e-6  # one token's all-reduce between ranks over PCIe; assumed, not measured
_OF_PEAK = 0.85  # the share of their peak bandwidth that the PCIe link and the CPU reach in bursts as short as a layer
_CORE_GB_S = 15
_DISK_GB_S, _READING_CORE_GB_S = 2.0, 1.0  # an NVMe drive, and a core that reads and repacks
_MISS_RATE_BY_SHARE_CACHED = {0.0: 1.0, 0.1: 0.52, 0.25: 0.21, 0.5: 0.03, 1.0: 0.0}


@dataclass(frozen=True)
class Bandwidths:
    gpu_gb_s: float
    link_gb_s: float
    cpu_gb_s: float


# Assumed bandwidths, by the GPU's memory. That is all that we know of another machine, and it predicts the class of the
# card, and of its host, fairly well.
_RATES_FROM_GIB = {
    0: Bandwidths(270, 20, 45),
    10: Bandwidths(500, 20, 45),
    18: Bandwidths(950, 20, 45),
    60: Bandwidths(3000, 48, 85),
}


@dataclass(frozen=True)
class SpeedEstimate:
    tok_s: float
    miss_rate: float | None  # None without a cache
    rates: Bandwidths
    calibrated: bool  # whether the rates that the plan uses were measured
    disk_miss_rate: float | None = None  # the share of routed experts that are read from disk, if they stay there
    disk_gb_s: float | None = None


def estimate_decode(
    plan: Plan, machine: Machine, sizes: ModelSizes, calibration: Calibration | None = None
) -> SpeedEstimate:
    """Estimates one rank's speed, given its share of the host's memory bandwidth and of the disk."""
    rates = _assumed_rates(machine, plan.cpu_threads, sizes.ranks)
    if calibration:
        rates = _with_measured(rates, calibration)
    routed_gb = sizes.expert_bytes * sizes.routed_share / 1e9
    read_gb = sizes.dense_bytes / 1e9 + routed_gb
    miss_rate = _miss_rate((plan.expert_slots + plan.spare_slots) / sizes.experts)
    missed_gb = miss_rate * routed_gb
    if not machine.gpu:  # without a GPU, a miss costs one more copy by the same cores
        seconds = (read_gb + (missed_gb if plan.has_cache else 0)) / (_OF_PEAK * rates.cpu_gb_s)
    elif plan.backend == "resident":
        seconds = read_gb / rates.gpu_gb_s + sizes.layers * _LAUNCH_SECONDS
    else:
        miss_gb_s = {"offload": rates.link_gb_s, "cpu": rates.cpu_gb_s, "hybrid": rates.link_gb_s + rates.cpu_gb_s}
        seconds = (read_gb - missed_gb) / rates.gpu_gb_s + missed_gb / (_OF_PEAK * miss_gb_s[plan.backend])
        seconds += sizes.layers * (_LAUNCH_SECONDS + _HANDOFF_SECONDS * min(1, miss_rate * sizes.top_k))
    seconds += 2 * sizes.layers * _REDUCTION_SECONDS * (sizes.ranks > 1)
    estimate = SpeedEstimate(1 / seconds, miss_rate if plan.has_cache else None, rates, calibration is not None)
    if not plan.ram_slots:
        return estimate
    # The device's experts came through RAM and are likely to be in both caches, so their sizes are not added up.
    read_share = min(miss_rate, _miss_rate(plan.ram_slots / sizes.experts))
    disk_gb_s = min(_DISK_GB_S / sizes.ranks, plan.cpu_threads * _READING_CORE_GB_S)
    seconds += read_share * routed_gb / disk_gb_s
    return replace(estimate, tok_s=1 / seconds, disk_miss_rate=read_share, disk_gb_s=disk_gb_s)


def _miss_rate(share_cached: float) -> float:
    shares, miss_rates = zip(*_MISS_RATE_BY_SHARE_CACHED.items(), strict=True)
    return float(np.interp(share_cached, shares, miss_rates))


def _with_measured(assumed: Bandwidths, calibration: Calibration) -> Bandwidths:
    cpu = calibration.dram_bytes_per_s and min(calibration.dram_bytes_per_s, calibration.cpu_bytes_per_s)
    measurements = calibration.gpu_bytes_per_s, calibration.link_bytes_per_s, cpu
    pairs = zip(measurements, astuple(assumed), strict=True)
    return Bandwidths(*(float(f"{measured / 1e9:.3g}") or otherwise for measured, otherwise in pairs))


def _assumed_rates(machine: Machine, threads: int, ranks: int) -> Bandwidths:
    card_gib = machine.gpu.total_bytes / 2**30 if machine.gpu else 0
    rates = _RATES_FROM_GIB[max(gib for gib in _RATES_FROM_GIB if gib <= card_gib)]
    return replace(rates, cpu_gb_s=min(rates.cpu_gb_s / ranks, threads * _CORE_GB_S))
