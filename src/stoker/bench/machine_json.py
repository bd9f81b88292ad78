"""A `MachineReport` as the JSON object that `stoker doctor --json` prints."""

from dataclasses import asdict
from typing import Any

from stoker.bench.findings import findings_of
from stoker.bench.machine_report import MachineReport
from stoker.kernels.check.record import Record


def as_object(report: MachineReport) -> dict[str, Any]:
    machine, rates = report.machine, report.rates
    return {
        "torch": report.torch,
        "device": machine.name,
        "cards": [asdict(card) for card in report.cards],
        "gpu": machine.gpu and {"total_bytes": machine.gpu.total_bytes, "free_bytes": machine.gpu.free_bytes},
        "cpu": asdict(report.cores) | {"threads": machine.cpu_threads},
        "host_bytes": machine.host_bytes,
        "pinning": report.pinning and asdict(report.pinning),
        "kernel_checks": report.kernel_checks and check_counts(report.kernel_checks),
        "rates": {
            "gpu_gb_s": rates.gpu_bytes_per_s / 1e9 or None,
            "gpu_tflops": rates.gpu_flops / 1e12 or None,
            "link_gb_s": rates.link_bytes_per_s / 1e9 or None,
            "dram_gb_s": rates.dram_bytes_per_s / 1e9,
            "cpu_gb_s": rates.cpu_bytes_per_s / 1e9,
        },
        "findings": [asdict(finding) for finding in findings_of(report)],
    }


def check_counts(checks: Record) -> dict[str, int]:
    return {"passed": len(checks.passed), "replaced": len(checks.replaced), "failed": len(checks.failed)}
