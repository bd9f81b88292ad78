"""`stoker doctor`: checks the machine, and says what holds speed back."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table

from stoker.errors import StokerError
from stoker.options import Options

if TYPE_CHECKING:
    from stoker.bench.machine_report import MachineReport
    from stoker.kernels.check.record import Record


def doctor(
    device: Annotated[str, typer.Option(help="One of auto, cuda, xpu, cpu.")] = "auto",
    pinning: Annotated[
        bool,
        typer.Option(
            "--pinning", help="Find how much RAM the driver pins. That briefly takes two thirds of what is free."
        ),
    ] = False,
    report: Annotated[
        bool,
        typer.Option("--report", help="Also run a short benchmark, and write a file to attach to a bug report."),
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead of a table.")] = False,
) -> None:
    """Check the driver, the link, the cores and memory, and say what holds speed back. It needs no model."""
    device = Options(device=device).device
    from stoker.bench.machine_json import as_object
    from stoker.bench.machine_report import inspect_machine

    if report:
        _write_bug_report(device, pinning, as_json)
    elif as_json:
        print(json.dumps(as_object(inspect_machine(device, pinning))), flush=True)
    else:
        _print_report(inspect_machine(device, pinning))


def _write_bug_report(device: str, tries_pinning: bool, is_printed: bool) -> None:
    from stoker.bench.bug_report import gather_report

    typer.echo("Measuring this machine. On a GPU, compiling the kernels can take a few minutes.", err=True)
    sections = gather_report(device, tries_pinning)
    path = Path(time.strftime("stoker-report-%Y%m%d-%H%M%S.json"))
    if is_printed:
        print(json.dumps(sections), flush=True)
    try:
        path.write_text(json.dumps(sections, indent=2) + "\n")
    except OSError as error:
        raise StokerError(f"Cannot write {path} in this folder: {error.strerror}. Run this from another.") from None
    for name, section in sections.items():
        if section and "error" in section:
            typer.echo(f"The section '{name}' holds an error: {section['error']}", err=True)
    typer.echo(f"Wrote {path}. It holds no prompt, user name, host name or path.", err=is_printed)


def _describe_checks(checks: "Record | None") -> str:
    from stoker.bench.machine_json import check_counts

    if not checks or not (checks.passed or checks.failed):
        return "not checked yet with this driver and version; a model's first start compares them with their references"
    return "{passed} variants matched their references, {failed} failed, {replaced} tiles replaced".format(
        **check_counts(checks)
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
        if pinning:
            yield "Pinning", f"{gib(pinning.pinned_bytes)} of the {gib(pinning.tried_bytes)} tried"
        elif report.vendor != "intel":
            yield "Pinning", "untried; --pinning finds the driver's limit"
    else:
        yield "GPU", "none in use, so there is no link to time and nothing to pin"
    yield "CPU", f"{cores.name}, {cores.physical} cores, {machine.cpu_threads} threads, {cores.isa} kernels"
    if machine.all_core_threads > machine.cpu_threads:
        yield "", f"a model's first start also tries {machine.all_core_threads} threads, with the efficiency cores"
    yield "", f"{rates.cpu_bytes_per_s / 1e9:.1f} GB/s through 4-bit experts"
    yield "RAM", f"{gib(machine.host_bytes)} usable, read at {rates.dram_bytes_per_s / 1e9:.1f} GB/s"
