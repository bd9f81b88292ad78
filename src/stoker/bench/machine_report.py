"""What `stoker doctor` finds out about this machine. The checks need no model and write no file."""

import os
from dataclasses import dataclass
from pathlib import Path

import psutil

from stoker.errors import StokerError
from stoker.experts.bank import ExpertBank
from stoker.experts.cache import ExpertCache
from stoker.experts.calibration.costs import Calibration
from stoker.experts.calibration.rates import measure
from stoker.experts.self_test import self_test
from stoker.formats import NVFP4, ExpertLayout
from stoker.hardware.cards import Card, find_cards
from stoker.hardware.cores import compute_cpus, default_threads
from stoker.hardware.device import Device
from stoker.hardware.driver import describe_torch
from stoker.hardware.host import cpu_name
from stoker.hardware.machine import Machine
from stoker.hardware.memory import device_bytes, host_bytes, partly_pinned_bytes
from stoker.kernels import _native, kernels_for
from stoker.kernels.check.record import Record, Setup, load
from stoker.kernels.cpu import pick_isa
from stoker.kernels.interface import Kernels

_LAYOUT = ExpertLayout(2048, 512, NVFP4, NVFP4, NVFP4)  # an expert of Qwen3.6-35B-A3B
_LAYER_EXPERTS = 64
_SAMPLE_BYTES = 1 << 30  # the size of the sample bank and of the GPU's scratch memory, far beyond any hardware cache
_MAX_PINNED_BYTES, _MIN_PINNED_BYTES = 32 << 30, 128 << 20
_CPU_LOAD_SECONDS = 0.3
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


@dataclass(frozen=True)
class CpuInfo:
    name: str
    physical: int  # the physical cores of the whole machine
    is_confined: bool  # whether an affinity mask or a quota limits this process to some of them
    busy_share: float  # the share of the CPUs' time that other programs used just before the measurements
    isa: str
    widest_isa: str


@dataclass(frozen=True)
class PinningTrial:
    tried_bytes: int
    pinned_bytes: int


@dataclass(frozen=True)
class MachineReport:
    torch: str
    vendor: str  # of the device in use
    no_gpu_because: str | None  # set if the user asked for the CPU, or the GPU was refused
    cards: list[Card]
    machine: Machine
    self_test_failure: str | None
    cores: CpuInfo
    has_huge_pages: bool
    pinning: PinningTrial | None  # None unless it was asked for, on CUDA or ROCm
    rates: Calibration
    kernel_checks: Record | None = None  # what earlier starts have found on this GPU


def inspect_machine(kind: str, tries_pinning: bool = False) -> MachineReport:
    no_gpu_because = "--device cpu was given. Leave it out to check a GPU." if kind == "cpu" else None
    try:
        kernels = kernels_for(device := Device(kind), 1)
    except StokerError as error:
        kernels, no_gpu_because = kernels_for(device := Device("cpu"), 1), str(error)
    cores, machine, failure, pinning = _cpu_info(), Machine.here(device), None, None
    if device.is_gpu and not machine.is_plain:
        failure = self_test(device, kernels, graphs=True, handshake=True)
    # On other devices torch pins memory, and would round the size up to more than is free.
    if tries_pinning and device.is_cuda:
        pinning = try_pinning(device, min(machine.host_bytes * 2 // 3, _MAX_PINNED_BYTES))
    scratch_bytes = min(_SAMPLE_BYTES, machine.gpu.free_bytes // 2) if machine.gpu else 0
    bank_bytes = min(_SAMPLE_BYTES, machine.host_bytes // 4)
    rates = sample_rates(device, kernels, machine.cpu_threads, bank_bytes, scratch_bytes)
    return MachineReport(
        torch=describe_torch(),
        vendor=device.vendor,
        no_gpu_because=no_gpu_because,
        cards=find_cards(),  # read just after the PCIe link was busy, since an idle card may turn lanes off
        machine=machine,
        self_test_failure=failure,
        cores=cores,
        has_huge_pages=_HUGE_PAGES.exists() and "[never]" not in _HUGE_PAGES.read_text(),
        pinning=pinning,
        rates=rates,
        kernel_checks=load(Setup.here(device)) if device.is_gpu else None,
    )


def try_pinning(device: Device, nbytes: int) -> PinningTrial:
    """Pins as much of `nbytes` as it can. Each try is a third smaller, so the limit is below 1.5 times that."""
    lengths = [nbytes]
    while (shorter := lengths[-1] * 2 // 3) >= _MIN_PINNED_BYTES:
        lengths.append(shorter)
    return PinningTrial(nbytes, partly_pinned_bytes(nbytes, device, lengths)[1])


def sample_rates(device: Device, kernels: Kernels, threads: int, bank_bytes: int, scratch_bytes: int) -> Calibration:
    """Runs the start-up calibration on an expert bank of zeros. With no GPU scratch memory, it times only the CPU."""
    layer_bytes = _LAYER_EXPERTS * _LAYOUT.record_bytes
    layouts = [_LAYOUT] * max(1, bank_bytes // layer_bytes)
    nbytes = len(layouts) * layer_bytes
    if not scratch_bytes:
        return measure(device, kernels, ExpertBank(layouts, _LAYER_EXPERTS, host_bytes(nbytes)), None, None, threads)
    memory, pinned = partly_pinned_bytes(nbytes, device, [nbytes])
    bank = ExpertBank(layouts, _LAYER_EXPERTS, memory, pinned_layers=pinned // layer_bytes)
    scratch = device_bytes(scratch_bytes, device)
    return measure(device, kernels, bank, ExpertCache(kernels, bank, scratch, [0], "lru"), scratch, threads)


def _cpu_info() -> CpuInfo:
    has_quota = 2 * default_threads(beside_gpu=False) < len(compute_cpus())  # a core is at most two CPUs
    return CpuInfo(
        name=cpu_name(),
        physical=psutil.cpu_count(logical=False) or 1,
        is_confined=has_quota or len(os.sched_getaffinity(0)) < (psutil.cpu_count() or 1),
        busy_share=psutil.cpu_percent(_CPU_LOAD_SECONDS) / 100,
        isa=pick_isa(),
        widest_isa=_native.supported_isas()[0],
    )
