"""What this machine was measured to do with one kind of expert, and the split of misses that follows from it."""

from dataclasses import dataclass

from stoker.kernels.placement import SplitRule

_AFTER_FETCH_SECONDS = 11e-6  # two more launches follow a fetch, which favours the CPU by that much
_TICKS_PER_SECOND = 10**7
_MAX_TICKS = 2**31 - 1


@dataclass(frozen=True)
class Calibration:
    """A figure is 0 if the backend does not use that part. In `hybrid`, the link and the CPU were timed together."""

    expert_bytes: int  # of the model's commonest record, which the CPU's costs are for
    gpu_bytes_per_s: float = 0.0
    gpu_flops: float = 0.0  # of our own GEMM, in BF16
    link_bytes_per_s: float = 0.0
    dram_bytes_per_s: float = 0.0  # a plain read by the expert threads
    cpu_start_seconds: float = 0.0  # once for each post
    cpu_expert_seconds: float = 0.0  # then, for each expert, the larger of this
    cpu_token_seconds: float = 0.0  # and this times its tokens

    @property
    def link_seconds(self) -> float:
        """For one expert."""
        return self.expert_bytes / self.link_bytes_per_s

    @property
    def cpu_bytes_per_s(self) -> float:
        """Through the expert kernels, once they have started."""
        return self.expert_bytes / self.cpu_expert_seconds


def split_rule(calibration: Calibration | None) -> SplitRule:
    """For `hybrid`. None is for the CPU in a GPU's place: its "link" is a copy by the same cores."""
    if calibration is None:
        return SplitRule(link_cost=1, cpu_cost=1, shares=True)
    return SplitRule(
        link_cost=_ticks(calibration.link_seconds),
        cpu_cost=_ticks(calibration.cpu_expert_seconds),
        cpu_token_cost=_ticks(calibration.cpu_token_seconds),
        cpu_start_cost=_ticks(calibration.cpu_start_seconds - _AFTER_FETCH_SECONDS),
        shares=True,
    )


def _ticks(seconds: float) -> int:
    return min(max(1, round(seconds * _TICKS_PER_SECOND)), _MAX_TICKS)
