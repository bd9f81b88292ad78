"""Loads this machine's calibration, or measures and stores it. docs/hardware.md describes both."""

import logging

from torch import Tensor

from stoker.experts.bank import ExpertBank
from stoker.experts.cache import ExpertCache
from stoker.experts.calibration.calibrated import Calibrated
from stoker.experts.calibration.costs import Calibration
from stoker.experts.calibration.file import Setup, load, save
from stoker.experts.calibration.rates import LEAST_SAMPLE_BYTES, measure, measure_memory
from stoker.hardware.device import Device
from stoker.kernels.cpu import CpuKernels
from stoker.kernels.interface import Kernels
from stoker.planning.plan import Plan

log = logging.getLogger("stoker")


def calibrate(
    plan: Plan, device: Device, kernels: Kernels, bank: ExpertBank, cache: ExpertCache | None, scratch: Tensor
) -> Calibrated | None:
    """Calibrates a GPU. Call it before the weights load, since it may overwrite `scratch`.

    Returns None on the CPU, where the split of misses is fixed.
    """
    if not device.is_gpu:
        return None
    if plan.is_dense:  # only `stoker bench` reads this figure, so it is not stored
        return Calibrated(measure_memory(device, scratch, plan.cpu_threads), None)
    setup = Setup.here(device.name, plan.backend, plan.cpu_threads, bank.layouts)
    is_pinned = bank.pinned_layers > 0  # otherwise the link is timed on the ring or the driver's copy, and not stored
    stored = load(setup) if is_pinned else None
    found = stored or measure(device, kernels, bank, cache, scratch, setup.threads)
    is_kept = stored is not None or (is_pinned and len(scratch) >= LEAST_SAMPLE_BYTES and not plan.ram_slots)
    if is_kept and not stored:
        save(setup, found)
    if setup.has_link and setup.threads:
        log.info(
            "One missed expert takes the link %.0f µs and the CPU %.0f µs (%s)",
            *(found.link_seconds * 1e6, (found.cpu_start_seconds + found.cpu_expert_seconds) * 1e6),
            f"from {setup.path}" if stored else "measured now",
        )
    return Calibrated(found, setup if is_kept else None)


def calibrate_without_gpu(plan: Plan, device: Device, bank: ExpertBank) -> Calibration:
    """Measures the CPU for `stoker bench`, and stores the result for `stoker plan`. Start-up does not need it."""
    found = measure(device, CpuKernels(1), bank, None, None, plan.cpu_threads)
    if len(bank.records.memory) >= LEAST_SAMPLE_BYTES:
        save(Setup.here(None, plan.backend, plan.cpu_threads, bank.layouts), found)
    return found
