"""The sequences' state on the device. Pages lie anywhere in the arena; a sequence's slot is its row's."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from stoker.hardware.arena import Arena
from stoker.hardware.device import Device
from stoker.kernels.ops import KV_DTYPE, PAGE_UNIT, KvPages
from stoker.state.layout import RECURRENT_DTYPE, RecurrentSpec, StateLayout, pages_for
from stoker.state.windows import Span, WindowPages

LayerState = KvPages | Tensor  # for a `KvSpec`, and for a `RecurrentSpec` as [rows, floats]
Extent = tuple[int, int]  # an offset in the arena, and bytes
WindowEntries = Sequence[tuple[int, int, list[int]]]  # a row, the place of its first new page, and those pages


def page_offset(page: int) -> int:
    """A page's id is its offset in these units, so the tables need no translation."""
    return page * PAGE_UNIT * KV_DTYPE.itemsize


class StatePool:
    def __init__(
        self,
        device: Device,
        arena: Arena,
        state_layout: StateLayout,
        tokens: int,
        rows: int,
        max_len: int,
        step_tokens: int,
    ) -> None:
        self.state_layout = state_layout
        self._device = device
        self._table = torch.zeros(rows, pages_for(max_len), dtype=torch.int32, device=device.torch)
        self.page_ids = _take_pages(arena, pages_for(tokens), state_layout.page_bytes)
        self._windows = None
        if state_layout.window:
            pages = _take_pages(arena, state_layout.window_pages(rows, step_tokens), state_layout.window_page_bytes)
            self._windows, self._window_table = WindowPages(pages, state_layout.window), torch.zeros_like(self._table)
        self._first_slot = arena.take(rows, state_layout.recurrent_bytes).start if state_layout.recurrent_bytes else 0
        self._slots = arena.memory[self._first_slot :][: rows * state_layout.recurrent_bytes].view(
            rows, state_layout.recurrent_bytes
        )

        self.layers: list[LayerState] = []
        used: Counter[str] = Counter()
        for spec in state_layout.specs:
            if isinstance(spec, RecurrentSpec):
                kind = "slot"
                self.layers.append(self._slots[:, used[kind] :].view(RECURRENT_DTYPE)[:, : spec.floats])
            else:
                kind, table = ("window", self._window_table) if spec.window else ("page", self._table)
                memory = arena.memory[used[kind] :].view(KV_DTYPE)
                self.layers.append(
                    KvPages(
                        memory, table, spec.heads, spec.dim, spec.window, spec.fp8, spec.latent, spec.tokens_per_entry
                    )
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

    def snapshot_extents(self, row: int) -> list[Extent]:
        """Its slot, and then its window's pages."""
        recurrent_bytes, pages = self.state_layout.recurrent_bytes, self._windows.pages(row) if self._windows else []
        slot = [(self._first_slot + row * recurrent_bytes, recurrent_bytes)] if recurrent_bytes else []
        return slot + [(page_offset(page), self.state_layout.window_page_bytes) for page in pages]

    def blank_snapshot(self, row: int, tokens: int) -> list[Extent]:
        """Where a checkpoint after `tokens` can be written, once the steps launched so far have ended."""
        if self._windows:
            self._windows.renew(row, tokens)
        return self.snapshot_extents(row)

    def _enter(self, table: Tensor, row: int, first: int, pages: Sequence[int]) -> None:
        staged = self._device.staged(torch.tensor(pages, dtype=torch.int32))
        table[row, first : first + len(pages)].copy_(staged, non_blocking=True)


def _take_pages(arena: Arena, count: int, page_bytes: int) -> list[int]:
    return [offset // page_offset(1) for offset in arena.take(count, page_bytes)]
