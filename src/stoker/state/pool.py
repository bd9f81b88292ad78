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
Extent = tuple[int, int]  # an offset in the arena, and bytes
WindowEntries = Sequence[tuple[int, int, list[int]]]  # a row, the place of its first new page, and those pages


def page_offset(page: int) -> int:
    """A page's id is its offset in these units, so the tables need no translation."""
    return page * PAGE_UNIT * KV_DTYPE.itemsize


class StatePool:
    def __init__(
        self, device: Device, arena: Arena, profile: Profile, tokens: int, rows: int, max_len: int, step_tokens: int
    ) -> None:
        self.profile = profile
        self._device = device
        self._table = torch.zeros(rows, pages_for(max_len), dtype=torch.int32, device=device.torch)
        self.page_ids = _take_pages(arena, pages_for(tokens), profile.page_bytes)
        self._windows = None
        if profile.window:
            pages = _take_pages(arena, profile.window_pages(rows, step_tokens), profile.window_page_bytes)
            self._windows, self._window_table = WindowPages(pages, profile.window), torch.zeros_like(self._table)
        self._first_slot = arena.take(rows, profile.slot_bytes).start if profile.slot_bytes else 0
        self._slots = arena.memory[self._first_slot :][: rows * profile.slot_bytes].view(rows, profile.slot_bytes)

        self.layers: list[LayerState] = []
        used: Counter[str] = Counter()
        for spec in profile.specs:
            if isinstance(spec, SlotSpec):
                kind = "slot"
                self.layers.append(self._slots[:, used[kind] :].view(SLOT_DTYPE)[:, : spec.floats])
            else:
                kind, table = ("window", self._window_table) if spec.window else ("page", self._table)
                memory = arena.memory[used[kind] :].view(KV_DTYPE)
                self.layers.append(
                    KvPages(memory, table, spec.heads, spec.dim, spec.window, spec.fp8, spec.latent, spec.every)
                )
            used[kind] += spec.nbytes

    def map_pages(self, row: int, first: int, pages: Sequence[int]) -> None:
        """Enters a sequence's pages from its `first` on, in order with the steps around this call."""
        self._enter(self._table, row, first, pages)

    def slide_windows(self, spans: Sequence[Span]) -> WindowEntries:
        """On the host, and of several ranks on the first alone. `spans` are all of a step's sequences."""
        return self._windows.advance(spans) if self._windows else []

    def before_step(self, spans: Sequence[Span], windows: WindowEntries) -> None:
        """Restores checkpoints, and enters the windows' new pages."""
        for span in spans:
            if span.checkpoint is not None:
                self._slots[span.row].copy_(self._slots[span.checkpoint])
        for row, first, pages in windows:
            self._enter(self._window_table, row, first, pages)

    def after_step(self, spans: Sequence[Span]) -> None:
        """Takes the checkpoints at the sequences' ends. The layers have written those before."""
        for span in spans:
            if span.end in span.marks:
                self._slots[span.marks[span.end]].copy_(self._slots[span.row])

    def checkpoint_extents(self, row: int) -> list[Extent]:
        """Its slot, and then its window's pages."""
        slot_bytes, pages = self.profile.slot_bytes, self._windows.pages(row) if self._windows else []
        slot = [(self._first_slot + row * slot_bytes, slot_bytes)] if slot_bytes else []
        return slot + [(page_offset(page), self.profile.window_page_bytes) for page in pages]

    def blank_checkpoint(self, row: int, tokens: int) -> list[Extent]:
        """Where a checkpoint after `tokens` can be written, once the steps launched so far have ended."""
        if self._windows:
            self._windows.renew(row, tokens)
        return self.checkpoint_extents(row)

    def _enter(self, table: Tensor, row: int, first: int, pages: Sequence[int]) -> None:
        staged = self._device.staged(torch.tensor(pages, dtype=torch.int32))
        table[row, first : first + len(pages)].copy_(staged, non_blocking=True)


def _take_pages(arena: Arena, count: int, page_bytes: int) -> list[int]:
    return [offset // page_offset(1) for offset in arena.take(count, page_bytes)]
