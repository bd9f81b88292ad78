"""Finds this machine's calibration, or measures and keeps it. docs/calibration.md describes both."""

import logging

from torch import Tensor

from stoker.experts.bank import ExpertBank
from stoker.experts.cache import ExpertCache
from stoker.experts.calibration.calibrated import Calibrated
from stoker.experts.calibration.costs import Calibration
from stoker.experts.calibration.file import Setup, load, save
from stoker.experts.calibration.rates import measure
from stoker.hardware.device import Device
from stoker.kernels.cpu import CpuKernels
from stoker.kernels.interface import Kernels
from stoker.planning.plan import Plan

log = logging.getLogger("stoker")

_LEAST_SCRATCH_BYTES = 1 << 28  # with less, a processor's own caches would flatter it


def calibrate(
    plan: Plan, device: Device, kernels: Kernels, bank: ExpertBank, cache: ExpertCache | None, scratch: Tensor
) -> Calibrated | None:
    """For a GPU, before anything is loaded: it may overwrite `scratch`. None on the CPU, whose split is fixed."""
    if not device.is_gpu:
        return None
    setup = Setup.here(device.name, plan.backend, plan.cpu_threads, bank.layouts)
    is_usual = bank.pinned_layers > 0
    stored = load(setup) if is_usual else None
    found = stored or measure(device, kernels, bank, cache, scratch, setup.threads)
    is_kept = stored is not None or (is_usual and len(scratch) >= _LEAST_SCRATCH_BYTES and not plan.ram_slots)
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
    """Start-up has no use for it, so the benchmark measures it, and keeps it for `stoker plan`."""
    found = measure(device, CpuKernels(1), bank, None, None, plan.cpu_threads)
    if len(bank.records.memory) >= _LEAST_SCRATCH_BYTES:
        save(Setup.here(None, plan.backend, plan.cpu_threads, bank.layouts), found)
    return found
