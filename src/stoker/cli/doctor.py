"""`stoker doctor`: checks the machine, and says what holds speed back."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from stoker.options import Options

if TYPE_CHECKING:
    from stoker.bench.machine_report import MachineReport
    from stoker.kernels.check.record import Record


def doctor(
    device: Annotated[str, typer.Option(help="One of auto, cuda, xpu, cpu.")] = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead of a table.")] = False,
) -> None:
    """Check the driver, the link, the cores and memory, and say what holds speed back. It needs no model."""
    device = Options(device=device).device
    from stoker.bench.machine_report import inspect_machine

    report = inspect_machine(device)
    if as_json:
        print(json.dumps(_as_object(report)), flush=True)
    else:
        _print_report(report)


def _as_object(report: "MachineReport") -> dict[str, Any]:
    from stoker.bench.findings import findings_of

    machine, rates = report.machine, report.rates
    return {
        "torch": report.torch,
        "device": machine.name,
        "cards": [asdict(card) for card in report.cards],
        "gpu": machine.gpu and {"total_bytes": machine.gpu.total_bytes, "free_bytes": machine.gpu.free_bytes},
        "cpu": asdict(report.cores) | {"threads": machine.cpu_threads},
        "host_bytes": machine.host_bytes,
        "pinning": report.pinning and asdict(report.pinning),
        "kernel_checks": report.kernel_checks and _counts(report.kernel_checks),
        "rates": {
            "gpu_gb_s": rates.gpu_bytes_per_s / 1e9 or None,
            "gpu_tflops": rates.gpu_flops / 1e12 or None,
            "link_gb_s": rates.link_bytes_per_s / 1e9 or None,
            "dram_gb_s": rates.dram_bytes_per_s / 1e9,
            "cpu_gb_s": rates.cpu_bytes_per_s / 1e9,
        },
        "findings": [asdict(finding) for finding in findings_of(report)],
    }


def _counts(checks: "Record") -> dict[str, int]:
    return {"passed": len(checks.passed), "replaced": len(checks.replaced), "failed": len(checks.failed)}


def _describe_checks(checks: "Record | None") -> str:
    if not checks or not (checks.passed or checks.failed):
        return "not checked yet with this driver and version; a model's first start compares them with their references"
    return "{passed} variants matched their references, {failed} failed, {replaced} tiles replaced".format(
        **_counts(checks)
    )


def _print_report(report: "MachineReport") -> None:
    from stoker.bench.findings import findings_of

    console, table = Console(markup=False, highlight=False), Table.grid(padding=(0, 2))
    for row in _rows(report):
        table.add_row(*row)
    findings = findings_of(report)
    console.print(table, "\nWhat holds speed back:" if findings else "\nNothing was found to hold speed back.")
    for finding in findings:
        console.print(f"- {finding.problem}\n  {finding.remedy}", soft_wrap=True)


def _rows(report: "MachineReport") -> Iterator[tuple[str, str]]:
    from stoker.planning.budget import gib

    machine, cores, rates, pinning = report.machine, report.cores, report.rates, report.pinning
    yield "torch", report.torch
    for card in report.cards:
        driver = " ".join(filter(None, (card.driver, card.driver_version))) or "missing"
        yield "Card", f"{card.vendor} at {card.address}, driver {driver}, {card.lanes} of {card.most_lanes} lanes"
    if machine.gpu:
        yield "GPU", f"{machine.name}, {gib(machine.gpu.free_bytes)} free of {gib(machine.gpu.total_bytes)}"
        yield "", f"{rates.gpu_bytes_per_s / 1e9:.0f} GB/s, {rates.gpu_flops / 1e12:.1f} TFLOPS in BF16"
        yield "Kernels", _describe_checks(report.kernel_checks)
        yield "Link", f"{rates.link_bytes_per_s / 1e9:.1f} GB/s while the CPU runs experts"
        yield (
            "Pinning",
            f"{gib(pinning.pinned_bytes)} of the {gib(pinning.tried_bytes)} tried" if pinning else "untried",
        )
    else:
        yield "GPU", "none in use, so there is no link to time and nothing to pin"
    yield "CPU", f"{cores.name}, {cores.physical} cores, {machine.cpu_threads} threads, {cores.isa} kernels"
    yield "", f"{rates.cpu_bytes_per_s / 1e9:.1f} GB/s through 4-bit experts"
    yield "RAM", f"{gib(machine.host_bytes)} usable, read at {rates.dram_bytes_per_s / 1e9:.1f} GB/s"
