"""The ring: a few pinned slots, through which decode fetches the experts of layers that the driver would not pin.

The mailbox's worker copies a layer's fetches into the slots, and the fetch kernel reads them there. A layer waits for
its fetch before the next one starts, so each layer begins again at the first slot.
"""

from collections.abc import Sequence

import torch

from stoker.formats import ExpertLayout
from stoker.hardware.device import Device
from stoker.hardware.memory import host_bytes
from stoker.kernels.interface import Kernels

_RING_BYTES = 64 << 20  # unless one token's experts take more


def ring_bytes(layouts: Sequence[ExpertLayout], experts: int, top_k: int) -> int:
    slot_bytes = max(layout.record_bytes for layout in layouts)
    return slot_bytes * min(experts, max(top_k, _RING_BYTES // slot_bytes))


class PinnedRing:
    """The slots, and their addresses as the GPU sees them."""

    def __init__(self, kernels: Kernels, device: Device, nbytes: int, slot_bytes: int, experts: int) -> None:
        self.slots, self.slot_bytes = nbytes // slot_bytes, slot_bytes
        self.memory = host_bytes(nbytes, device)
        # Addresses wrap around after the last slot, since calibration fetches more experts than the ring holds.
        offsets = torch.arange(experts, device=device.torch) % self.slots * slot_bytes
        self.addresses = kernels.address_of(self.memory) + offsets
