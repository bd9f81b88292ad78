"""The one device allocation that holds expert slots and KV pages.

Kernels reach both through tables of offsets, so memory can pass from one use to the other by editing tables,
and captured graphs stay valid.
"""

from stoker.hardware.device import Device
from stoker.hardware.memory import device_bytes

ALIGNMENT = 256


class Arena:
    def __init__(self, device: Device, nbytes: int) -> None:
        self.memory = device_bytes(nbytes, device)
        self._used = 0

    def take(self, count: int, block_bytes: int) -> range:
        """Allocates `count` blocks for good, and returns their offsets."""
        offsets = range(self._used, self._used + count * block_bytes, block_bytes)
        assert block_bytes % ALIGNMENT == 0 and offsets.stop <= len(self.memory), "the plan and the arena disagree"
        self._used = offsets.stop
        return offsets
