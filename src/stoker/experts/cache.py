"""The GPU's expert cache: one pool of slots for all layers, whose tables are kept and updated on the device."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stoker.experts.bank import ExpertBank
from stoker.experts.policy import score_tables
from stoker.experts.slots import fitting_slots
from stoker.kernels.interface import Kernels
from stoker.kernels.ops import Slots
from stoker.kernels.placement import (
    EMPTY,
    FETCHED_SLICES,
    PAIRS,
    UNAVAILABLE,
    UNSEEN,
    CacheTables,
    Demand,
    Placement,
    Source,
    SplitRule,
)

_NO_MEMORY = -1  # the offset of a slot that has no memory; real offsets may be negative, but are aligned


class ExpertCache:
    """Assigns routes to slots, and copies records into slots. It does not know who runs the experts, or when."""

    def __init__(
        self,
        kernels: Kernels,
        bank: ExpertBank,
        memory: Tensor,
        offsets: Sequence[int | None],
        policy: str,
        classes: Mapping[int, int] | None = None,
    ) -> None:
        """Each slot starts at its offset in `memory`. An offset of None is a slot that may get memory in `move`.

        Captured graphs rely on having at least the slots that have memory now. `classes` gives the slots' sizes, as
        `slot_classes` returns them. Without it, every slot can hold any record.
        """
        self.bank = bank
        self._kernels = kernels
        layers, capacity = len(bank.layouts), len(offsets)
        gain, lift = (memory.new_tensor(table, dtype=torch.int32) for table in score_tables(policy, layers))
        self.slots = Slots(memory, memory.new_zeros(capacity, dtype=torch.int64))
        self.tables = CacheTables(
            slot_of=memory.new_full((layers, bank.experts), -1, dtype=torch.int32),
            scores=memory.new_full((layers, bank.experts), UNSEEN, dtype=torch.int64),
            owners=memory.new_empty(capacity, dtype=torch.int32),
            slot_scores=memory.new_empty(capacity, dtype=torch.int64),
            clock=memory.new_tensor([UNSEEN + len(lift)], dtype=torch.int64),  # so that UNSEEN lifts no score
            gain=gain,
            lift=lift,
            promotion=memory.new_empty(4, dtype=torch.int32),
            transfers=memory.new_zeros(layers, 2, PAIRS + 4 * bank.experts, dtype=torch.int32),  # rows stay aligned
        )
        classes = classes or {bank.slot_bytes: capacity}
        fitting = [fitting_slots(classes, layout.record_bytes) for layout in bank.layouts]
        self._tables_of = [replace(self.tables, owners=self.tables.owners[:count]) for count in fitting]
        self._guaranteed_slots = [count - offsets[:count].count(None) for count in fitting]
        self._addresses = bank.addresses(kernels, memory.device)
        self._all_ids = torch.arange(bank.experts, dtype=torch.int32, device=memory.device)[:, None]
        self._fetch_all = SplitRule().tensor(memory.device)
        self._offsets = np.full(capacity, _NO_MEMORY)
        self.move(offsets)
        self.clear()

    def move(self, offsets: Sequence[int | None], annexes: Sequence[Tensor] = ()) -> None:
        """Gives the slots new offsets, between steps. A slot whose offset does not change keeps its expert.

        The tables change in place, so captured graphs stay valid. An offset may point outside the cache's own memory,
        into one of the further allocations in `annexes`.
        """
        new, tables = np.array([_NO_MEMORY if offset is None else offset for offset in offsets]), self.tables
        has_moved, has_no_memory = self._upload(np.stack([new != self._offsets, new == _NO_MEMORY]))
        self.size, self._offsets, self._memories = int((new != _NO_MEMORY).sum()), new, [self.slots.memory, *annexes]
        self.slots.offsets.copy_(self._upload(np.where(new == _NO_MEMORY, new[0], new)))
        tables.slot_of.masked_fill_(has_moved[tables.slot_of.clamp(min=0)], -1)
        tables.owners.masked_fill_(has_moved, -1)
        tables.slot_scores.masked_fill_(has_moved, EMPTY).masked_fill_(has_no_memory, UNAVAILABLE)

    def clear(self) -> None:
        self.tables.slot_of.fill_(-1)
        self.tables.owners.fill_(-1)
        self.tables.promotion.zero_()
        self.tables.slot_scores.fill_(EMPTY).masked_fill_(self._upload(self._offsets == _NO_MEMORY), UNAVAILABLE)
        self.slot(0)[: self.bank.slot_bytes] = 0  # kernels that cannot skip read slot 0

    def slots_for(self, layer: int) -> int:
        """The number of slots that a layer can count on, however the cache is resized later."""
        return min(self.size, self._guaranteed_slots[layer])

    def assign(self, demand: Demand) -> Placement:
        """Updates the tables for a layer's routes. The caller must make all the listed copies before the next step."""
        return self._kernels.assign(self._tables_of[demand.layer], demand, self.bank.layouts[demand.layer].record_bytes)

    def assign_prefetch(self, layer: int, ids: Tensor | None, nbytes: int, counters: Tensor | None) -> Placement:
        """Gives slots to up to `nbytes` of the experts in `ids` (None for all). They count as hits from now on."""
        ids, experts = self._all_ids if ids is None else ids, range(self.bank.experts)
        return self.assign(Demand(layer, ids, ids, experts, self._fetch_all, 1, 0, counters, nbytes, is_prefetch=True))

    def fetch(self, layer: int, placement: Placement) -> None:
        """Copies with a kernel. The experts of a layer that is on disk or not pinned must have been staged."""
        bank, addresses = self.bank, self._addresses[layer]
        source = Source.BANK if bank.most_staged is None else Source.RAM_CACHE
        if bank.ring and layer >= bank.pinned_layers:
            addresses, source = bank.ring.addresses, Source.RING
        self._kernels.fetch(placement, addresses, self.slots, bank.layouts[layer].record_bytes, source)

    def promote(self, placement: Placement) -> None:
        self._kernels.promote(placement, self._addresses, self.slots)

    def fetch_unpinned(self, layer: int, placement: Placement) -> None:
        """Fetches whole records with the driver's copy. The host waits for the placement, so no graph can hold it."""
        transfers = placement.transfers.cpu()
        for expert, slot in transfers[PAIRS:].view(-1, 2)[: transfers[FETCHED_SLICES]].tolist():
            record = self.bank.record(layer, expert)
            self.slot(slot)[: len(record)].copy_(record, non_blocking=True)

    def slot(self, slot: int) -> Tensor:
        """The memory from the slot's start to the end of its allocation."""
        address = self.slots.memory.data_ptr() + int(self._offsets[slot])
        memory = next(each for each in self._memories if 0 <= address - each.data_ptr() < len(each))
        return memory[address - memory.data_ptr() :]

    def _upload(self, values: np.ndarray) -> Tensor:
        host, device = torch.from_numpy(values), self.slots.memory.device
        return host if device.type == "cpu" else host.pin_memory().to(device, non_blocking=True)
