"""Everything that runs a loaded model's experts, as start-up hands it to the engine."""

from dataclasses import dataclass

from stoker.experts.cache import ExpertCache
from stoker.experts.calibration.calibrated import Calibrated
from stoker.experts.disk.worker import DiskExperts
from stoker.experts.host import HostExperts
from stoker.experts.schedule import ExpertSchedule

# Timing the waits for misses takes two more launches in every layer, so only one decode step in this many is clocked.
# The clocked schedule multiplies its times by the same number, so the totals estimate the waits of all steps.
CLOCKED_ONE_IN = 8


@dataclass(frozen=True)
class Backend:
    """The schedules for decode and prefill, and the objects behind them that the engine has to look after."""

    decode: ExpertSchedule
    prefill: ExpertSchedule
    clocked_decode: ExpertSchedule | None = None  # `decode`, but it also times its waits for misses
    host: HostExperts | None = None  # the CPU threads that run experts, or stage them for a fetch
    has_graphs: bool = True  # whether a decode step can be captured in a CUDA graph
    calibrated: Calibrated | None = None  # None without a GPU
    cache: ExpertCache | None = None

    @property
    def has_prompt_graphs(self) -> bool:
        """Whether prefill can be captured. It cannot if the host must wait for a disk, or copy unpinned experts."""
        if isinstance(self.host, DiskExperts):
            return False
        return self.cache is None or self.cache.bank.pinned_layers == len(self.cache.bank.layouts)
