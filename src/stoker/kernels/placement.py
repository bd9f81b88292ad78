"""The expert cache's tables, and the rules by which `Kernels.assign` updates them.

The rules are implemented in Triton and in C++. Scores are integers and ties have fixed winners, so both decide alike.
The *link* is the PCIe link between host and GPU.

1. The clock advances by one. Each expert that the last `scored_tokens` tokens use `n` times gets a new score:
   fresh = clock + gain[n], then score = max(score, fresh) + lift[|score - fresh|].
2. Misses are ranked by their number of tokens, then score, then lower id. The victim is always the slot with the
   lowest score, then the lowest index, that holds no expert of this call.
3. Going down the ranks, misses are *fetched* to the GPU a slice at a time, as long as the cap allows and each slice
   lets the layer finish sooner than running it on the CPU would. The rest run on the CPU, so the last expert fetched
   may be *split* between the two.
4. The first miss that is not wholly fetched is *promoted*, unless another promotion is under way. It gets a slot,
   and its missing slices are copied for later steps, some bytes after each layer, while the link is idle. Until the
   copy ends, that slot cannot be a victim. A split expert that is not promoted borrows a slot and leaves it empty.

A *prefetch* places experts that a layer is predicted to need, before the layer runs. It fetches as many as fit in the
idle bytes, changes neither the clock nor a score, and takes no slot from the previous layer, which is still running. A
token's first route counts as K tokens and its last as one, since a router's best choices are the likeliest to come
true.
"""

from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from stoker.formats.record import RECORD_ALIGNMENT

EMPTY = 0  # the score of a slot that holds nothing
UNSEEN = 1  # the score of an expert that was never used
UNAVAILABLE = 1 << 45  # the score of a slot that cannot be a victim; the clock stays below it for decades
MAX_SLOTS = 1 << 17  # so that a score and a slot pack into an int64
MAX_EXPERTS = 1 << 10  # per layer, so that a token count, a score and an expert pack into an int64
MAX_RANKED_TOKENS = 127
NO_CAP = MAX_EXPERTS
COPY_UNIT = RECORD_ALIGNMENT  # bytes
ANY_BYTES = COPY_UNIT << 30

# The layout of a layer's row of `transfers`, as in csrc/cache.h: two counts, the device's and the host's
# `Routed.share`, this layer's part of a promotion, then an (expert, slot) pair for each expert fetched. Of those
# experts' slices, only the first FETCHED_SLICES are copied.
FETCHED_SLICES, HOST_EXPERTS = range(2)
DEVICE_SHARE, HOST_SHARE, PROMOTION, PAIRS = 4, 8, 12, 16

# The layout of a layer's int64 counters: the distinct experts that its steps used, missed and fetched, the time that
# the device waited for misses, and the COPY_UNITs that its fetches, promotions and prefetches copied.
ACTIVE, MISSING, FETCHED, WAITED_NS, COPIED = range(5)
COUNTERS = 6  # keeps rows aligned


class Source(Enum):
    """Where a fetch finds its experts. The host writes the last two during the step, so no cached copy may be read."""

    BANK = auto()  # at `addresses[expert]`
    RAM_CACHE = auto()  # the same, and the host writes the addresses too
    RING = auto()  # the placement's n-th expert is at `addresses[n]`


@dataclass(frozen=True)
class CacheTables:
    """The expert cache's state, in device memory."""

    slot_of: Tensor  # [layers, E], -1 if absent
    scores: Tensor  # [layers, E] int64, kept while an expert is absent
    owners: Tensor  # [capacity], layer * E + expert, or -1
    slot_scores: Tensor  # [capacity] int64
    clock: Tensor  # [1] int64
    gain: Tensor  # see rule 1; an index past the end reads the last entry
    lift: Tensor  # see rule 1; its index is clamped in the same way
    promotion: Tensor  # [4]: the expert (as in `owners`), its slot, and the start and end of the rest, in COPY_UNITs
    # [layers, 2, PAIRS + 2E]; prefetches use the second row, since a copy may still be reading the first.
    transfers: Tensor


@dataclass(frozen=True)
class SplitRule:
    """How misses are split between the link and the CPU.

    Costs are times per expert, in any one unit. With a `link_cost` of 0, misses are fetched up to `max_fetches`.
    """

    max_fetches: int = NO_CAP
    link_cost: int = 0
    cpu_cost: int = 1  # an expert on the CPU costs max(cpu_cost, cpu_token_cost * its tokens)
    cpu_token_cost: int = 0
    cpu_start_cost: int = 0  # paid once per layer, if the CPU runs any expert
    shares: bool = False  # whether one expert's slices may be split between the GPU and the CPU

    def tensor(self, device: torch.device) -> Tensor:
        costs = self.link_cost, self.cpu_cost, self.cpu_token_cost, self.cpu_start_cost
        return torch.tensor([self.max_fetches, *costs], dtype=torch.int32, device=device)


@dataclass(frozen=True)
class Placement:
    """Where a layer's routes run.

    A route appears in one of the three [T, K] tensors and is -1 in the others. A split expert's routes appear in two.
    """

    hits: Tensor  # slots
    fetched: Tensor  # slots, usable after the fetch
    host: Tensor  # expert ids
    transfers: Tensor  # valid until this layer's next placement
    slices: int  # slices per expert record, or 1 if experts may not be split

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
    """The experts that one call of `assign` places: the `ids` that are in the range `experts`.

    Their slots are written to `routes`, which may be the same tensor as `ids`.
    """

    layer: int
    ids: Tensor
    routes: Tensor
    experts: range
    rule: Tensor  # from `SplitRule.tensor`
    slices: int
    scored_tokens: int
    counters: Tensor | None  # the layer's row
    idle_bytes: int = 0  # how much the link can copy before it is needed again
    is_prefetch: bool = False


def assign_arguments(tables: CacheTables, demand: Demand, record_bytes: int) -> tuple[Placement, tuple[object, ...]]:
    """Returns the placement that `assign` will fill, and the arguments that both of its implementations take."""
    ids, transfers = demand.ids, tables.transfers[demand.layer, int(demand.is_prefetch)]
    placement = Placement.empty(demand.routes, transfers, demand.slices)
    routing = ids, demand.routes, placement.hits, placement.fetched, placement.host
    state = tables.slot_of, tables.scores, tables.owners, tables.slot_scores, tables.clock, tables.promotion
    rules = tables.gain, tables.lift, demand.rule
    scored_from = max(0, len(ids) - demand.scored_tokens) * ids.shape[1]
    scope = demand.layer, ids.numel(), scored_from, demand.experts.start, demand.experts.stop
    units = min(demand.idle_bytes, ANY_BYTES) // COPY_UNIT, record_bytes // COPY_UNIT
    sizes = ids.shape[1], tables.slot_of.shape[1], len(tables.owners), len(tables.gain), len(tables.lift), demand.slices
    return placement, (*routing, *state, *rules, transfers, demand.counters, *scope, *units, *sizes, demand.is_prefetch)
