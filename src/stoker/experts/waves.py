"""Runs a layer that may route to more experts than the cache holds, when there is no CPU to take the rest.

The expert ids are cut into ranges that each fit in the cache. Each range, or *wave*, is fetched and run before the next
one evicts it.
"""

from dataclasses import replace

import torch
from torch import Tensor

from stoker.experts.clock import MissClock
from stoker.experts.device_path import DevicePath
from stoker.experts.schedule import DeviceExperts
from stoker.kernels.ops import Routed
from stoker.kernels.placement import Demand


def needs_waves(device: DevicePath, demand: Demand) -> bool:
    """Goes by the most distinct experts that the step could use, since the host never sees the routes."""
    return min(demand.ids.numel(), len(demand.experts)) > device.capacity(demand.layer)


def run_in_waves(
    device: DevicePath, clock: MissClock, routed: Routed, demand: Demand, experts: DeviceExperts, outputs: Tensor
) -> None:
    """Fills `outputs` for every route. `routed.routes` keeps its expert ids, which each wave needs again."""
    layer, size = demand.layer, device.capacity(demand.layer)
    experts.shared()
    for first in demand.experts[::size]:
        wave = replace(demand, routes=torch.empty_like(routed.routes), experts=demand.experts[first:][:size])
        placement = device.assign(routed, wave)
        fetched = device.fetch(layer, placement)
        remaining = device.run_hits(layer, replace(routed, routes=wave.routes), placement, experts, outputs)
        clock.start(layer, placement)
        device.run_fetched(remaining, placement, fetched, experts, outputs)
        clock.stop(layer, placement)
