"""What a rank does once a step's drafts have been judged: it advances recurrent state by the accepted tokens."""

from dataclasses import replace

import torch
from torch import Tensor

from stoker.kernels.ops import Batch
from stoker.layers.forward_context import ForwardContext


def rewind(ctx: ForwardContext, lengths: Tensor) -> None:
    """Ends a forward pass with drafts by setting each length as if all were rejected. That is all that KV needs."""
    batch = ctx.batch
    rows, positions = batch.rows[:: batch.max_query_len], batch.positions[:: batch.max_query_len]
    ctx.kernels.in_torch(lambda: lengths.index_add_(0, rows, (positions >= 0).int(), alpha=1 - batch.max_query_len))


def accepted_batch(batch: Batch) -> Batch:
    """Returns the batch for `apply_accepted` to fill."""
    return replace(batch, positions=torch.full_like(batch.positions, -1), has_drafts=False)


def apply_accepted(ctx: ForwardContext, accepted: Batch, lengths: Tensor) -> None:
    """Runs the updates that the layers have put off, once `lengths` count the accepted drafts."""
    positions, rows = ctx.batch.positions, ctx.batch.rows
    # This ends with a plain copy, so no chained kernel can start and read the positions before they are written.
    ctx.kernels.in_torch(lambda: accepted.positions.copy_(positions.where(positions < lengths[rows], -1)))
    for update in ctx.deferred or ():
        update(accepted)
