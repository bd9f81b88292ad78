"""Slots in RAM for some of the experts, where there is no room for all. `disk.py` fills them."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from stoker.experts.bank import ExpertBank
from stoker.experts.slots import fitting_slots
from stoker.formats import ExpertLayout
from stoker.hardware.device import Device
from stoker.hardware.memory import host_bytes
from stoker.kernels.interface import Kernels


def ram_cache_bytes(classes: Mapping[int, int]) -> int:
    """The slots, and then one record that stays zero."""
    return sum(size * count for size, count in classes.items()) + max(classes)


class DiskBank(ExpertBank):
    """`record` and `addresses` hold for an expert while it is staged.

    `records` deals the slots out to the experts in turn, whatever they hold. That is enough to time a machine by.
    """

    def __init__(
        self,
        kernels: Kernels,
        device: Device,
        layouts: Sequence[ExpertLayout],
        experts: int,
        classes: Mapping[int, int],
        memory: Tensor,
        is_pinned: bool,
    ) -> None:
        """`classes` are the `slot_classes` in `memory`, which is `ram_cache_bytes` of zeros."""
        super().__init__(layouts, experts, memory, pinned_layers=len(layouts) * is_pinned)
        sizes = (size for size, count in classes.items() for _ in range(count))
        *self.slot_offsets, self.blank_offset = accumulate(sizes, initial=0)
        self.fitting = [fitting_slots(classes, layout.record_bytes) for layout in layouts]
        self.first_address = kernels.address_of(memory) if is_pinned else 0
        turns = torch.arange(len(layouts) * experts).view(-1, experts) % torch.tensor(self.fitting)[:, None]
        self.records.offsets.copy_(torch.tensor(self.slot_offsets)[turns])
        # The host writes it, and the device's copies read it where it is.
        self.staged = host_bytes(8 * turns.numel(), device if is_pinned else None).view(torch.int64).view_as(turns)
        self.staged.copy_(self.first_address + self.records.offsets)

    @property
    def most_staged(self) -> int:
        """At once. The other half of the slots is for the CPU's share of the same layer."""
        return min(self.fitting) // 2

    def addresses(self, kernels: Kernels, device: torch.device) -> Tensor:
        return self.staged

    def record(self, layer: int, expert: int) -> Tensor:
        start = int(self.staged[layer, expert]) - self.first_address
        return self.records.memory[start : start + self.layouts[layer].record_bytes]

    def slot(self, layer: int, slot: int) -> Tensor:
        return self.records.memory[self.slot_offsets[slot] :][: self.layouts[layer].record_bytes]
