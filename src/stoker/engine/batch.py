"""Turns a `Step` into its `Batch`. The batch's tensors are rows of one packed tensor, so one copy uploads them all."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stoker.engine.step import Mode, ScheduledSequence
from stoker.formats.base import round_up
from stoker.kernels.ops import Batch

_FIELDS = 6


def pack(sequences: Sequence[ScheduledSequence], query_lens: Sequence[int]) -> Tensor:
    """Returns the packed tensor, on the host, of a batch with room for sequences of `query_lens`.

    A CUDA graph's batch may be larger than `sequences` need. Their tokens come first, and the rest is padding.
    """
    packed = np.zeros((_FIELDS, round_up(sum(query_lens) + 1, 4)), np.int32)  # each field stays 16-byte aligned
    ids, positions, rope_positions, rows, snapshot_rows, starts = packed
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
    return torch.from_numpy(packed)


def unpack(packed: Tensor, mode: Mode, query_lens: Sequence[int]) -> Batch:
    """Returns the batch whose tensors are views of `packed`."""
    ids, positions, rope_positions, rows, snapshot_rows = packed[:-1, : sum(query_lens)]
    starts = packed[-1, : len(query_lens) + 1]
    decode = (len(query_lens), sum(query_lens)) if mode is Mode.DECODE else (query_lens.count(1),) * 2
    return Batch(ids, positions, rope_positions, rows, starts, snapshot_rows, *decode, max(query_lens))
