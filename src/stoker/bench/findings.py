"""Turns a `MachineReport` into a list of what limits speed, the worst first, each with a remedy."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from stoker.bench.machine_report import MachineReport
from stoker.hardware.driver import nvidia_remedy
from stoker.planning.budget import gib

_SLOW_LINK_GB_S = 9  # 16 lanes of PCIe 3.0, or 8 of 4.0, carry about 12
_SLOW_DRAM_GB_S, _THREADS_TO_FILL_DRAM = 25, 4  # one channel of DDR4-3200 is rated at 25.6
_SLOW_KERNEL_SHARE = 0.6  # CPU kernels count as slow below this share of DRAM's bandwidth
_BUSY_SHARE = 0.25  # how much of the CPUs' time, or of the GPU's memory, other programs may take without a finding


@dataclass(frozen=True)
class Finding:
    name: str
    problem: str
    remedy: str


def findings_of(report: MachineReport) -> list[Finding]:
    device_findings = _gpu_findings(report) if report.machine.gpu else _no_gpu_findings(report)
    return [*device_findings, *_cpu_findings(report), *_memory_findings(report)]


def _no_gpu_findings(report: MachineReport) -> Iterator[Finding]:
    problem = "Everything runs on the CPU, so decode is bound by RAM's speed, and long prompts are slow."
    if report.no_gpu_because or not report.cards:
        yield Finding("no_gpu", problem, report.no_gpu_because or _no_gpu_remedy(report))
        return
    for card in report.cards:
        problem = f"The {card.vendor} card at {card.address} is not used."
        if card.has_driver:
            remedy = f"Install torch's {card.torch_build} build, and in a container, pass the card in."
            if card.vendor == "nvidia" and not torch.version.cuda:
                remedy = nvidia_remedy()
            yield Finding("unused_gpu", f"{problem} torch is {report.torch}.", remedy)
        else:
            remedy = f"Install its maker's driver for {card.torch_build}, and restart."
            yield Finding("no_driver", f"{problem} Its driver is {card.driver or 'missing'}.", remedy)


def _no_gpu_remedy(report: MachineReport) -> str:
    driver = "its driver on Windows" if report.machine.is_wsl else "its driver"
    return f"If there is a GPU, install {driver} and torch's build for it. If not, pick a model with few active bytes."


def _gpu_findings(report: MachineReport) -> Iterator[Finding]:
    machine, gpu, pinning = report.machine, report.machine.gpu, report.pinning
    assert gpu
    yield from _kernel_findings(report)
    plain = "The plain schedule runs, with no graphs and no experts on the CPU"
    if report.self_test_failure:
        yield Finding("plain_schedule", f"{plain}: {report.self_test_failure}.", "Update the driver and torch.")
    elif machine.distrusted:
        yield Finding("plain_schedule", f"{plain}.", "Unset STOKER_PLAIN_SCHEDULE.")
    elif machine.is_plain:
        yield Finding("plain_schedule", f"{plain}: this GPU has no other.", "Pick a model whose experts mostly fit.")
    if pinning and pinning.pinned_bytes < pinning.tried_bytes:
        yield Finding(
            "pinning",
            f"The driver pinned only {gib(pinning.pinned_bytes)} of {gib(pinning.tried_bytes)}. "
            "Experts beyond that are copied to the GPU more slowly, above all for prompts.",
            "Pick a quantisation whose experts fit in it, or "
            + ("run Linux without WSL2." if machine.is_wsl else "stop other programs that use the GPU."),
        )
    if gpu.free_bytes < (1 - _BUSY_SHARE) * gpu.total_bytes:
        yield Finding(
            "gpu_in_use",
            f"Only {gib(gpu.free_bytes)} of the GPU's {gib(gpu.total_bytes)} is free, so the expert cache is smaller.",
            "Close the programs that use it, or connect the screen to another GPU.",
        )
    for card in report.cards:
        if card.vendor == report.vendor and card.lanes < card.most_lanes:
            yield Finding(
                "narrow_link",
                f"The card at {card.address} uses {card.lanes} of its {card.most_lanes} PCIe lanes.",
                "In a desktop, use the slot nearest the processor, and see whether an M.2 drive shares its lanes.",
            )
    if (link_gb_s := report.rates.link_bytes_per_s / 1e9) < _SLOW_LINK_GB_S:
        yield Finding(
            "slow_link",
            f"The link carries {link_gb_s:.1f} GB/s, which slows long prompts and leaves most misses to the CPU.",
            "Use no riser or external case, and set the slot to its newest PCIe generation in the firmware.",
        )


def _kernel_findings(report: MachineReport) -> Iterator[Finding]:
    if not (checks := report.kernel_checks):
        return
    for failure in dict.fromkeys(checks.failed.values()):
        yield Finding(
            "wrong_kernel",
            "A model could not start, because one of its kernels gave wrong results on this GPU.",
            f"Try another driver or version of Triton, and file this report as an issue of Stoker:\n{failure}",
        )
    if checks.replaced:
        yield Finding(
            "replaced_tiles",
            f"{len(checks.replaced)} matrix product(s) run with a fallback tile, which may be slower, because the "
            "usual one gave wrong results on this GPU.",
            "Try another driver or version of Triton. For experts, `stoker tune` finds fast tiles that are right.",
        )


def _cpu_findings(report: MachineReport) -> Iterator[Finding]:
    cores, rates, threads = report.cores, report.rates, report.machine.cpu_threads
    if cores.busy_share > _BUSY_SHARE:
        yield Finding(
            "busy_cpu",
            f"Other programs take {cores.busy_share:.0%} of the CPU's time, which also lowers the rates measured here.",
            "Stop them, or give Stoker only the idle cores with --moe-cpu-threads.",
        )
    if cores.isa != cores.widest_isa:
        problem = f"The CPU runs the {cores.isa} kernels, but could run {cores.widest_isa}."
        yield Finding("narrow_isa", problem, "Unset STOKER_CPU_ISA.")
    elif cores.isa == "portable":
        yield Finding(
            "narrow_isa",
            "The CPU has no AVX2, so it runs the slow, portable kernels.",
            "In a virtual machine, pass the host's CPU type through. Beside a GPU, try --moe-backend offload.",
        )
    if cores.is_confined and threads < cores.physical:
        yield Finding(
            "few_threads",
            f"Only {threads} of {cores.physical} cores compute.",
            "Lift the limit that taskset, systemd or a container has set.",
        )
    if rates.cpu_bytes_per_s < _SLOW_KERNEL_SHARE * rates.dram_bytes_per_s:
        yield Finding(
            "slow_cores",
            f"The cores run 4-bit experts at {rates.cpu_bytes_per_s / rates.dram_bytes_per_s:.0%} of RAM's speed.",
            "More cores would help, and faster RAM would not. On a laptop, plug it in and choose full power.",
        )


def _memory_findings(report: MachineReport) -> Iterator[Finding]:
    machine, dram_gb_s = report.machine, report.rates.dram_bytes_per_s / 1e9
    if dram_gb_s < _SLOW_DRAM_GB_S and machine.cpu_threads >= _THREADS_TO_FILL_DRAM:
        yield Finding(
            "slow_ram",
            f"RAM is read at {dram_gb_s:.1f} GB/s, which is about what one channel gives.",
            "Put a module in each channel, and turn on its XMP or EXPO profile in the firmware.",
        )
    if not report.has_huge_pages:
        yield Finding(
            "no_huge_pages",
            "Transparent huge pages are off, so experts take longer to load, pin and read.",
            "Write madvise to /sys/kernel/mm/transparent_hugepage/enabled.",
        )
    on_disk = f"leaves {gib(machine.host_bytes)} of RAM, and experts beyond that are read from disk."
    if machine.in_container:
        yield Finding(
            "ram_limit",
            f"A container's or a service's limit {on_disk}",
            "Raise it, if your model's experts are larger.",
        )
    elif machine.is_wsl:
        remedy = "If your model's experts are larger, raise memory= in .wslconfig, and run wsl --shutdown."
        yield Finding("ram_limit", f"WSL2 {on_disk}", remedy)
