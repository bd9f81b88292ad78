"""The cache's counters, added up across tensor-parallel ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stoker.checkpoint.shard import ExpertShare
from stoker.hardware.collectives import Collectives
from stoker.kernels.placement import COPIED, WAITED_NS


class AllRankCounters:
    """Keeps `totals`, in which bytes are the ranks' sum and waits their mean.

    Where an expert is sharded over several ranks, a miss on one of them counts as that fraction of a miss.
    """

    def __init__(self, own: Tensor, collectives: Collectives, ranks: int, shares: Sequence[ExpertShare]) -> None:
        self.totals = torch.zeros_like(own)
        self._own, self._collectives = own, collectives
        self._divisors = own.new_tensor([[ranks // share.expert_groups] * own.shape[1] for share in shares])
        self._divisors[:, COPIED], self._divisors[:, WAITED_NS] = 1, ranks

    def all_reduce(self) -> None:
        """Updates `totals`. Every rank calls it after queueing a decode step."""
        self._collectives.all_reduce(self.totals.copy_(self._own))
        self.totals //= self._divisors
