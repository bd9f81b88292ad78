"""The expert cache's tables, and the rules by which `Kernels.assign` updates them.

The rules exist in Triton and in C++. Scores are integers and ties have fixed winners, so both decide alike.

1. The clock ticks. Each expert that the last `scored_tokens` tokens use `n` times gets a new score:
   fresh = clock + gain[n], then score = max(score, fresh) + lift[|score - fresh|].
2. Misses are ranked by their number of tokens, then score, then lower id. The victim is always the slot with the
   lowest score, then the lowest index, that holds no expert of this call.
3. Going down the ranks, a miss is *fetched* while that ends the layer sooner than leaving it to the CPU, and the
   cap allows. The misses after it go to the CPU. The first few of them that outscore their victims are also
   *promoted*: copied for later steps, with nobody waiting.
"""

from dataclasses import astuple, dataclass

import torch
from torch import Tensor

EMPTY = 0  # the score of a slot that holds nothing
UNSEEN = 1  # of an expert that was never scored
UNAVAILABLE = 1 << 45  # of a slot that cannot be taken; the clock stays below it for decades
MAX_SLOTS = 1 << 17  # a score and a slot pack into an int64
MAX_EXPERTS = 1 << 10  # per layer; likewise with a token count and a score
MAX_RANKED_TOKENS = 127
NO_CAP = MAX_EXPERTS

# A layer's row of `transfers`: three counts, then (expert, slot) pairs, the fetches before the promotions.
FETCHES, COPIES, HOST_EXPERTS, PAIRS = range(4)


@dataclass(frozen=True)
class CacheTables:
    slot_of: Tensor  # [layers, E], -1 if absent
    scores: Tensor  # [layers, E] int64, kept while an expert is absent
    owners: Tensor  # [capacity], layer * E + expert, or -1
    slot_scores: Tensor  # [capacity] int64
    clock: Tensor  # [1] int64
    gain: Tensor
    lift: Tensor  # both clamp their index
    transfers: Tensor  # [layers, PAIRS + 2E]; per layer, because promotions are read while later layers are placed


@dataclass(frozen=True)
class SplitRule:
    """How misses are shared. Costs are times per expert, in any one unit. A free link fetches up to the cap."""

    max_fetches: int = NO_CAP
    max_promotions: int = 0
    link_cost: int = 0
    cpu_cost: int = 1  # the CPU takes the larger of this and
    cpu_token_cost: int = 0  # this times the expert's tokens
    cpu_start_cost: int = 0  # and this once, if it takes any

    def tensor(self, device: torch.device) -> Tensor:
        return torch.tensor(astuple(self), dtype=torch.int32, device=device)


@dataclass(frozen=True)
class Placement:
    """Each route is in one of these three [T, K] tensors and -1 in the others."""

    hits: Tensor  # slots
    fetched: Tensor  # slots, usable after the fetch
    host: Tensor  # expert ids
    transfers: Tensor  # valid until this layer's next placement

    @classmethod
    def empty(cls, routes: Tensor, transfers: Tensor) -> "Placement":
        return cls(torch.empty_like(routes), torch.empty_like(routes), torch.empty_like(routes), transfers)

    @property
    def host_experts(self) -> Tensor:
        return self.transfers[HOST_EXPERTS : HOST_EXPERTS + 1]
