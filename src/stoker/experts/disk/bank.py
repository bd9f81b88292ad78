"""The RAM cache's slots, which take the bank's place when not all experts fit. `reads.py` fills them."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from stoker.experts.bank import ExpertBank
from stoker.experts.ring import PinnedRing
from stoker.experts.slots import fitting_slots
from stoker.formats import ExpertLayout
from stoker.hardware.device import Device
from stoker.hardware.memory import host_bytes
from stoker.kernels.interface import Kernels


def ram_cache_bytes(classes: Mapping[int, int]) -> int:
    """The size of the slots, plus one record of zeros that stands in for every expert after a failed read."""
    return sum(size * count for size, count in classes.items()) + max(classes)


class DiskBank(ExpertBank):
    """A bank with fewer slots than experts. `record` and `addresses` are right only for experts that are staged.

    `records` maps experts to slots round-robin, whatever those hold. It serves only to calibrate the machine.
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
        ring: PinnedRing | None = None,
    ) -> None:
        """`classes` comes from `slot_classes`, and `memory` is `ram_cache_bytes(classes)` of zeros."""
        super().__init__(layouts, experts, memory, pinned_layers=len(layouts) * is_pinned, ring=ring)
        sizes = (size for size, count in classes.items() for _ in range(count))
        *self.slot_offsets, self.blank_offset = accumulate(sizes, initial=0)
        self.fitting = [fitting_slots(classes, layout.record_bytes) for layout in layouts]
        self.first_address = kernels.address_of(memory) if is_pinned else 0
        round_robin = torch.arange(len(layouts) * experts).view(-1, experts) % torch.tensor(self.fitting)[:, None]
        self.records.offsets.copy_(torch.tensor(self.slot_offsets)[round_robin])
        # Each staged expert's address. The host writes this table, and the fetch kernel reads it from pinned memory.
        self.staged = (
            host_bytes(8 * round_robin.numel(), device if is_pinned else None).view(torch.int64).view_as(round_robin)
        )
        self.staged.copy_(self.first_address + self.records.offsets)

    @property
    def most_staged(self) -> int:
        """The most experts that can be staged at once: half of the slots. The CPU's share needs the other half."""
        return min(self.fitting) // 2

    def addresses(self, kernels: Kernels, device: torch.device) -> Tensor:
        return self.staged

    def record(self, layer: int, expert: int) -> Tensor:
        start = int(self.staged[layer, expert]) - self.first_address
        return self.records.memory[start : start + self.layouts[layer].record_bytes]

    def slot(self, layer: int, slot: int) -> Tensor:
        return self.records.memory[self.slot_offsets[slot] :][: self.layouts[layer].record_bytes]
