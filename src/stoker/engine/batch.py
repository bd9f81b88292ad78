"""Turns a `Step` into its `Batch`. The batch's tensors are rows of one packed tensor, so one copy uploads them all."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stoker.engine.step import Mode, ScheduledSequence, Step
from stoker.formats.base import round_up
from stoker.hardware.device import Device
from stoker.kernels.ops import Batch
from stoker.layers.images import AxisOffsets, ImageRun, StepImages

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
    positions[:] = rope_positions[:] = snapshot_rows[:] = -1
    for sequence, first in zip(sequences, starts, strict=False):
        tokens = slice(first, first + sequence.query_len)
        ids[tokens] = sequence.token_ids or -1
        positions[tokens] = np.arange(sequence.start, sequence.end)
        rope_positions[tokens] = positions[tokens] + sequence.rope_shift
        rows[tokens] = sequence.row
        for position, row in sequence.snapshot_rows.items():
            if position < sequence.end:  # the runner copies a snapshot at the very end, after the forward pass
                snapshot_rows[first + position - 1 - sequence.start] = row
    routed[:] = positions
    return torch.from_numpy(packed)


def unpack(packed: Tensor, mode: Mode, query_lens: Sequence[int], has_drafts: bool = False) -> Batch:
    """Returns the batch whose tensors are views of `packed`."""
    ids, positions, rope_positions, rows, snapshot_rows = packed[:_ROUTED, : sum(query_lens)]
    starts = packed[-1, : len(query_lens) + 1]
    decode = (len(query_lens), sum(query_lens)) if mode is Mode.DECODE else (query_lens.count(1),) * 2
    return Batch(ids, positions, rope_positions, rows, starts, snapshot_rows, *decode, max(query_lens), has_drafts)


def upload_images(step: Step, device: Device) -> StepImages | None:
    """Returns the step's images on the device, if it has any."""
    if not (chunk := next((sequence.images for sequence in step.sequences if sequence.images), None)):
        return None
    runs, offsets, first = [], np.zeros((2, step.num_tokens, 3), np.float32), 0
    for sequence in step.sequences:
        images, length = sequence.images, sequence.query_len
        for at, embeddings in images.runs if images else ():
            runs.append(ImageRun(first + at, device.upload(embeddings), sequence.row, sequence.start + at))
        if images and images.rope_offsets is not None:
            offsets[:, first : first + length] = images.rope_offsets[-length:], images.rope_offsets[:length]
        first += length
    tokens, entries = device.upload(torch.from_numpy(offsets))
    axes = AxisOffsets(tokens, entries, sections) if (sections := chunk.rules.rope_sections) else None
    return StepImages(runs, axes, chunk.rules.is_bidirectional)


def routed_batch(packed: Tensor, batch: Batch) -> Batch:
    """Returns the batch as routers see it. They read only the sign of a position: -1 routes to no expert."""
    return replace(batch, positions=packed[_ROUTED, : len(batch.ids)])


def insert_drafts(packed: Tensor, drafts: Tensor) -> None:
    """Writes `StepDrafts.tokens` after each sequence's first token, on the device."""
    sequences, depth = drafts.shape
    rows = packed[:, : sequences * (1 + depth)].unflatten(1, (sequences, -1))[..., 1:]
    rows[_IDS], rows[_ROUTED] = drafts.clamp(min=0), drafts
