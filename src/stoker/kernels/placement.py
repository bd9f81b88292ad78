"""The expert cache's tables, and the rules by which `Kernels.assign` updates them.

The rules exist in Triton and in C++. Scores are integers and ties have fixed winners, so both decide alike.

1. The clock ticks. Each expert that the last `scored_tokens` tokens use `n` times gets a new score:
   fresh = clock + gain[n], then score = max(score, fresh) + lift[|score - fresh|].
2. Misses are ranked by their number of tokens, then score, then lower id. The victim is always the slot with the
   lowest score, then the lowest index, that holds no expert of this call.
3. Going down the ranks, misses are *fetched*, a slice at a time, while each slice ends the layer sooner than it
   would on the CPU, and the cap allows. The rest go to the CPU, so the last expert fetched may be *shared*.
4. The first miss that is not wholly fetched is *promoted*, unless another still is: it gets a slot, and what it lacks
   is copied for later steps, some bytes after each layer, while the link is idle. That slot is no victim until then.
   A shared expert that is not promoted only borrows its victim, and leaves it empty.

A *guess* places experts that a layer may want, before it runs. It fetches as many as fit in the idle bytes, changes
neither the clock nor a score, and takes no slot from the layer before, which is still running. A token's first route
counts as K tokens and its last as one, since a router's best choices are the likeliest to hold.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from stoker.formats.record import RECORD_ALIGNMENT

EMPTY = 0  # the score of a slot that holds nothing
UNSEEN = 1  # of an expert that was never scored
UNAVAILABLE = 1 << 45  # of a slot that cannot be taken; the clock stays below it for decades
MAX_SLOTS = 1 << 17  # a score and a slot pack into an int64
MAX_EXPERTS = 1 << 10  # per layer; likewise with a token count and a score
MAX_RANKED_TOKENS = 127
NO_CAP = MAX_EXPERTS
COPY_UNIT = RECORD_ALIGNMENT  # bytes
ANY_BYTES = COPY_UNIT << 30

# A layer's row of `transfers`, as in csrc/cache.h: two counts, each side's `Routed.share`, this layer's part of a
# promotion, then an (expert, slot) pair for each expert fetched. Only their first FETCHED_SLICES slices are copied.
FETCHED_SLICES, HOST_EXPERTS = range(2)
DEVICE_SHARE, HOST_SHARE, PROMOTION, PAIRS = 4, 8, 12, 16

# A layer's row of counters, in int64: its steps' distinct experts, the time that their misses held the device up,
# and the COPY_UNITs of its fetches, promotions and guesses.
ACTIVE, MISSING, FETCHED, WAITED_NS, COPIED = range(5)
COUNTERS = 6  # keeps rows aligned


@dataclass(frozen=True)
class CacheTables:
    slot_of: Tensor  # [layers, E], -1 if absent
    scores: Tensor  # [layers, E] int64, kept while an expert is absent
    owners: Tensor  # [capacity], layer * E + expert, or -1
    slot_scores: Tensor  # [capacity] int64
    clock: Tensor  # [1] int64
    gain: Tensor
    lift: Tensor  # both clamp their index
    promotion: Tensor  # [4]: an owner, its slot, and where the part yet to copy starts and ends, in COPY_UNITs
    transfers: Tensor  # [layers, 2, PAIRS + 2E], the second for guesses: copies read theirs while more are placed


@dataclass(frozen=True)
class SplitRule:
    """How misses are shared. Costs are times per expert, in any one unit. A free link fetches up to the cap."""

    max_fetches: int = NO_CAP
    link_cost: int = 0
    cpu_cost: int = 1  # the CPU takes the larger of this and
    cpu_token_cost: int = 0  # this times the expert's tokens
    cpu_start_cost: int = 0  # and this once, if it takes any
    shares: bool = False  # whether one expert's slices may go both ways

    def tensor(self, device: torch.device) -> Tensor:
        costs = self.link_cost, self.cpu_cost, self.cpu_token_cost, self.cpu_start_cost
        return torch.tensor([self.max_fetches, *costs], dtype=torch.int32, device=device)


@dataclass(frozen=True)
class Placement:
    """Each route is in one of these three [T, K] tensors and -1 in the others; a shared expert's are in two."""

    hits: Tensor  # slots
    fetched: Tensor  # slots, usable after the fetch
    host: Tensor  # expert ids
    transfers: Tensor  # valid until this layer's next placement
    slices: int  # that a record counts as: 1 where experts are not to be shared

    @classmethod
    def empty(cls, routes: Tensor, transfers: Tensor, slices: int) -> "Placement":
        return cls(torch.empty_like(routes), torch.empty_like(routes), torch.empty_like(routes), transfers, slices)

    @property
    def host_experts(self) -> Tensor:
        return self.transfers[HOST_EXPERTS : HOST_EXPERTS + 1]

    @property
    def device_share(self) -> Tensor | None:
        return self.transfers[DEVICE_SHARE:HOST_SHARE] if self.slices > 1 else None

    @property
    def host_share(self) -> Tensor | None:
        return self.transfers[HOST_SHARE:PROMOTION] if self.slices > 1 else None


@dataclass(frozen=True)
class Demand:
    """What one call places: those `ids` that are among `experts`. Their slots go to `routes`, which may be `ids`."""

    layer: int
    ids: Tensor
    routes: Tensor
    experts: range
    rule: Tensor  # a SplitRule
    slices: int
    scored_tokens: int
    counters: Tensor | None  # the layer's row
    idle_bytes: int = 0  # that the link can copy before it is needed again
    is_prefetch: bool = False


def assign_arguments(tables: CacheTables, demand: Demand, record_bytes: int) -> tuple[Placement, tuple[object, ...]]:
    """The result, yet to be filled, and the arguments that both implementations take."""
    ids, transfers = demand.ids, tables.transfers[demand.layer, int(demand.is_prefetch)]
    placement = Placement.empty(demand.routes, transfers, demand.slices)
    places = ids, demand.routes, placement.hits, placement.fetched, placement.host
    state = tables.slot_of, tables.scores, tables.owners, tables.slot_scores, tables.clock, tables.promotion
    rules = tables.gain, tables.lift, demand.rule
    scored_from = max(0, len(ids) - demand.scored_tokens) * ids.shape[1]
    scope = demand.layer, ids.numel(), scored_from, demand.experts.start, demand.experts.stop
    units = min(demand.idle_bytes, ANY_BYTES) // COPY_UNIT, record_bytes // COPY_UNIT
    sizes = ids.shape[1], tables.slot_of.shape[1], len(tables.owners), len(tables.gain), len(tables.lift), demand.slices
    return placement, (*places, *state, *rules, transfers, demand.counters, *scope, *units, *sizes, demand.is_prefetch)
