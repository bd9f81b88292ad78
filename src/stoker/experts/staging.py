"""Staging: the CPU first has to read an expert from disk, or copy it to pinned memory, before the GPU can fetch it."""

from dataclasses import replace

from stoker.experts.cache import ExpertCache
from stoker.experts.calibration.costs import Calibration, ticks
from stoker.experts.clock import MissClock
from stoker.experts.device_path import DevicePath
from stoker.experts.host import HostExperts
from stoker.hardware.device import SideStream
from stoker.kernels.interface import Kernels
from stoker.kernels.ops import Routed
from stoker.kernels.placement import Demand, Placement, SplitRule

# Both are assumed, not measured.
RING_COPY_SHARE = 2 / 3  # the CPU's threads copy into the ring at this share of the rate at which they read RAM
DRIVER_COPY_SHARE = 0.5  # the driver copies memory that is not pinned at this share of the link's rate


def rule_for_disk(rule: SplitRule, most_staged: int) -> SplitRule:
    """Adapts `hybrid`'s rule: it fetches only whole experts, and no more than can be staged at once.

    Nothing is promoted from disk, so only fetches fill the cache. The rule therefore always fetches a layer's
    highest-ranked miss, however fast the CPU is.
    """
    max_fetches, start_cost = min(rule.max_fetches, most_staged), max(rule.cpu_start_cost, rule.link_cost)
    return replace(rule, max_fetches=max_fetches, cpu_start_cost=start_cost, shares=False)


def rule_for_ring(rule: SplitRule, slots: int, calibration: Calibration | None) -> SplitRule:
    """Adapts decode's rule to a layer whose fetches are first copied to a ring of `slots`.

    Both the link and the CPU's share wait for those copies, so a fetch has to save more than one copy's time. Nothing
    is promoted through the ring, so a layer's highest-ranked miss is fetched even if that saves nothing.
    """
    if not rule.link_cost:  # `offload`, or a fixed cap
        return replace(rule, max_fetches=min(rule.max_fetches, slots))
    copy_cost = ticks(calibration.expert_bytes / (RING_COPY_SHARE * calibration.dram_bytes_per_s)) if calibration else 0
    max_fetches = min(rule.max_fetches, slots if copy_cost < rule.cpu_cost else 1)
    start_cost = max(rule.cpu_start_cost - copy_cost, rule.link_cost - rule.cpu_cost + 1)
    return replace(rule, max_fetches=max_fetches, cpu_start_cost=start_cost)


def rule_for_drivers_copy(rule: SplitRule) -> SplitRule:
    """Adapts prefill's rule to a layer whose fetches the driver copies from memory that is not pinned."""
    return replace(rule, link_cost=round(rule.link_cost / DRIVER_COPY_SHARE))


class StagedPath(DevicePath):
    """A `DevicePath` whose `assign` also waits until the experts that are to be fetched have been staged.

    Staging thus ends before the CPU's share is posted. The two could not overlap, since they use the same mailbox, the
    same threads and the same disk.
    """

    def __init__(
        self,
        cache: ExpertCache,
        link: SideStream,
        clock: MissClock,
        may_wait: bool,
        kernels: Kernels,
        stager: HostExperts,
        scored: bool,  # whether staging an expert counts as a use for the RAM cache's policy
    ) -> None:
        super().__init__(cache, link, clock, may_wait)
        self._kernels, self._stager, self._scored = kernels, stager, scored

    def capacity(self, layer: int) -> int:
        slots, bank = super().capacity(layer), self._cache.bank
        if bank.ring and self._uses_ring(layer):
            slots = min(slots, bank.ring.slots)
        return min(slots, bank.most_staged or slots)

    def assign(self, routed: Routed, demand: Demand) -> Placement:
        placement, layer = super().assign(routed, demand), demand.layer
        if (to_ring := self._uses_ring(layer)) or self._cache.bank.most_staged:
            with self._clock.timing(layer, placement):
                self._stager.stage(self._kernels, layer, routed, placement, self._scored, to_ring)
        return placement

    def _uses_ring(self, layer: int) -> bool:
        return layer >= self._cache.bank.pinned_layers and not self._may_wait
