"""The interface between an MoE layer and whatever runs its experts, and the two schedules that need no cache."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from stoker.experts.bank import ExpertBank
from stoker.experts.host import HostExperts
from stoker.hardware.device import Device, SideStream
from stoker.kernels.interface import Kernels
from stoker.kernels.ops import Routed, Slots


@dataclass(frozen=True)
class NextRouter:
    """Predicts the next layer's routes from this layer's hidden state, for router prefetch."""

    predict: Callable[[], Tensor]  # it reads the hidden state, so it must end before the experts' sum is added to that
    is_blind: bool = False  # a trace will replace the router's choice, so nothing that it predicts may be copied


@dataclass(frozen=True)
class DeviceExperts:
    """The callbacks that an MoE layer gives its schedule.

    Weight formats and kernels are the layer's business. A schedule knows only the two flags below.
    """

    run: Callable[[Routed, Slots, Tensor], None]  # runs routes that name slots, and writes their outputs, [T, K, H]
    skips_inactive: bool = True  # whether `run` accepts a route of -1
    runs_slices: bool = False  # whether `run` honours `Routed.share`, and so can run a part of an expert
    shared: Callable[[], None] = lambda: None  # work that needs no routed expert, such as a shared expert
    next_router: NextRouter | None = None

    def __call__(self, routed: Routed, slots: Slots, out: Tensor) -> None:
        """Runs the routes, and leaves `out` unchanged where a route is -1.

        A kernel that cannot skip such routes gets slot 0 and a weight of 0 for them.
        """
        if self.skips_inactive:
            self.run(routed, slots, out)
            return
        active, outputs = routed.routes >= 0, torch.empty_like(out)
        self.run(replace(routed, routes=routed.routes * active, weights=routed.weights * active), slots, outputs)
        torch.where(active[..., None], outputs, out, out=out)


class ExpertSchedule(Protocol):
    """Decides where and when a layer's routed experts run."""

    def run(self, layer: int, routed: Routed, experts: DeviceExperts, residual: Tensor, scale: float) -> None:
        """Adds scale * the experts' weighted sum to `residual`. It may overwrite `routed.routes`."""

    def end_step(self) -> None:
        """Finishes a step. The caller calls it after the last layer, inside the step's graph."""

    def abandon_step(self) -> None:
        """Cleans up after a step that failed part of the way through. The caller calls it in place of `end_step`."""


def empty_outputs(routed: Routed) -> Tensor:
    """Allocates an output vector for each route: [T, K, H]."""
    return routed.x.new_empty(*routed.routes.shape, routed.x.shape[1])


@dataclass(frozen=True)
class ResidentSchedule:
    """Runs experts where the whole bank is in the device's memory, so that an expert's id is its slot."""

    kernels: Kernels
    bank: ExpertBank
    aside: SideStream = field(default_factory=SideStream)  # in decode, the shared expert runs on it beside the others

    def run(self, layer: int, routed: Routed, experts: DeviceExperts, residual: Tensor, scale: float) -> None:
        outputs = empty_outputs(routed)
        with self.aside.branch():
            experts.shared()
        experts(routed, self.bank.layer(layer), outputs)
        self.aside.join()
        self.kernels.combine(outputs, routed.routes, None, residual, scale)

    def end_step(self) -> None:
        pass

    def abandon_step(self) -> None:
        pass


class HostSchedule:
    """Runs every routed expert on the CPU's threads, for a device that holds none."""

    def __init__(self, kernels: Kernels, host: HostExperts, device: Device) -> None:
        self._kernels, self._host = kernels, host
        self._no_routes = torch.full_like(host.mailbox.routes, -1, device=device.torch)  # the device's share

    def run(self, layer: int, routed: Routed, experts: DeviceExperts, residual: Tensor, scale: float) -> None:
        self._kernels.post(self._host.mailbox, layer, routed, None)
        experts.shared()
        from_cpu = self._host.mailbox, routed.routes
        self._kernels.combine(empty_outputs(routed), self._no_routes[: len(residual)], from_cpu, residual, scale)

    def end_step(self) -> None:
        pass

    def abandon_step(self) -> None:
        self._kernels.await_answer(self._host.mailbox)
