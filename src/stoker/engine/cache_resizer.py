"""Decides where the expert cache's slots lie in GPU memory, which changes while the engine serves.

    in the arena     enough for one layer, which the schedules rely on
    in segments      the rest of the plan's slots. Each is an allocation that a lower budget or an image can free
    in the KV pool   spare slots, in the blocks of pages that no context needs at the moment

Kernels add a slot's offset to the arena's address, so a segment's slots are simply far away, and graphs stay valid.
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
from stoker.planning.plan import TOWER_PART, Plan
from stoker.planning.sizes import ModelSizes
from stoker.state.layout import pages_for
from stoker.state.lending import block_pages, lendable_blocks

_SEGMENTS = 16  # more would waste memory, since torch rounds each up to 2 MiB
_SCRATCH_BYTES = 1 << 30


@dataclass
class Occupancy:
    """The current budget and cache size. Any thread may read it, and it refers to no tensor."""

    budget: Budget
    slots: int  # spare ones included


class CacheResizer:
    def __init__(self, plan: Plan, sizes: ModelSizes, device: Device) -> None:
        """Allocates `arena`, from which the KV pool must be the first to take memory."""
        self._plan, self._sizes, self._device = plan, sizes, device
        self._budget = plan.gpu or plan.host
        self.occupancy = Occupancy(self._budget, plan.expert_slots)
        own = [size for size, count in plan.slot_classes.items() for _ in range(count)] if plan.has_cache else []
        in_arena = sizes.experts_per_layer if device.reaches_any_address else len(own)
        self._arena_slot_sizes, rest = own[:in_arena], own[in_arena:]
        per_segment = max(1, -(-len(rest) // _SEGMENTS))
        self._segment_slot_sizes = [rest[first : first + per_segment] for first in range(0, len(rest), per_segment)]
        self.arena = Arena(device, plan.arena_bytes - sum(rest))
        self._arena_offsets: list[int] = []
        self._segments: list[Tensor] = []
        self._lent_blocks: Set[int] = frozenset()
        self._cache: ExpertCache | None = None

    @property
    def classes(self) -> dict[int, int]:
        """The most slots that the cache can have of each size. Spare slots are of the largest size."""
        largest = max(self._plan.slot_classes)
        return {**self._plan.slot_classes, largest: self._plan.slot_classes[largest] + self._plan.spare_slots}

    @property
    def working_bytes(self) -> int:
        return self._budget.parts["working memory"]

    def take_slots(self) -> list[int | None]:
        """Takes the arena's slots, which the cache never loses, and returns the offsets that it starts with."""
        self._arena_offsets = [self.arena.take(1, size).start for size in self._arena_slot_sizes]
        return self._offsets()

    def scratch(self) -> Tensor:
        """Returns memory for calibration to overwrite. Call it before `attach`, whose segments need the same memory."""
        nbytes = min(sum(map(sum, self._segment_slot_sizes)), _SCRATCH_BYTES) * self._device.is_gpu
        return device_bytes(nbytes, self._device) if nbytes > len(self.arena.memory) else self.arena.memory

    def attach(self, cache: ExpertCache) -> None:
        """Allocates the segments and gives their slots to `cache`."""
        self._cache = cache
        self._device.release_unused()
        self._set_segments(len(self._segment_slot_sizes))

    def use_lent_blocks(self, blocks: Set[int]) -> None:
        """Moves the spare slots to these blocks of the KV pool. It is queued in order with the steps."""
        self._lent_blocks = blocks
        if self._plan.spare_slots:
            self._move_slots()

    def set_budget(self, nbytes: int) -> None:
        """Frees or allocates segments to fit `nbytes`, after waiting for the device.

        A larger budget gets as much memory as is free, up to what the plan had.
        """
        if self._plan.is_dense:
            raise StokerError("A dense model has no expert cache to shrink. Start with a smaller --num-tokens.")
        if not self._cache:
            raise StokerError(
                f"The {self._plan.backend} backend has no cache to shrink. Start with --moe-backend hybrid."
            )
        segment_bytes = list(map(sum, self._segment_slot_sizes))
        # The memory in use with no segment, with one, and so on.
        needs = list(accumulate(segment_bytes, initial=self._budget.used_bytes - sum(segment_bytes)))
        if nbytes < needs[0]:
            least = gib(needs[0] + 2**30 // 200)  # rounded up, so that the user can type it as it stands
            raise StokerError(
                f"The budget cannot be less than {least}, which all but the cache's larger part needs. "
                "For less, start with a smaller --num-tokens."
            )
        self._device.synchronize()
        available = nbytes
        if self._device.is_gpu:  # asking what is free also frees the block that is reserved for activations
            free = self._device.free_bytes() - self.working_bytes
            available = min(nbytes, needs[len(self._segments)] + max(0, free))
        self._resize_cache(sum(need <= available for need in needs[1:]), min(nbytes, self._budget.limit_bytes))
        self._device.release_unused()

    def make_room(self, nbytes: int) -> None:
        """Frees segments until the vision tower can take `nbytes` beyond the working memory. `grow_back` undoes it.

        The device must be idle. What the budget leaves unused is taken first, as far as it is free.
        """
        budget, held = self.occupancy.budget, [len(segment) for segment in self._segments]
        room = budget.spare_bytes + budget.parts.get(TOWER_PART, 0)
        if nbytes > room + sum(held):
            raise StokerError(
                f"The vision tower needs {gib(nbytes - room - sum(held))} more of the GPU than the budget can give. "
                "Raise the budget, or lower --image-max-tokens."
            )
        if self._device.is_gpu:
            room = min(room, self._device.free_bytes() - self.working_bytes)
        while held and room < nbytes:
            room += held.pop()
        if len(held) < len(self._segments):
            self._resize_cache(len(held), budget.limit_bytes)
        self._device.release_unused()

    def all_but_slots(self) -> Tensor:
        """Returns the arena up to the cache's slots, which holds what exists nowhere else."""
        return self.arena.memory[: self._arena_offsets[0]] if self._cache else self.arena.memory

    def shrink_for_sleep(self) -> None:
        """Frees the segments, and reports that nothing is in use. The budget's limit stays."""
        if self._cache:
            self._set_segments(0)
        self.occupancy.budget, self.occupancy.slots = replace(self.occupancy.budget, parts={}), 0

    def clear_cache(self) -> None:
        if self._cache:
            self._cache.clear()

    def grow_back(self) -> None:
        """After sleep or `make_room`, takes as much of the budget as is free."""
        if self._cache:
            self.set_budget(self.occupancy.budget.limit_bytes)
        else:
            self.occupancy.budget, self.occupancy.slots = self._budget, self._plan.expert_slots

    def _resize_cache(self, segments: int, limit_bytes: int) -> None:
        self._set_segments(segments)
        slot_bytes = self._budget.parts["expert slots"] - sum(map(sum, self._segment_slot_sizes[segments:]))
        parts = {**self._budget.parts, "expert slots": slot_bytes}
        self.occupancy.budget = replace(self._budget, limit_bytes=limit_bytes, parts=parts)

    def _set_segments(self, count: int) -> None:
        missing = self._segment_slot_sizes[len(self._segments) : count]
        self._segments = self._segments[:count] + [device_bytes(sum(sizes), self._device) for sizes in missing]
        self._move_slots()

    def _move_slots(self) -> None:
        assert self._cache
        self._cache.move(self._offsets(), self._segments)
        self.occupancy.slots = self._cache.size

    def _offsets(self) -> list[int | None]:
        """Returns each slot's offset from the arena's start, or None for a slot that has no memory at the moment."""
        own: list[int | None] = [*self._arena_offsets]
        for segment, sizes in zip(self._segments, self._segment_slot_sizes, strict=False):
            own += accumulate(sizes[:-1], initial=segment.data_ptr() - self.arena.memory.data_ptr())
        own += [None] * (self._plan.expert_slots - len(own))
        largest, count = max(self._plan.slot_classes.items())
        pages = pages_for(self._plan.num_tokens)
        block_bytes = block_pages(pages) * self._sizes.state.page_bytes
        spare = [  # the last blocks come first, since the pool takes them back last
            block * block_bytes + index * largest if block in self._lent_blocks else None
            for block in reversed(lendable_blocks(pages) if self._plan.spare_slots else [])
            for index in range(block_bytes // largest)
        ]
        return own[:count] + spare[: self._plan.spare_slots] + own[count:]
