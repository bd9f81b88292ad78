"""The GPU's side of a layer: copies into the expert cache over the PCIe link, and the launches that wait for them."""

from dataclasses import replace

import torch
from torch import Tensor

from stoker.experts.cache import ExpertCache
from stoker.experts.clock import MissClock
from stoker.experts.schedule import DeviceExperts
from stoker.hardware.device import SideStream
from stoker.kernels.ops import Routed
from stoker.kernels.placement import Demand, Placement


class DevicePath:
    """The operations that take a layer's experts through the cache. The caller decides their order.

    All copies go on the one `link` stream, so two writes to a slot arrive in the order in which they were decided.
    """

    def __init__(self, cache: ExpertCache, link: SideStream, clock: MissClock, may_wait: bool) -> None:
        """`may_wait` allows a fetch to block the host, so that the driver can copy a layer that is not pinned."""
        self._cache, self._link, self._clock, self._may_wait = cache, link, clock, may_wait
        self._prefetched: dict[int, torch.Event | None] = {}  # by layer, the event after its prefetch

    def capacity(self, layer: int) -> int:
        """The most experts of this layer that one `assign` can give slots to."""
        return self._cache.slots_for(layer)

    def assign(self, routed: Routed, demand: Demand) -> Placement:
        """Splits the routes into hits, fetches and the CPU's share."""
        return self._cache.assign(demand)

    def fetch(self, layer: int, placement: Placement) -> torch.Event | None:
        """Starts copying the layer's misses, and returns the event that marks their arrival."""
        clock = None if self._link.overlaps else self._clock  # without a GPU, the layer waits for the copy right here
        with self._link.branch():
            if clock:
                clock.start(layer, placement)
            if self._may_wait and layer >= self._cache.bank.pinned_layers:
                self._cache.fetch_unpinned(layer, placement)
            else:
                self._cache.fetch(layer, placement)
            fetched = self._link.record_event()
            if clock:
                clock.stop(layer, placement)
        return fetched

    def prefetch(self, layer: int, placement: Placement) -> None:
        """Starts copying experts for a layer that has not run yet. Its `run_hits` will wait for them."""
        with self._link.branch():
            self._cache.fetch(layer, placement)
            self._prefetched[layer] = self._link.record_event()

    def run_hits(
        self, layer: int, routed: Routed, placement: Placement, experts: DeviceExperts, outputs: Tensor
    ) -> Routed:
        """Runs the experts that are cached or prefetched, and returns the routes that remain for `run_fetched`.

        A kernel that cannot skip routes runs only once, so for such a kernel all the routes remain.
        """
        self._link.wait_for(self._prefetched.pop(layer, None))
        if not experts.skips_inactive:
            return routed
        experts(replace(routed, routes=placement.hits), self._cache.slots, outputs)
        return replace(routed, routes=placement.fetched)

    def run_fetched(
        self, routed: Routed, placement: Placement, fetched: torch.Event | None, experts: DeviceExperts, outputs: Tensor
    ) -> None:
        """Runs the remaining routes once the event that `fetch` returned has passed."""
        self._link.wait_for(fetched)
        if (share := placement.device_share) is not None:
            routed = replace(routed, share=share)
        experts(routed, self._cache.slots, outputs)

    def finish_layer(self, layer: int, placement: Placement, promotes: bool) -> None:
        """Stops the clock and copies part of a promoted expert, on the link's stream so that no layer waits for it."""
        if promotes or self._clock.weight:
            with self._link.branch():
                self._clock.stop(layer, placement)
                if promotes:
                    self._cache.promote(placement)

    def join(self) -> None:
        """Ends a step by waiting for all copies, since a promoted expert counts as a hit from the next step on."""
        self._link.join()
        self._prefetched.clear()
