"""Runs a model's MTP head on one rank: keeps its KV in step with the model's, and drafts with it.

The head's input at a position is that position's token and the model's hidden state of the token before it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from stoker.engine.batch import pack, routed_batch
from stoker.engine.step import Step
from stoker.hardware.device import Device, SideStream
from stoker.kernels.ops import Batch
from stoker.layers.forward_context import ForwardContext
from stoker.layers.mtp import MtpHead
from stoker.state.pool import StatePool

ContextOf = Callable[..., ForwardContext]  # takes a decode step's packed tensor and `query_lens`


class MtpRunner:
    def __init__(self, device: Device, head: MtpHead, pool: StatePool) -> None:
        self._device, self._head, self._pool = device, head, pool
        self.aside = SideStream(device)
        # By state row: the hidden state of the last token that has KV. One more row takes what padding writes.
        self._last_hidden = pool.lengths.new_zeros(len(pool.lengths) + 1, head.hidden_width, dtype=torch.bfloat16)
        self._passes: dict[int, tuple[_HeadPass, Callable[[], None]]] = {}  # by batch size, with what runs each
        self._captured_sizes: list[int] = []

    def start_sequence(self, row: int) -> None:
        """A cached prefix has no hidden state, so the head's first entry after it is made from zeros, as at position 0.

        That can cost a draft, but never changes an answer.
        """
        self._last_hidden[row].zero_()

    def fill(self, ctx: ForwardContext, residual: Tensor) -> None:
        """Stores the head's KV for the tokens of a forward pass that gave `residual`."""
        hidden = self._head.hidden(ctx.kernels, residual)
        shifted, batch = torch.empty_like(hidden), ctx.batch

        def shift() -> None:
            firsts = batch.starts[:-1].long()
            shifted[1:] = hidden[:-1]
            shifted.index_copy_(0, firsts, self._last_hidden[batch.rows[firsts]])

        ctx.kernels.in_torch(shift)
        self._head.fill(ctx, shifted)
        ctx.advance(lambda accepted: ctx.kernels.in_torch(partial(self._keep_last, hidden, accepted)))

    def prepare(self, batch_size: int, context_of: ContextOf, *, capture: bool) -> None:
        """Sets up drafting for batches of up to this size."""
        one = _HeadPass(self._device, self._head, batch_size, context_of)
        self._passes[batch_size] = one, one.context.kernels.capture(one.run) if capture else one.run
        if capture:
            self._captured_sizes.append(batch_size)

    def drop_graphs(self) -> None:
        self._passes = {size: (one, one.run) for size, (one, _) in self._passes.items()}

    def capture_again(self) -> None:
        for size in self._captured_sizes:
            one, _ = self._passes[size]
            self._passes[size] = one, one.context.kernels.capture(one.run)

    def rehearse(self, batch_size: int, context_of: ContextOf) -> None:
        """For warm-up: runs the head once, on padding."""
        _HeadPass(self._device, self._head, batch_size, context_of).run()

    def draft(self, step: Step) -> Tensor:
        """Returns the head's drafts as `StepDrafts.tokens` has them. Call it before the step's forward pass."""
        count, pool = len(step.sequences), self._pool
        one, run = self._passes[min(size for size in self._passes if size >= count)]
        firsts = [replace(sequence, query_len=1, drafts=None) for sequence in step.sequences]
        one.packed.copy_(self._device.staged(pack(firsts, [1] * len(one.hidden))), non_blocking=True)
        one.context.kernels.resolve_batch(one.context.batch, pool.last_tokens, pool.lengths.clone())
        torch.index_select(self._last_hidden, 0, one.context.batch.rows, out=one.hidden)
        assert step.sequences[0].drafts
        one.headroom.fill_(1 / max(step.sequences[0].drafts.min_confidence, 1e-30))
        drafts = torch.full((count, step.sequences[0].query_len - 1), -1, device=self._device.torch)
        for depth in range(step.head_depth):
            run()
            drafts[:, depth] = one.routed[:count]
        return drafts

    def _keep_last(self, hidden: Tensor, batch: Batch) -> None:
        firsts = batch.starts[:-1].long()
        rows, positions = batch.rows[firsts].long(), batch.positions[firsts]
        lasts = (firsts + self._pool.lengths[rows] - 1 - positions).clamp_(0, len(hidden) - 1)
        self._last_hidden.index_copy_(0, rows.where(positions >= 0, len(self._last_hidden) - 1), hidden[lasts])


class _HeadPass:
    """One pass of the head over a token of each sequence. It turns its own inputs into those of the next depth."""

    def __init__(self, device: Device, head: MtpHead, batch_size: int, context_of: ContextOf) -> None:
        self._head = head
        self.packed = pack([], [1] * batch_size).to(device.torch)
        self.hidden = torch.zeros(batch_size, head.hidden_width, dtype=torch.bfloat16, device=device.torch)
        # The product of the drafts' probabilities so far, divided by the least that is worth verifying.
        self.headroom = torch.zeros(batch_size, device=device.torch)
        context = context_of(self.packed, query_lens=[1] * batch_size)
        routed = routed_batch(self.packed, context.batch)
        self.context = replace(context, routed_batch=routed)
        self.routed = routed.positions  # after a pass: the draft, or -1 once the sequence has run out of headroom

    def run(self) -> None:
        batch = self.context.batch
        logits, hidden = self._head.draft(self.context, self.hidden)
        self.context.experts.end_step()

        def advance() -> None:
            confidence, tokens = logits.softmax(-1).max(-1)
            self.headroom.mul_(confidence)
            self.routed.copy_(tokens.where((self.headroom >= 1) & (batch.positions >= 0), -1))
            self.hidden.copy_(hidden)
            batch.ids.copy_(tokens)
            batch.rope_positions.add_(batch.positions >= 0)
            batch.positions.add_(batch.positions >= 0)

        self.context.kernels.in_torch(advance)
