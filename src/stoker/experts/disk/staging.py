"""Staging: before the GPU can fetch an expert that is on disk, the expert has to be read into RAM."""

from dataclasses import replace

from stoker.experts.cache import ExpertCache
from stoker.experts.clock import MissClock
from stoker.experts.device_path import DevicePath
from stoker.experts.disk.worker import DiskExperts
from stoker.hardware.device import SideStream
from stoker.kernels.interface import Kernels
from stoker.kernels.ops import Routed
from stoker.kernels.placement import Demand, Placement, SplitRule


def rule_for_staging(rule: SplitRule, disk: DiskExperts) -> SplitRule:
    """Adapts `hybrid`'s rule: it fetches only whole experts, and no more than can be staged at once.

    Nothing is promoted from disk, so only fetches fill the cache. The rule therefore always fetches a layer's
    highest-ranked miss, however fast the CPU is.
    """
    max_fetches, start_cost = min(rule.max_fetches, disk.most_staged), max(rule.cpu_start_cost, rule.link_cost)
    return replace(rule, max_fetches=max_fetches, cpu_start_cost=start_cost, shares=False)


class StagedPath(DevicePath):
    """A `DevicePath` whose `assign` also waits until the experts that are to be fetched are in RAM.

    Staging thus ends before the CPU's share is posted. The two could not overlap, since they use the same mailbox and
    wait for the same disk.
    """

    def __init__(
        self,
        cache: ExpertCache,
        link: SideStream,
        clock: MissClock,
        may_wait: bool,
        kernels: Kernels,
        disk: DiskExperts,
        scored: bool,  # whether staging an expert counts as a use for the RAM cache's policy
    ) -> None:
        super().__init__(cache, link, clock, may_wait)
        self._kernels, self._disk, self._scored = kernels, disk, scored

    def capacity(self, layer: int) -> int:
        return min(self._cache.slots_for(layer), self._disk.most_staged)

    def assign(self, routed: Routed, demand: Demand) -> Placement:
        placement = self._cache.assign(demand)
        if demand.layer < self._cache.bank.pinned_layers or self._may_wait:  # otherwise nothing is fetched
            with self._clock.timing(demand.layer, placement):
                self._disk.stage(self._kernels, demand.layer, routed, placement, self._scored)
        return placement
