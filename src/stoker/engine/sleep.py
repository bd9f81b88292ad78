"""Gives a rank's large GPU allocations back to the driver while the engine sleeps, and keeps their contents in RAM.

Each allocation is resized in place, to nothing and back, so every tensor that views it stays valid. Only its address
changes, which is why graphs must be captured again. The scheduler notices nothing, and keeps its prefix cache.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from stoker.engine.cache_resizer import CacheResizer
from stoker.errors import StokerError
from stoker.hardware.device import Device
from stoker.hardware.machine import free_host_bytes
from stoker.hardware.memory import host_bytes
from stoker.planning.budget import gib

_SPARE_HOST_BYTES = 512 << 20  # that the copies must leave free


@dataclass
class ReleasableMemory:
    device: Device
    resizer: CacheResizer
    dense: Tensor  # the allocation of the dense weights
    ranks: int  # which all copy to the same RAM
    _copies: list[tuple[Tensor, Tensor]] | None = field(default=None, init=False)  # while released: on device and host

    @property
    def can_release(self) -> bool:
        """Without a GPU, the allocations are mappings of RAM, which torch cannot resize."""
        return self.resizer.arena.memory.untyped_storage().resizable()

    def release(self) -> None:
        """Raises, and changes nothing, if RAM cannot hold the copies. Cached experts are not copied."""
        if self._copies is not None:
            return
        kept = self.dense, self.resizer.all_but_slots()
        sizes = [len(part) for part in kept]
        if (needed := sum(sizes) * self.ranks + _SPARE_HOST_BYTES) > (free := free_host_bytes()):
            raise StokerError(
                f"Sleeping needs {gib(needed)} of RAM for the weights and the context that are on the GPU, and "
                f"{gib(free)} is free. Close other programs, or lower --kv-host-memory."
            )
        self.device.synchronize()
        copies = host_bytes(sum(sizes)).split(sizes)
        self._copies = [(part, copy.copy_(part)) for part, copy in zip(kept, copies, strict=True)]
        self.resizer.shrink_for_sleep()
        self._resize(is_empty=True)
        self.device.release_matmul_workspace()
        self.device.release_unused()

    def restore(self) -> None:
        """Raises, and changes nothing, if the GPU has no room. The expert cache comes back empty, at its smallest."""
        if self._copies is None:
            return
        needed = sum(map(len, self._allocations)) + self.resizer.working_bytes
        if needed > (free := self.device.free_bytes()):
            raise StokerError(
                f"The model cannot wake, since it needs {gib(needed)} of GPU memory and {gib(free)} is free. "
                "Close the program that holds the rest, and try again."
            )
        try:
            self._resize(is_empty=False)
        except torch.OutOfMemoryError:  # another program has been quicker
            self._resize(is_empty=True)
            self.device.release_unused()
            raise
        for part, copy in self._copies:
            part.copy_(copy)
        self._copies = None
        self.resizer.clear_cache()

    @property
    def _allocations(self) -> list[Tensor]:
        return [self.dense, self.resizer.arena.memory]

    def _resize(self, is_empty: bool) -> None:
        self.device.synchronize()
        for allocation in self._allocations:
            allocation.untyped_storage().resize_(0 if is_empty else len(allocation))
