"""For n-gram tables that stay on disk: reads the rows that a step needs, and uploads them before its forward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stoker.engine.request import Request
from stoker.engine.step import Step
from stoker.hardware.collectives import Collectives
from stoker.hardware.device import Device
from stoker.layers.ngram_table import NgramTable


class NgramStager:
    """Staging needs every token of the step on the host, so an engine that has a stager does not run a step ahead."""

    def __init__(self, device: Device, tables: Sequence[NgramTable], max_step_tokens: int) -> None:
        self._device = device
        self._tables = tables
        for table in tables:
            table.check_readable()
            table.staged = torch.zeros(max_step_tokens, table.width, dtype=torch.bfloat16, device=device.torch)

    def stage(self, step: Step, requests: Sequence[Request]) -> None:
        """Reads and uploads the rows, on rank 0 only. `requests` are those of the step's sequences."""
        for table in self._tables:
            rows = [
                _table_rows(table, request.tokens, sequence.start, sequence.end)
                for sequence, request in zip(step.sequences, requests, strict=True)
            ]
            values = self._device.staged(table.read(torch.cat(rows)))
            assert table.staged is not None
            table.staged[: len(values)].copy_(values, non_blocking=True)

    def broadcast(self, collectives: Collectives, num_tokens: int) -> None:
        """Copies what rank 0 has staged to the other ranks."""
        for table in self._tables:
            assert table.staged is not None
            collectives.broadcast(table.staged[:num_tokens])

    def read_ahead(self, step: Step, requests: Sequence[Request]) -> None:
        """Has the disk read the rows of each prompt's next chunk while this step runs."""
        for table in self._tables:
            for sequence, request in zip(step.sequences, requests, strict=True):
                if (end := min(sequence.end + sequence.query_len, len(request.tokens))) > sequence.end:
                    table.announce(_table_rows(table, request.tokens, sequence.end, end))


def _table_rows(table: NgramTable, tokens: list[int], start: int, end: int) -> Tensor:
    before = table.length - 1
    history = torch.tensor([table.end_id] * (before - start) + tokens[max(0, start - before) : end])
    return table.rows_for([history[before - age :][: end - start] for age in range(table.length)])
