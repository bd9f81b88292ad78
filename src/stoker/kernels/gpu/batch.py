"""Completes a step's batch with the tokens and lengths that only the device knows."""

import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.chain import ChainedKernel, wait_for_previous
from stoker.kernels.ops import Batch


@ChainedKernel
@triton.jit
def _resolve_batch(
    ids: tl.tensor, positions: tl.tensor, rope_positions: tl.tensor, rows: tl.tensor, starts: tl.tensor,
    last_tokens: tl.tensor, lengths: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each program handles one sequence."""
    wait_for_previous(True)
    start, end = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    if start >= end:
        return
    first_position, row = tl.load(positions + start), tl.load(rows + start)
    if first_position < 0:
        return
    is_pending, last_position = tl.load(ids + start) == -1, tl.load(positions + end - 1)
    shift = tl.where(is_pending, tl.load(lengths + row) - first_position, 0)
    tl.debug_barrier()  # every thread reads those scalars before any thread overwrites them
    tl.store(lengths + row, last_position + shift + 1)
    if is_pending:
        tl.store(ids + start, tl.load(last_tokens + row))
        for first in range(start, end, BLOCK):
            at = first + tl.arange(0, BLOCK)
            tl.store(positions + at, tl.load(positions + at, at < end) + shift, at < end)
            tl.store(rope_positions + at, tl.load(rope_positions + at, at < end) + shift, at < end)


def resolve_batch(batch: Batch, last_tokens: Tensor, lengths: Tensor) -> None:
    tokens = batch.ids, batch.positions, batch.rope_positions, batch.rows
    _resolve_batch[(batch.sequences,)](*tokens, batch.starts, last_tokens, lengths, 32, num_warps=1)
