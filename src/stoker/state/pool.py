"""The sequences' state on the device: KV pages, which lie anywhere in the arena, and what each state row holds."""

from collections import Counter

import torch
from torch import Tensor

from stoker.hardware.arena import Arena
from stoker.hardware.device import Device
from stoker.kernels.ops import KV_DTYPE, PAGE_UNIT, KvPages
from stoker.state.layout import RECURRENT_DTYPE, RecurrentSpec, StateLayout, pages_for
from stoker.state.pages import NewPages
from stoker.state.windows import WindowPages

LayerState = KvPages | Tensor  # for a `KvSpec`; for a `RecurrentSpec`, [rows, floats]
Extent = tuple[int, int]  # an offset in the arena, and a length in bytes


def page_offset(page: int) -> int:
    """Returns a page's offset in bytes. Its id is that offset in larger units, so page tables need no translation."""
    return page * PAGE_UNIT * KV_DTYPE.itemsize


class StatePool:
    """Its methods queue their work on the current stream, in order with the steps."""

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
        # By state row: the token that was sampled last, and the number of tokens that have KV. A step whose input is
        # still on the device continues from these, so dropping a sequence's last KV entries only lowers its length.
        self.progress = torch.zeros(2, rows, dtype=torch.int32, device=device.torch)
        self.last_tokens, self.lengths = self.progress
        self._table = torch.zeros(rows, pages_for(max_len), dtype=torch.int32, device=device.torch)
        self.page_ids = _take_pages(arena, pages_for(tokens), state_layout.page_bytes)
        self.windows: WindowPages | None = None
        if state_layout.window:
            pages = _take_pages(arena, state_layout.window_pages(rows, step_tokens), state_layout.window_page_bytes)
            self.windows, self._window_table = WindowPages(pages, state_layout.window), torch.zeros_like(self._table)
        row_bytes = state_layout.recurrent_bytes
        self._recurrent_offset = arena.take(rows, row_bytes).start if row_bytes else 0
        self._recurrent = arena.memory[self._recurrent_offset :][: rows * row_bytes].view(rows, row_bytes)

        self.layers: list[LayerState] = []  # for each of the layout's specs
        used: Counter[str] = Counter()
        own = state_layout.without_mtp()
        for index, spec in enumerate(state_layout.specs):
            if index == len(own.specs):
                used["page"] = own.page_bytes
            if isinstance(spec, RecurrentSpec):
                kind = "recurrent"
                self.layers.append(self._recurrent[:, used[kind] :].view(RECURRENT_DTYPE)[:, : spec.floats])
            else:
                kind, table = ("window", self._window_table) if spec.window else ("page", self._table)
                memory = arena.memory[used[kind] :].view(KV_DTYPE)
                self.layers.append(
                    KvPages(
                        memory, table, spec.heads, spec.dim, spec.window, spec.fp8, spec.latent, spec.tokens_per_entry
                    )
                )
            used[kind] += spec.nbytes

    def map_pages(self, row: int, pages: NewPages | None, window_pages: NewPages | None) -> None:
        """Enters new pages in a row's two page tables."""
        if pages:
            self._write_table(self._table, row, pages)
        if window_pages:
            self._write_table(self._window_table, row, window_pages)

    def copy_recurrent_state(self, source_row: int, target_row: int) -> None:
        self._recurrent[target_row].copy_(self._recurrent[source_row])

    def snapshot_extents(self, row: int) -> list[Extent]:
        """Returns where a snapshot lies: its recurrent state, and then its window's pages."""
        row_bytes, pages = self.state_layout.recurrent_bytes, self.windows.pages(row) if self.windows else []
        recurrent = [(self._recurrent_offset + row * row_bytes, row_bytes)] if row_bytes else []
        return recurrent + [(page_offset(page), self.state_layout.window_page_bytes) for page in pages]

    def blank_snapshot(self, row: int, position: int) -> list[Extent]:
        """Returns where to load a snapshot at `position`. The steps launched so far must end before it is written."""
        if self.windows:
            self.windows.renew(row, position)
        return self.snapshot_extents(row)

    def _write_table(self, table: Tensor, row: int, pages: NewPages) -> None:
        staged = self._device.staged(torch.tensor(pages.ids, dtype=torch.int32))
        table[row, pages.first : pages.first + len(staged)].copy_(staged, non_blocking=True)


def _take_pages(arena: Arena, count: int, page_bytes: int) -> list[int]:
    return [offset // page_offset(1) for offset in arena.take(count, page_bytes)]
