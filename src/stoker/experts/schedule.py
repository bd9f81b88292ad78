"""The boundary between an MoE layer and whatever runs its experts, and the two schedules that need no cache."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from stoker.experts.bank import ExpertBank
from stoker.experts.host import HostExperts
from stoker.kernels.ops import Kernels, Routed, Slots


@dataclass(frozen=True)
class DeviceExperts:
    """The layer's one callback. It runs routes that have been rewritten to slots, writing `out`, [T, K, H].

    Formats and kernels are the layer's business; a schedule knows only whether the kernel can skip slot -1,
    and whether it honours `Routed.share`.
    """

    run: Callable[[Routed, Slots, Tensor], None]
    skips_inactive: bool = True
    runs_slices: bool = False
    shared: Callable[[], None] = lambda: None  # adds a shared expert to the residual, while misses are on their way
    guess: Callable[[], Tensor] | None = None  # the next layer's routes, were the residual to stay as it is

    def __call__(self, routed: Routed, slots: Slots, out: Tensor) -> None:
        """Either way, the rows of routes that are -1 keep what they held."""
        if self.skips_inactive:
            self.run(routed, slots, out)
            return
        active, rows = routed.routes >= 0, torch.empty_like(out)
        self.run(replace(routed, routes=routed.routes * active, weights=routed.weights * active), slots, rows)
        torch.where(active[..., None], rows, out, out=out)


class ExpertSchedule(Protocol):
    def run(self, layer: int, routed: Routed, experts: DeviceExperts, residual: Tensor, scale: float) -> None:
        """Adds scale * the experts' weighted sum to `residual`. It may overwrite `routed.routes`."""

    def end_step(self) -> None:
        """Called after the last layer, inside the step's graph."""

    def abandon_step(self) -> None:
        """Called instead, if the step broke off part of the way."""


def new_rows(routed: Routed) -> Tensor:
    return routed.x.new_empty(*routed.routes.shape, routed.x.shape[1])


@dataclass(frozen=True)
class ResidentSchedule:
    """The whole bank is in the device's memory, so an expert's id is its slot."""

    kernels: Kernels
    bank: ExpertBank

    def run(self, layer: int, routed: Routed, experts: DeviceExperts, residual: Tensor, scale: float) -> None:
        rows = new_rows(routed)
        experts.shared()
        experts(routed, self.bank.layer(layer), rows)
        self.kernels.combine(rows, routed.routes, None, residual, scale)

    def end_step(self) -> None:
        pass

    def abandon_step(self) -> None:
        pass


@dataclass(frozen=True)
class HostSchedule:
    """The device holds no expert: every route goes to the CPU."""

    kernels: Kernels
    host: HostExperts
    nowhere: Tensor  # [most tokens, K] of -1: the routes that the device runs

    def run(self, layer: int, routed: Routed, experts: DeviceExperts, residual: Tensor, scale: float) -> None:
        self.kernels.post(self.host.mailbox, layer, routed, None)
        experts.shared()
        host = self.host.mailbox, routed.routes
        self.kernels.combine(new_rows(routed), self.nowhere[: len(residual)], host, residual, scale)

    def end_step(self) -> None:
        pass

    def abandon_step(self) -> None:
        self.kernels.await_answer(self.host.mailbox)
