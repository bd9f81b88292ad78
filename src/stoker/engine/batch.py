"""Turns a step's chunks into a `Batch`, through one buffer and so one copy to the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stoker.engine.scheduler import Chunk
from stoker.formats.base import round_up
from stoker.kernels.ops import Batch

_FIELDS = 6


def pack(chunks: Sequence[Chunk], padding: int, trace_tokens: int) -> Tensor:
    """The batch's tensors as the rows of one host tensor. `padding` adds sequences of one token that do nothing."""
    counts = [chunk.tokens for chunk in chunks] + [1] * padding
    packed = np.zeros((_FIELDS, round_up(sum(counts) + 1, 4)), np.int32)  # rows stay 16-byte aligned
    ids, positions, rows, trace_rows, checkpoints, starts = packed
    starts[1 : len(counts) + 1] = np.cumsum(counts)
    positions[:] = checkpoints[:] = -1
    for chunk, start in zip(chunks, starts, strict=False):
        span, request = slice(start, start + chunk.tokens), chunk.request
        ids[span] = request.tokens[chunk.start : chunk.end] or -1 - chunk.row
        positions[span] = np.arange(chunk.start, chunk.end)
        rows[span] = chunk.row
        trace_rows[span] = (positions[span] + request.trace_offset) % trace_tokens
        for place, row in chunk.marks.items():
            if place < chunk.end:  # `StatePool.after_step` takes one at the end
                checkpoints[start + place - 1 - chunk.start] = row
    return torch.from_numpy(packed)


def pack_prompt(chunk: Chunk, size: int, trace_tokens: int) -> Tensor:
    """One sequence at the end of `size` tokens. Those before it belong to no sequence."""
    packed = pack([chunk], size - chunk.tokens, trace_tokens).roll(size - chunk.tokens, 1)
    packed[-1, :2] = torch.tensor([size - chunk.tokens, size])
    return packed


def view(packed: Tensor, counts: Sequence[int]) -> Batch:
    """The batch inside a packed tensor, given each sequence's number of tokens."""
    ids, positions, rows, trace_rows, checkpoints = packed[:-1, : sum(counts)]
    starts = packed[-1, : len(counts) + 1]
    return Batch(ids, positions, rows, starts, trace_rows, checkpoints, counts.count(1), max(counts))
