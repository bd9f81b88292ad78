"""The ring: a few pinned slots, through which decode fetches the experts of layers that the driver would not pin.

The mailbox's worker copies a layer's fetches into the slots, and the fetch kernel reads them there. A layer waits for
its fetch before the next one starts, so each layer begins again at the first slot.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from stoker.formats import ExpertLayout
from stoker.hardware.device import Device
from stoker.hardware.memory import host_bytes
from stoker.kernels.interface import Kernels

_RING_BYTES = 64 << 20  # unless one token's experts take more


def ring_bytes(layouts: Sequence[ExpertLayout], experts: int, top_k: int) -> int:
    slot_bytes = max(layout.record_bytes for layout in layouts)
    return slot_bytes * min(experts, max(top_k, _RING_BYTES // slot_bytes))


class PinnedRing:
    """The slots, and the pinned table in which the worker notes the address of each expert that it has copied."""

    def __init__(self, kernels: Kernels, device: Device, nbytes: int, slot_bytes: int, experts: int) -> None:
        self.slots, self.slot_bytes = nbytes // slot_bytes, slot_bytes
        self.memory = host_bytes(nbytes, device)
        self.first_address = kernels.address_of(self.memory)
        # Every entry is always some slot's address, so a fetch is safe during calibration and after a failure.
        self.addresses = host_bytes(8 * experts, device).view(torch.int64)
        self.addresses.copy_(self.first_address + torch.arange(experts) % self.slots * slot_bytes)

    def slot_of(self, expert: int) -> Tensor:
        """The memory from which a fetch of this expert would read now."""
        return self.memory[int(self.addresses[expert]) - self.first_address :][: self.slot_bytes]
