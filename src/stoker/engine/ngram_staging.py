"""Reads a step's rows of the n-gram tables that stay on disk."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stoker.engine.scheduler import Chunk
from stoker.hardware.collectives import Collectives
from stoker.hardware.device import Device
from stoker.layers.ngram_table import NgramTable


class DiskLookups:
    def __init__(self, device: Device, tables: Sequence[NgramTable], step_tokens: int) -> None:
        self._device = device
        self._tables = tables
        for table in tables:
            table.check_readable()
            table.staged = torch.zeros(step_tokens, table.width, dtype=torch.bfloat16, device=device.torch)

    def stage(self, chunks: Sequence[Chunk], first_token: int, sampled: Tensor) -> None:
        """Before a step. It waits for a token that is still being sampled, so decode does not run a step ahead."""
        last = sampled.tolist() if any(chunk.end > len(chunk.request.tokens) for chunk in chunks) else []
        for table in self._tables:
            rows = [_rows(table, each.request.tokens, each.start, each.end, last[each.row :][:1]) for each in chunks]
            found = self._device.staged(table.read(torch.cat(rows)))
            assert table.staged is not None
            table.staged[first_token:][: len(found)].copy_(found, non_blocking=True)

    def share(self, collectives: Collectives, first_token: int, tokens: int) -> None:
        """Of several ranks, only the first reads."""
        for table in self._tables:
            assert table.staged is not None
            collectives.broadcast(table.staged[first_token:][:tokens])

    def look_ahead(self, chunks: Sequence[Chunk]) -> None:
        """After its launch: the disk reads for each prompt's next chunk meanwhile."""
        for table in self._tables:
            for chunk in chunks:
                tokens = chunk.request.tokens
                if (end := min(chunk.end + chunk.tokens, len(tokens))) > chunk.end:
                    table.announce(_rows(table, tokens, chunk.end, end, []))


def _rows(table: NgramTable, tokens: list[int], start: int, end: int, unseen: list[int]) -> Tensor:
    before = table.length - 1
    known = [table.end_id] * (before - start) + tokens[max(0, start - before) : end] + unseen * (end > len(tokens))
    history = torch.tensor(known)
    return table.rows_for([history[before - age :][: end - start] for age in range(table.length)])
