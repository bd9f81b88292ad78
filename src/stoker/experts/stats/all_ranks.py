"""The cache's counters, added up across tensor-parallel ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stoker.checkpoint.shard import ExpertShare
from stoker.hardware.collectives import Collectives
from stoker.kernels.placement import COPIED, WAITED_NS


class AllRankCounters:
    """Bytes are the ranks' sum, and waits their mean. A miss of one of an expert's parts counts as that part."""

    def __init__(self, own: Tensor, collectives: Collectives, ranks: int, shares: Sequence[ExpertShare]) -> None:
        self.totals = torch.zeros_like(own)
        self._own, self._collectives = own, collectives
        self._divisors = own.new_tensor([[ranks // share.expert_groups] * own.shape[1] for share in shares])
        self._divisors[:, COPIED], self._divisors[:, WAITED_NS] = 1, ranks

    def all_reduce(self) -> None:
        """On every rank, once a decode step is queued."""
        self._collectives.all_reduce(self.totals.copy_(self._own))
        self.totals //= self._divisors
