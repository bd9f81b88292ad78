"""For n-gram tables that stay on disk: reads the rows that a step needs, and uploads them before its forward pass."""

from collections.abc import Sequence

import numpy as np
import torch

from stoker.engine.request import Request
from stoker.engine.speculation.device_drafts import StepDrafts
from stoker.engine.step import Step
from stoker.hardware.collectives import Collectives
from stoker.hardware.device import Device
from stoker.layers.ngram_table import NgramTable


class NgramStager:
    """Staging needs every token of the step on the host, so the engine runs a step ahead only within a prompt."""

    def __init__(self, device: Device, tables: Sequence[NgramTable], max_step_tokens: int) -> None:
        self._device = device
        self._tables = tables
        self._requests: Sequence[Request] = ()
        for table in tables:
            table.open_on_disk()
            table.staged = torch.zeros(max_step_tokens, table.width, dtype=torch.bfloat16, device=device.torch)

    def expect(self, requests: Sequence[Request]) -> None:
        """Names the requests of the next step's sequences. Only rank 0 has them."""
        self._requests = requests

    def stage(self, step: Step, drafts: StepDrafts | None, collectives: Collectives) -> None:
        """Rank 0 reads and uploads the rows, and copies them to the other ranks."""
        requests, self._requests = self._requests, ()
        drafted = drafts.read() if drafts and requests else [[] for _ in requests]
        for table in self._tables:
            assert table.staged is not None
            rows = [
                _table_rows(table, request.tokens, sequence.start, sequence.end, later)
                for sequence, request, later in zip(step.sequences, requests, drafted, strict=False)
            ]
            if rows:
                values = self._device.staged(table.read(np.concatenate(rows)).bfloat16())
                table.staged[: len(values)].copy_(values, non_blocking=True)
            collectives.broadcast(table.staged[: step.num_tokens])

    def read_ahead(self, step: Step, requests: Sequence[Request]) -> None:
        """Has the disk read the rows of each prompt's next chunk while this step runs."""
        for table in self._tables:
            for sequence, request in zip(step.sequences, requests, strict=True):
                if (end := min(sequence.end + sequence.query_len, len(request.tokens))) > sequence.end:
                    table.announce(_table_rows(table, request.tokens, sequence.end, end))


def _table_rows(table: NgramTable, tokens: list[int], start: int, end: int, drafts: Sequence[int] = ()) -> np.ndarray:
    before = table.length - 1
    history = [*[table.end_id] * (before - start), *tokens[max(0, start - before) : end], *drafts]
    return table.rows_for(history + [table.end_id] * (before + end - start - len(history)))  # padded for unused rows
