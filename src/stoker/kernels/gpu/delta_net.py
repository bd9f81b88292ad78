"""Gated DeltaNet. Single tokens run the recurrence here, and prompts run the chunked form in `delta_chunks.py`.

Both forms write each head's readout, which is its query times its state, without the query's scale. Many programs read
the same part of a convolution's tail, so the tails are written only by the last launch, which normalises the readouts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.chain import ChainedKernel, wait_for_previous
from stoker.kernels.gpu.delta_chunks import run_prompts
from stoker.kernels.gpu.delta_inputs import beta_and_log_decay, key_head_of, l2_normalise, silu
from stoker.kernels.gpu.numerics import to_bf16, to_f16
from stoker.kernels.ops import Batch, DeltaRule

# State rows per program, which makes 512 programs for 32 heads of 128. A program is one warp, so its sums need no
# shared memory.
_STEP_ROWS = 8
_NORM_HEADS = 8


@triton.jit
def _convolve_tail(
    tail: tl.tensor, filters: tl.tensor, position: tl.tensor, channels: tl.tensor, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns what the earlier tokens add to the convolution, and the filter tap for the new token."""
    KEPT: tl.constexpr = SHAPE.taps - 1
    total = tl.zeros(channels.shape, tl.float32)
    for tap in tl.static_range(KEPT):
        earlier = tl.load(tail + (position + tap) % KEPT * SHAPE.channels + channels)
        total += tl.where(position + tap >= KEPT, earlier, 0.0) * tl.load(filters + tap * SHAPE.channels + channels)
    return total, tl.load(filters + KEPT * SHAPE.channels + channels)


@ChainedKernel
@triton.jit
def _delta_step(
    projected: tl.tensor, readouts: tl.tensor, positions: tl.tensor, rows: tl.tensor, recurrent: tl.tensor,
    filters: tl.tensor, rates: tl.tensor, biases: tl.tensor,
    ROW_STRIDE: tl.constexpr, SHAPE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Advances BLOCK rows of one head's state by one token. What earlier steps wrote is loaded before the wait."""
    head, token = tl.program_id(1), tl.program_id(2)
    position, row = tl.load(positions + token), tl.load(rows + token)
    if position < 0:
        wait_for_previous(True)
        return
    K: tl.constexpr = SHAPE.key_dim
    cols = tl.arange(0, K)[None, :]
    lanes = head * SHAPE.value_dim + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    x, own_state = projected + token * SHAPE.projections, recurrent + row.to(tl.int64) * ROW_STRIDE
    state = tl.load(own_state + lanes * K + cols)
    tail, q_at = own_state + SHAPE.state_floats, key_head_of(head, SHAPE) * K + cols
    k_at, v_at = q_at + SHAPE.key_width, lanes + 2 * SHAPE.key_width
    q, q_filter = _convolve_tail(tail, filters, position, q_at, SHAPE)
    k, k_filter = _convolve_tail(tail, filters, position, k_at, SHAPE)
    v, v_filter = _convolve_tail(tail, filters, position, v_at, SHAPE)

    wait_for_previous(True)
    q, k = silu(q + q_filter * tl.load(x + q_at)), silu(k + k_filter * tl.load(x + k_at))
    v = silu(v + v_filter * tl.load(x + v_at))
    beta, log_decay = beta_and_log_decay(x, position >= 0, head, rates, biases, SHAPE)
    q, k = l2_normalise(q), l2_normalise(k)

    state = tl.where(position > 0, state * tl.exp(log_decay), 0.0)
    state += (v - tl.sum(state * k, 1, keep_dims=True)) * beta * k
    tl.debug_barrier()  # where a tile is small, several threads load each entry
    tl.store(own_state + lanes * K + cols, state)
    tl.store(readouts + token * SHAPE.value_width + lanes, to_f16(tl.sum(state * q, 1, keep_dims=True)))


@ChainedKernel
@triton.jit
def _delta_finish(
    projected: tl.tensor, readouts: tl.tensor, positions: tl.tensor, rows: tl.tensor, recurrent: tl.tensor,
    norm: tl.tensor, eps: tl.float32, scale: tl.float32, out: tl.tensor,
    ROW_STRIDE: tl.constexpr, SHAPE: tl.constexpr, HEADS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Normalises and gates HEADS of a token's readouts, and saves CHANNELS of its inputs if they belong in the tail."""
    wait_for_previous(True)
    token, part = tl.program_id(0), tl.program_id(1)
    position, row = tl.load(positions + token), tl.load(rows + token)
    V: tl.constexpr = SHAPE.value_dim
    cols = tl.arange(0, V)[None, :]
    at = (part * HEADS + tl.arange(0, HEADS)[:, None]) * V + cols
    x, mask = projected + token * SHAPE.projections, at < SHAPE.value_width
    gates = tl.load(x + SHAPE.channels + at, mask, 0.0)
    readout = tl.load(readouts + token * SHAPE.value_width + at, mask, 0.0).to(tl.float32) * scale

    KEPT: tl.constexpr = SHAPE.taps - 1
    later = tl.minimum(token + KEPT, tl.num_programs(0) - 1)
    ends = (tl.load(rows + later) != row) | (tl.load(positions + later) != position + KEPT)
    channels = part * CHANNELS + tl.arange(0, CHANNELS)
    keeps = channels < tl.where(ends & (position >= 0), SHAPE.channels, 0)
    inputs = tl.load(x + channels, keeps)

    readout *= tl.rsqrt(tl.sum(readout * readout, 1, keep_dims=True) / V + eps) * tl.load(norm + cols)
    readout *= tl.sigmoid(gates) if SHAPE.sigmoid_gate else silu(gates)
    tl.store(out + token * SHAPE.value_width + at, to_bf16(tl.where(position >= 0, readout, 0.0)), mask)
    tail = recurrent + row.to(tl.int64) * ROW_STRIDE + SHAPE.state_floats
    tl.store(tail + position % KEPT * SHAPE.channels + channels, inputs, keeps)


def delta_net(projected: Tensor, batch: Batch, recurrent: Tensor, rule: DeltaRule) -> Tensor:
    shape, singles = rule.shape, batch.single_token_sequences
    readouts = projected.new_empty(len(projected), shape.value_width, dtype=torch.float16)
    tensors, layout = (projected, readouts, batch.positions, batch.rows, recurrent), (recurrent.stride(0), shape)
    if singles:
        grid = shape.value_dim // _STEP_ROWS, shape.value_heads, singles
        _delta_step[grid](*tensors, rule.filters, rule.rates, rule.biases, *layout, _STEP_ROWS, num_warps=1)
    if singles < batch.sequences:
        run_prompts(projected, batch, recurrent, rule, readouts)
    out = torch.empty_like(readouts, dtype=torch.bfloat16)
    parts = triton.cdiv(shape.value_heads, _NORM_HEADS)
    block = _NORM_HEADS, triton.next_power_of_2(triton.cdiv(shape.channels, parts))
    _delta_finish[len(out), parts](*tensors, rule.norm, rule.eps, shape.key_dim**-0.5, out, *layout, *block)
    return out
