"""The device's cache of experts: one pool of slots for all layers, with its tables and its policy on the device."""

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
    SplitRule,
)

_NOWHERE = -1  # as an offset, which is otherwise aligned


class ExpertCache:
    """It decides where routes go and copies records. It knows nothing of who runs them, or when."""

    def __init__(
        self,
        kernels: Kernels,
        bank: ExpertBank,
        memory: Tensor,
        offsets: Sequence[int | None],
        policy: str,
        classes: Mapping[int, int] | None = None,
    ) -> None:
        """Slots start at `offsets` in `memory`, or have no memory yet. A graph counts on those that have it now.

        `classes` are their `slot_classes`; without it, each holds any record.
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
        self._assured = [count - offsets[:count].count(None) for count in fitting]
        self._addresses = bank.addresses(kernels, memory.device)
        self._every_id = torch.arange(bank.experts, dtype=torch.int32, device=memory.device)[:, None]
        self._free_link = SplitRule().tensor(memory.device)
        self._offsets = np.full(capacity, _NOWHERE)
        self.move(offsets)
        self.clear()

    def move(self, offsets: Sequence[int | None], annexes: Sequence[Tensor] = ()) -> None:
        """Between steps. A slot that stays where it is keeps its expert. Tables change in place, so graphs hold.

        An offset may lead out of the cache's memory, into one of `annexes`.
        """
        new, tables = np.array([_NOWHERE if offset is None else offset for offset in offsets]), self.tables
        has_moved, is_closed = self._upload(np.stack([new != self._offsets, new == _NOWHERE]))
        self.size, self._offsets, self._memories = int((new != _NOWHERE).sum()), new, [self.slots.memory, *annexes]
        self.slots.offsets.copy_(self._upload(np.where(new == _NOWHERE, new[0], new)))
        tables.slot_of.masked_fill_(has_moved[tables.slot_of.clamp(min=0)], -1)
        tables.owners.masked_fill_(has_moved, -1)
        tables.slot_scores.masked_fill_(has_moved, EMPTY).masked_fill_(is_closed, UNAVAILABLE)

    def clear(self) -> None:
        self.tables.slot_of.fill_(-1)
        self.tables.owners.fill_(-1)
        self.tables.promotion.zero_()
        self.tables.slot_scores.fill_(EMPTY).masked_fill_(self._upload(self._offsets == _NOWHERE), UNAVAILABLE)
        self._slot(0)[: self.bank.slot_bytes] = 0  # kernels that cannot skip read slot 0

    def slots_for(self, layer: int) -> int:
        return min(self.size, self._assured[layer])

    def assign(self, demand: Demand) -> Placement:
        """The caller must see every copy that it lists through before the next step."""
        return self._kernels.assign(self._tables_of[demand.layer], demand, self.bank.layouts[demand.layer].record_bytes)

    def assign_prefetch(self, layer: int, ids: Tensor | None, nbytes: int, counters: Tensor | None) -> Placement:
        """Places up to `nbytes` of the experts that `ids` routes to, or of any. They count as hits from now on."""
        ids, every = self._every_id if ids is None else ids, range(self.bank.experts)
        return self.assign(Demand(layer, ids, ids, every, self._free_link, 1, 0, counters, nbytes, is_prefetch=True))

    def fetch(self, layer: int, placement: Placement) -> None:
        self._kernels.fetch(placement, self._addresses[layer], self.slots, self.bank.layouts[layer].record_bytes)

    def promote(self, placement: Placement) -> None:
        self._kernels.promote(placement, self._addresses, self.slots)

    def fetch_unpinned(self, layer: int, placement: Placement) -> None:
        """The host waits for the placement, and has the driver copy whole records. It cannot be in a graph."""
        transfers = placement.transfers.cpu()
        for expert, slot in transfers[PAIRS:].view(-1, 2)[: transfers[FETCHED_SLICES]].tolist():
            record = self.bank.record(layer, expert)
            self._slot(slot)[: len(record)].copy_(record, non_blocking=True)

    def _slot(self, slot: int) -> Tensor:
        """From its start on."""
        address = self.slots.memory.data_ptr() + int(self._offsets[slot])
        memory = next(each for each in self._memories if 0 <= address - each.data_ptr() < len(each))
        return memory[address - memory.data_ptr() :]

    def _upload(self, values: np.ndarray) -> Tensor:
        host, device = torch.from_numpy(values), self.slots.memory.device
        return host if device.type == "cpu" else host.pin_memory().to(device, non_blocking=True)
