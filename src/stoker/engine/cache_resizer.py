"""Where the expert cache's slots lie, which changes while the engine serves.

    in the arena    enough for one layer, which the schedules count on
    in annexes      the rest of the plan's, each an allocation that a lower budget gives back to the driver
    in the KV pool  spare ones, in the blocks of pages that no context needs

Kernels add a slot's offset to the arena's address, so an annex's slots are simply far away. Graphs hold throughout.
"""

from collections.abc import Set
from dataclasses import dataclass, replace
from itertools import accumulate

from torch import Tensor

from stoker.errors import StokerError
from stoker.experts.cache import ExpertCache
from stoker.hardware.arena import Arena
from stoker.hardware.device import Device
from stoker.hardware.memory import device_bytes
from stoker.planning.budget import Budget, gib
from stoker.planning.plan import Plan
from stoker.planning.sizes import ModelSizes
from stoker.state.layout import pages_for
from stoker.state.lending import block_pages, lendable_blocks

_ANNEXES = 16  # torch rounds each up to 2 MiB
_SCRATCH_BYTES = 1 << 30


@dataclass
class Occupancy:
    """Any thread may read it, and it holds none of the memory."""

    budget: Budget  # the device's, as it is now
    slots: int  # spare ones included


class CacheResizer:
    def __init__(self, plan: Plan, sizes: ModelSizes, device: Device) -> None:
        """The pool must be the first to take from `arena`."""
        self._plan, self._sizes, self._device = plan, sizes, device
        self._budget = plan.gpu or plan.host
        self.occupancy = Occupancy(self._budget, plan.expert_slots)
        own = [size for size, count in plan.slot_classes.items() for _ in range(count)] if plan.has_cache else []
        fixed = sizes.experts_per_layer if device.reaches_any_address else len(own)
        self._fixed_sizes, rest = own[:fixed], own[fixed:]
        each = max(1, -(-len(rest) // _ANNEXES))
        self._annex_sizes = [rest[first : first + each] for first in range(0, len(rest), each)]
        self.arena = Arena(device, plan.arena_bytes - sum(rest))
        self._fixed: list[int] = []
        self._annexes: list[Tensor] = []
        self._lent: Set[int] = frozenset()
        self._cache: ExpertCache | None = None

    @property
    def classes(self) -> dict[int, int]:
        """Spare slots are of the largest size."""
        largest = max(self._plan.slot_classes)
        return {**self._plan.slot_classes, largest: self._plan.slot_classes[largest] + self._plan.spare_slots}

    def take_slots(self) -> list[int | None]:
        """What the cache starts with, and never loses."""
        self._fixed = [self.arena.take(1, size).start for size in self._fixed_sizes]
        return self._offsets()

    def scratch(self) -> Tensor:
        """To measure the device on, before `furnish`."""
        nbytes = min(sum(map(sum, self._annex_sizes)), _SCRATCH_BYTES) * self._device.is_gpu
        return device_bytes(nbytes, self._device) if nbytes > len(self.arena.memory) else self.arena.memory

    def furnish(self, cache: ExpertCache) -> None:
        self._cache = cache
        self._device.release_unused()
        self._set_annexes(len(self._annex_sizes))

    def lend(self, blocks: Set[int]) -> None:
        """In order with the steps, and without waiting for any."""
        self._lent = blocks
        if self._plan.spare_slots:
            self._move()

    def set_budget(self, nbytes: int) -> None:
        """It waits for the device. A larger budget gets as much as is free, up to the plan's."""
        if not self._cache:
            raise StokerError(
                f"The {self._plan.backend} backend has no cache to shrink. Start with --moe-backend hybrid."
            )
        annex_bytes = list(map(sum, self._annex_sizes))
        needs = list(accumulate(annex_bytes, initial=self._budget.used_bytes - sum(annex_bytes)))  # by their number
        if nbytes < needs[0]:
            least = gib(needs[0] + 2**30 // 200)  # rounded up, so that it can be given as it stands
            raise StokerError(
                f"The budget cannot be less than {least}, which all but the cache's larger part needs. "
                "For less, start with a smaller --num-tokens."
            )
        self._device.synchronize()
        most = nbytes
        if self._device.is_gpu:  # asking what is free also frees the activations' block
            free = self._device.free_bytes() - self._budget.parts["working memory"]
            most = min(nbytes, needs[len(self._annexes)] + max(0, free))
        self._set_annexes(count := sum(need <= most for need in needs[1:]))
        self._device.release_unused()
        parts = {**self._budget.parts, "expert slots": self._budget.parts["expert slots"] - sum(annex_bytes[count:])}
        self.occupancy.budget = replace(self._budget, limit_bytes=min(nbytes, self._budget.limit_bytes), parts=parts)

    def _set_annexes(self, count: int) -> None:
        more = self._annex_sizes[len(self._annexes) : count]
        self._annexes = self._annexes[:count] + [device_bytes(sum(sizes), self._device) for sizes in more]
        self._move()

    def _move(self) -> None:
        assert self._cache
        self._cache.move(self._offsets(), self._annexes)
        self.occupancy.slots = self._cache.size

    def _offsets(self) -> list[int | None]:
        own: list[int | None] = [*self._fixed]
        for annex, sizes in zip(self._annexes, self._annex_sizes, strict=False):
            own += accumulate(sizes[:-1], initial=annex.data_ptr() - self.arena.memory.data_ptr())
        own += [None] * (self._plan.expert_slots - len(own))
        size, count = max(self._plan.slot_classes.items())
        pages = pages_for(self._plan.num_tokens)
        nbytes = block_pages(pages) * self._sizes.state.page_bytes
        spare = [  # the last blocks first, since they are the last to be taken back
            block * nbytes + index * size if block in self._lent else None
            for block in reversed(lendable_blocks(pages) if self._plan.spare_slots else [])
            for index in range(nbytes // size)
        ]
        return own[:count] + spare[: self._plan.spare_slots] + own[count:]
