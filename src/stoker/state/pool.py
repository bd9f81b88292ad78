"""The KV pool on the device. A page holds PAGE_TOKENS tokens of every layer, and lies anywhere in the arena."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

from stoker.formats.base import round_up
from stoker.hardware.arena import ALIGNMENT, Arena
from stoker.hardware.device import Device
from stoker.kernels.ops import KV_DTYPE, PAGE_TOKENS, PAGE_UNIT, KvPages


@dataclass(frozen=True)
class KvSpec:
    """What a layer keeps per token. A model's list of these is all that the pool knows of it."""

    heads: int
    dim: int

    @property
    def page_elements(self) -> int:
        return 2 * self.heads * PAGE_TOKENS * self.dim


def page_bytes(specs: Sequence[KvSpec]) -> int:
    return round_up(sum(spec.page_elements for spec in specs) * KV_DTYPE.itemsize, ALIGNMENT)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class KvPool:
    def __init__(
        self, device: Device, arena: Arena, specs: Sequence[KvSpec], tokens: int, rows: int, max_len: int
    ) -> None:
        self._device = device
        self._table = torch.zeros(rows, pages_for(max_len), dtype=torch.int32, device=device.torch)
        # A page's id is its offset, so the table needs no translation.
        self.page_ids = [
            offset // (PAGE_UNIT * KV_DTYPE.itemsize) for offset in arena.take(pages_for(tokens), page_bytes(specs))
        ]
        starts = accumulate((spec.page_elements for spec in specs), initial=0)
        memory = arena.memory.view(KV_DTYPE)
        self.layers = [
            KvPages(memory[start:], self._table, spec.heads, spec.dim)
            for spec, start in zip(specs, starts, strict=False)
        ]

    def map_pages(self, row: int, first: int, pages: Sequence[int]) -> None:
        """Enters a sequence's pages from its `first` on, in order with the steps around this call."""
        staged = self._device.staged(torch.tensor(pages, dtype=torch.int32))
        self._table[row, first : first + len(pages)].copy_(staged, non_blocking=True)
