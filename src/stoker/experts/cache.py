"""The device's cache of experts: one pool of slots for all layers, with its tables and its policy on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stoker.experts.bank import ExpertBank
from stoker.experts.policy import score_tables
from stoker.kernels.ops import Kernels, Slots
from stoker.kernels.placement import EMPTY, PAIRS, UNAVAILABLE, UNSEEN, CacheTables, Demand, Placement


class ExpertCache:
    """It decides where routes go and copies records. It knows nothing of who runs them, or when."""

    def __init__(self, kernels: Kernels, bank: ExpertBank, memory: Tensor, offsets: Sequence[int], policy: str) -> None:
        """Slots start at `offsets` in `memory`. Their number is also the most that `rebuild` can be given."""
        self.bank = bank
        self._kernels = kernels
        layers, capacity = len(bank.layouts), len(offsets)
        gain, lift = (memory.new_tensor(table, dtype=torch.int32) for table in score_tables(policy, layers))
        self.slots = Slots(memory, memory.new_zeros(capacity, dtype=torch.int64))
        self.tables = CacheTables(
            slot_of=memory.new_empty(layers, bank.experts, dtype=torch.int32),
            scores=memory.new_full((layers, bank.experts), UNSEEN, dtype=torch.int64),
            owners=memory.new_empty(capacity, dtype=torch.int32),
            slot_scores=memory.new_empty(capacity, dtype=torch.int64),
            clock=memory.new_tensor([UNSEEN + len(lift)], dtype=torch.int64),  # so that UNSEEN lifts no score
            gain=gain,
            lift=lift,
            transfers=memory.new_zeros(layers, PAIRS + 4 * bank.experts, dtype=torch.int32),  # rows stay aligned
        )
        self._addresses = (kernels.address_of(bank.records.memory) + bank.records.offsets).to(memory.device)
        self.rebuild(offsets)

    def rebuild(self, offsets: Sequence[int]) -> None:
        """Empties the cache and moves it to these slots, between steps. Tables change in place, so graphs hold."""
        self.size = len(offsets)
        self.slots.offsets[: self.size] = torch.tensor(offsets)
        self.tables.slot_of.fill_(-1)
        self.tables.owners.fill_(-1)
        self.tables.slot_scores[: self.size] = EMPTY
        self.tables.slot_scores[self.size :] = UNAVAILABLE
        self.slots.memory[offsets[0] : offsets[0] + self.bank.slot_bytes] = 0  # kernels that cannot skip read slot 0

    def assign(self, demand: Demand) -> Placement:
        """The caller must see every copy that it lists through before the next step."""
        return self._kernels.assign(self.tables, demand)

    def fetch(self, layer: int, placement: Placement, *, promotions: bool = False) -> None:
        record_bytes = self.bank.layouts[layer].record_bytes
        self._kernels.fetch(placement, self._addresses[layer], self.slots, record_bytes, promotions)
