"""A step as plain data, which every rank gets, and from that its `Batch`, through one copy to the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.engine.scheduler import Chunk
from stoker.formats.base import round_up
from stoker.kernels.ops import Batch
from stoker.state.pool import WindowEntries
from stoker.state.windows import Span

_FIELDS = 7


class Order(NamedTuple):
    """What the device needs of a chunk."""

    span: Span
    ids: list[int]  # none if its one token is still being sampled
    trace_offset: int
    first_new_page: int
    new_pages: list[int]
    samples: bool
    scored: range  # positions in the prompt whose logits are wanted

    @classmethod
    def of(cls, chunk: Chunk) -> "Order":
        request, span = chunk.request, Span(chunk.row, chunk.start, chunk.end, chunk.checkpoint, chunk.marks)
        scored = range(chunk.start, min(chunk.end, request.prompt_tokens - 1) * request.scores_prompt)
        ids, pages = request.tokens[chunk.start : chunk.end], (chunk.first_new_page, chunk.new_pages)
        return cls(span, ids, request.trace_offset, *pages, chunk.samples, scored)

    @property
    def tokens(self) -> int:
        return self.span.end - self.span.start


class Orders(NamedTuple):
    sequences: Sequence[Order]
    windows: WindowEntries
    turn: int | None  # which of the decode schedules runs it, if it is one token of every sequence
    lent: frozenset[int] | None  # the blocks of the pool that the cache has from now on, if those have changed

    @property
    def is_decode(self) -> bool:
        return self.turn is not None

    @property
    def spans(self) -> list[Span]:
        return [order.span for order in self.sequences]

    @property
    def tokens(self) -> int:
        return sum(order.tokens for order in self.sequences)


def pack(orders: Sequence[Order], padding: int, trace_tokens: int) -> Tensor:
    """The batch's tensors as the rows of one host tensor. `padding` adds sequences of one token that do nothing."""
    counts = [order.tokens for order in orders] + [1] * padding
    packed = np.zeros((_FIELDS, round_up(sum(counts) + 1, 4)), np.int32)  # rows stay 16-byte aligned
    trace_rows, ids, positions, rope_positions, rows, checkpoints, starts = packed
    starts[1 : len(counts) + 1] = np.cumsum(counts)
    positions[:] = checkpoints[:] = -1
    for order, first in zip(orders, starts, strict=False):
        own, (row, start, end, _, marks) = slice(first, first + order.tokens), order.span
        ids[own] = order.ids or -1
        positions[own] = rope_positions[own] = np.arange(start, end)
        rows[own] = row
        trace_rows[own] = (positions[own] + order.trace_offset) % trace_tokens
        for place, marked in marks.items():
            if place < end:  # `StatePool.after_step` takes one at the end
                checkpoints[first + place - 1 - start] = marked
    return torch.from_numpy(packed)


def pack_prompt(order: Order, size: int, trace_tokens: int) -> Tensor:
    """One sequence at the end of `size` tokens. Those before it belong to no sequence."""
    packed = pack([order], size - order.tokens, trace_tokens).roll(size - order.tokens, 1)
    packed[-1, :2] = torch.tensor([size - order.tokens, size])
    return packed


def view(packed: Tensor, counts: Sequence[int]) -> Batch:
    """The batch inside a packed tensor, given each sequence's number of tokens."""
    ids, positions, rope_positions, rows, checkpoints = packed[1:-1, : sum(counts)]
    starts = packed[-1, : len(counts) + 1]
    return Batch(ids, positions, rope_positions, rows, starts, checkpoints, counts.count(1), max(counts))
