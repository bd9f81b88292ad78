"""This machine's measured speeds for one kind of expert, and the rule for splitting misses that follows from them."""

from dataclasses import dataclass

from stoker.kernels.placement import SplitRule

_AFTER_FETCH_SECONDS = 11e-6  # two more launches follow a fetch, which favours the CPU by that much
_TICKS_PER_SECOND = 10**7
_MAX_TICKS = 2**31 - 1


@dataclass(frozen=True)
class Calibration:
    """Measured rates and costs. A figure is 0 if the backend does not use that part of the machine.

    For `hybrid`, the PCIe link and the CPU are timed while both are running.
    """

    expert_bytes: int  # of the model's commonest record, which the CPU's costs are for
    gpu_bytes_per_s: float = 0.0
    gpu_flops: float = 0.0  # of our own GEMM, in BF16
    link_bytes_per_s: float = 0.0
    dram_bytes_per_s: float = 0.0  # a plain read by the expert threads
    cpu_start_seconds: float = 0.0  # paid once for each post to the CPU
    cpu_expert_seconds: float = 0.0  # each expert then costs max(cpu_expert_seconds, tokens * cpu_token_seconds)
    cpu_token_seconds: float = 0.0

    @property
    def link_seconds(self) -> float:
        """The time to fetch one expert."""
        return self.expert_bytes / self.link_bytes_per_s

    @property
    def cpu_bytes_per_s(self) -> float:
        """The rate at which the CPU's expert kernels read weights, leaving out the start cost."""
        return self.expert_bytes / self.cpu_expert_seconds


def split_rule(calibration: Calibration | None) -> SplitRule:
    """The rule for `hybrid`. Without a calibration the CPU stands in for a GPU, and a fetch costs as much as a run."""
    if calibration is None:
        return SplitRule(link_cost=1, cpu_cost=1, shares=True)
    return SplitRule(
        link_cost=ticks(calibration.link_seconds),
        cpu_cost=ticks(calibration.cpu_expert_seconds),
        cpu_token_cost=ticks(calibration.cpu_token_seconds),
        cpu_start_cost=ticks(calibration.cpu_start_seconds - _AFTER_FETCH_SECONDS),
        shares=True,
    )


def ticks(seconds: float) -> int:
    """Converts a time to the unit of a rule's costs."""
    return min(max(1, round(seconds * _TICKS_PER_SECOND)), _MAX_TICKS)
