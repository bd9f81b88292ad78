"""The sequences' state on the device. Pages lie anywhere in the arena; a sequence's slot is its row's."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from stoker.hardware.arena import Arena
from stoker.hardware.device import Device
from stoker.kernels.ops import KV_DTYPE, PAGE_UNIT, KvPages
from stoker.state.profile import SLOT_DTYPE, Profile, SlotSpec, pages_for
from stoker.state.windows import Span, WindowPages

LayerState = KvPages | Tensor  # for a `KvSpec`, and for a `SlotSpec` as [rows, floats]


class StatePool:
    def __init__(
        self, device: Device, arena: Arena, profile: Profile, tokens: int, rows: int, max_len: int, step_tokens: int
    ) -> None:
        self._device = device
        self._table = torch.zeros(rows, pages_for(max_len), dtype=torch.int32, device=device.torch)
        self.page_ids = _take_pages(arena, pages_for(tokens), profile.page_bytes)
        self._windows = None
        if profile.window:
            pages = _take_pages(arena, profile.window_pages(rows, step_tokens), profile.window_page_bytes)
            self._windows, self._window_table = WindowPages(pages, profile.window), torch.zeros_like(self._table)
        first = arena.take(rows, profile.slot_bytes).start if profile.slot_bytes else 0
        slots = arena.memory[first:][: rows * profile.slot_bytes].view(rows, profile.slot_bytes)

        self.layers: list[LayerState] = []
        used: Counter[str] = Counter()
        for spec in profile.specs:
            if isinstance(spec, SlotSpec):
                kind = "slot"
                self.layers.append(slots[:, used[kind] :].view(SLOT_DTYPE)[:, : spec.floats])
            else:
                kind, table = ("window", self._window_table) if spec.window else ("page", self._table)
                memory = arena.memory[used[kind] :].view(KV_DTYPE)
                self.layers.append(KvPages(memory, table, spec.heads, spec.dim, spec.window))
            used[kind] += spec.nbytes

    def map_pages(self, row: int, first: int, pages: Sequence[int]) -> None:
        """Enters a sequence's pages from its `first` on, in order with the steps around this call."""
        self._enter(self._table, row, first, pages)

    def slide_windows(self, spans: Sequence[Span]) -> None:
        """Call before each step, with all of its sequences."""
        for row, first, pages in self._windows.advance(spans) if self._windows else ():
            self._enter(self._window_table, row, first, pages)

    def _enter(self, table: Tensor, row: int, first: int, pages: Sequence[int]) -> None:
        staged = self._device.staged(torch.tensor(pages, dtype=torch.int32))
        table[row, first : first + len(pages)].copy_(staged, non_blocking=True)


def _take_pages(arena: Arena, count: int, page_bytes: int) -> list[int]:
    """A page's id is its offset, so the tables need no translation."""
    return [offset // (PAGE_UNIT * KV_DTYPE.itemsize) for offset in arena.take(count, page_bytes)]
