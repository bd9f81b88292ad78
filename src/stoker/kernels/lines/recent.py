"""Reads back what `keep_recent` has kept, in torch ops that a graph can hold."""

import torch
from torch import Tensor

from stoker.kernels.ops import Batch


def earlier_rows(x: Tensor, batch: Batch, recent: Tensor, age: int, before_start: float = 0.0) -> Tensor:
    """For each token, the row of `x` that its sequence had `age` positions before."""
    tokens, positions = (torch.arange(len(x), device=x.device) - age).clamp(min=0), batch.positions - age
    in_step = (batch.rows[tokens] == batch.rows) & (batch.positions[tokens] == positions)
    rows = torch.where(in_step[:, None], x[tokens], recent[batch.rows, positions % recent.shape[1]])
    return rows.masked_fill_(positions[:, None] < 0, before_start)
