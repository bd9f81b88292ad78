"""Turns a `Step` into its `Batch`. The batch's tensors are rows of one packed tensor, so one copy uploads them all."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stoker.engine.step import Mode, ScheduledSequence
from stoker.formats.base import round_up
from stoker.kernels.ops import Batch

_FIELDS = 7
_IDS, _ROUTED = 0, 5


def pack(sequences: Sequence[ScheduledSequence], query_lens: Sequence[int]) -> Tensor:
    """Returns the packed tensor, on the host, of a batch with room for sequences of `query_lens`.

    A CUDA graph's batch may be larger than `sequences` need. Their tokens come first, and the rest is padding.
    """
    packed = np.zeros((_FIELDS, round_up(sum(query_lens) + 1, 4)), np.int32)  # each field stays 16-byte aligned
    ids, positions, rope_positions, rows, snapshot_rows, routed, starts = packed
    lengths = [*(sequence.query_len for sequence in sequences), *query_lens[len(sequences) :]]
    starts[1 : len(lengths) + 1] = np.cumsum(lengths)
    positions[:] = snapshot_rows[:] = -1
    for sequence, first in zip(sequences, starts, strict=False):
        tokens = slice(first, first + sequence.query_len)
        ids[tokens] = sequence.token_ids or -1
        positions[tokens] = np.arange(sequence.start, sequence.end)
        rows[tokens] = sequence.row
        for position, row in sequence.snapshot_rows.items():
            if position < sequence.end:  # the runner copies a snapshot at the very end, after the forward pass
                snapshot_rows[first + position - 1 - sequence.start] = row
    rope_positions[:] = positions  # the two are equal in text
    routed[:] = positions
    return torch.from_numpy(packed)


def unpack(packed: Tensor, mode: Mode, query_lens: Sequence[int], has_drafts: bool = False) -> Batch:
    """Returns the batch whose tensors are views of `packed`."""
    ids, positions, rope_positions, rows, snapshot_rows = packed[:_ROUTED, : sum(query_lens)]
    starts = packed[-1, : len(query_lens) + 1]
    decode = (len(query_lens), sum(query_lens)) if mode is Mode.DECODE else (query_lens.count(1),) * 2
    return Batch(ids, positions, rope_positions, rows, starts, snapshot_rows, *decode, max(query_lens), has_drafts)


def routed_batch(packed: Tensor, batch: Batch) -> Batch:
    """Returns the batch as routers see it. They read only the sign of a position: -1 routes to no expert."""
    return replace(batch, positions=packed[_ROUTED, : len(batch.ids)])


def insert_drafts(packed: Tensor, drafts: Tensor) -> None:
    """Writes `StepDrafts.tokens` after each sequence's first token, on the device."""
    sequences, depth = drafts.shape
    rows = packed[:, : sequences * (1 + depth)].unflatten(1, (sequences, -1))[..., 1:]
    rows[_IDS], rows[_ROUTED] = drafts.clamp(min=0), drafts
