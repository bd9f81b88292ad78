"""Gated DeltaNet. Decode tokens run the recurrence here, and prompts run the chunked form in `delta_chunks.py`.

Both forms write each head's readout, which is its query times its state, without the query's scale. Many programs read
the same part of a convolution's tail, so the tails are written only by the last launch, which normalises the readouts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.chain import ChainedKernel, launch_next_early, wait_for_previous
from stoker.kernels.gpu.delta_chunks import run_prompts
from stoker.kernels.gpu.delta_inputs import beta_and_log_decay, key_head_of, l2_normalise, load_logits, silu
from stoker.kernels.gpu.numerics import to_bf16, to_f16
from stoker.kernels.ops import Batch, DeltaRule

# State rows per program, which makes 512 programs for 32 heads of 128. A program is one warp, so its sums need no
# shared memory.
_STEP_ROWS = 8
_WARP = tl.constexpr(32)
_NORM_HEADS = 8


@triton.jit
def _load_convolution(
    tail: tl.tensor, filters: tl.tensor, position: tl.tensor, channels: tl.tensor, SHAPE: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """Returns the inputs before `position` and the filter's taps, the oldest first."""
    KEPT: tl.constexpr = SHAPE.taps - 1
    earlier, taps = (), ()  # type: (tuple, tuple)
    for tap in tl.static_range(KEPT):
        kept = tl.load(tail + (position + tap) % KEPT * SHAPE.channels + channels)
        earlier += (tl.where(position + tap >= KEPT, kept, 0.0),)
    for tap in tl.static_range(KEPT + 1):
        taps += (tl.load(filters + tap * SHAPE.channels + channels),)
    return earlier, taps


@triton.jit
def _convolve(earlier: tl.tuple, x: tl.tensor, taps: tl.tuple) -> tuple[tl.tensor, tl.tuple]:
    """Returns the activated convolution for the input `x`, and the inputs that come before the next token."""
    inputs, later = earlier + (x,), ()  # type: (tuple, tuple)  # noqa: RUF005 (Triton cannot unpack into a tuple)
    total = inputs[0] * taps[0]
    for tap in tl.static_range(1, len(taps)):
        total = tl.fma(inputs[tap], taps[tap], total)
        later += (inputs[tap],)
    return silu(total), later


@ChainedKernel
@triton.jit(do_not_specialize=["has_several", "advances"])
def _delta_step(
    projected: tl.tensor, readouts: tl.tensor, positions: tl.tensor, rows: tl.tensor, recurrent: tl.tensor,
    filters: tl.tensor, rates: tl.tensor, biases: tl.tensor, starts: tl.tensor, has_several: tl.int32,
    advances: tl.int32, ROW_STRIDE: tl.constexpr, SHAPE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Advances BLOCK rows of one head's state by a sequence's tokens, with the state in registers.

    What earlier steps wrote is loaded before the wait. Every token runs the same instructions, so its result does not
    depend on how tokens form steps.
    """
    head, sequence = tl.program_id(1), tl.program_id(2)
    start = tl.load(starts + sequence, has_several != 0, sequence)
    end = tl.load(starts + sequence + 1, has_several != 0, sequence + 1)
    position, row = tl.load(positions + start), tl.load(rows + start)
    if position < 0:
        wait_for_previous(True)
        return
    later = start + 1 + tl.arange(0, _WARP)  # a decode sequence has fewer tokens than that
    end = start + 1 + tl.sum((tl.load(positions + later, later < end, -1) >= 0).to(tl.int32))  # without padding
    K: tl.constexpr = SHAPE.key_dim
    cols = tl.arange(0, K)[None, :]
    first_lane = head * SHAPE.value_dim + tl.program_id(0) * BLOCK
    lanes = first_lane + tl.arange(0, BLOCK)[:, None]
    x, own_state = projected + start * SHAPE.projections, recurrent + row.to(tl.int64) * ROW_STRIDE
    state = tl.where(position > 0, tl.load(own_state + lanes * K + cols), 0.0)
    tail, q_at = own_state + SHAPE.state_floats, key_head_of(head, SHAPE) * K + cols
    # Each thread convolves one of the values. In the state's layout, it would need registers for all BLOCK of them.
    k_at, v_at = q_at + SHAPE.key_width, 2 * SHAPE.key_width + first_lane + tl.arange(0, _WARP) % BLOCK
    q_earlier, q_taps = _load_convolution(tail, filters, position, q_at, SHAPE)
    k_earlier, k_taps = _load_convolution(tail, filters, position, k_at, SHAPE)
    v_earlier, v_taps = _load_convolution(tail, filters, position, v_at, SHAPE)
    rate, bias = tl.load(rates + head), tl.load(biases + head)

    wait_for_previous(True)
    q_in, k_in, v_in = tl.load(x + q_at), tl.load(x + k_at), tl.load(x + v_at)
    logits = load_logits(x, True, head, SHAPE)
    for token in range(start, end):
        q, q_earlier = _convolve(q_earlier, q_in, q_taps)
        k, k_earlier = _convolve(k_earlier, k_in, k_taps)
        v, v_earlier = _convolve(v_earlier, v_in, v_taps)
        beta, log_decay = beta_and_log_decay(logits, rate, bias)
        x += tl.where(token + 1 < end, SHAPE.projections, 0)  # the next token's inputs arrive while this one runs
        q_in, k_in, v_in = tl.load(x + q_at), tl.load(x + k_at), tl.load(x + v_at)
        logits = load_logits(x, True, head, SHAPE)

        q, k, v = l2_normalise(q), l2_normalise(k), tl.max(tl.reshape(v, (_WARP // BLOCK, BLOCK)), 0)[:, None]
        state *= tl.exp(log_decay)
        state += (v - tl.sum(state * k, 1, keep_dims=True)) * beta * k
        tl.store(readouts + token * SHAPE.value_width + lanes, to_f16(tl.sum(state * q, 1, keep_dims=True)))
    tl.debug_barrier()  # where a tile is small, several threads load each entry
    if advances != 0:
        tl.store(own_state + lanes * K + cols, state)


@ChainedKernel
@triton.jit(do_not_specialize=["advances"])
def _delta_finish(
    projected: tl.tensor, readouts: tl.tensor, positions: tl.tensor, rows: tl.tensor, recurrent: tl.tensor,
    norm: tl.tensor, eps: tl.float32, scale: tl.float32, out: tl.tensor, advances: tl.int32,
    ROW_STRIDE: tl.constexpr, SHAPE: tl.constexpr, HEADS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Normalises and gates HEADS of a token's readouts, and saves CHANNELS of its inputs if they belong in the tail."""
    launch_next_early()
    token, part = tl.program_id(0), tl.program_id(1)
    position, row = tl.load(positions + token), tl.load(rows + token)
    V: tl.constexpr = SHAPE.value_dim
    cols = tl.arange(0, V)[None, :]
    at = (part * HEADS + tl.arange(0, HEADS)[:, None]) * V + cols
    x, mask = projected + token * SHAPE.projections, at < SHAPE.value_width
    KEPT: tl.constexpr = SHAPE.taps - 1
    later = tl.minimum(token + KEPT, tl.num_programs(0) - 1)
    ends = (tl.load(rows + later) != row) | (tl.load(positions + later) != position + KEPT)
    channels = part * CHANNELS + tl.arange(0, CHANNELS)
    keeps = channels < tl.where(ends & (position >= 0), advances * SHAPE.channels, 0)
    weights = tl.load(norm + cols)

    wait_for_previous(True)
    gates, inputs = tl.load(x + SHAPE.channels + at, mask, 0.0), tl.load(x + channels, keeps)
    readout = tl.load(readouts + token * SHAPE.value_width + at, mask, 0.0).to(tl.float32) * scale
    readout *= tl.rsqrt(tl.sum(readout * readout, 1, keep_dims=True) / V + eps) * weights
    readout *= tl.sigmoid(gates) if SHAPE.sigmoid_gate else silu(gates)
    tl.store(out + token * SHAPE.value_width + at, to_bf16(tl.where(position >= 0, readout, 0.0)), mask)
    tail = recurrent + row.to(tl.int64) * ROW_STRIDE + SHAPE.state_floats
    tl.store(tail + position % KEPT * SHAPE.channels + channels, inputs, keeps)


def delta_net(projected: Tensor, batch: Batch, recurrent: Tensor, rule: DeltaRule) -> Tensor:
    shape = rule.shape
    readouts = projected.new_empty(len(projected), shape.value_width, dtype=torch.float16)
    tensors = projected, readouts, batch.positions, batch.rows, recurrent
    layout = int(not batch.has_drafts), recurrent.stride(0), shape
    if batch.decode_sequences:
        grid = shape.value_dim // _STEP_ROWS, shape.value_heads, batch.decode_sequences
        sequences = batch.starts, int(batch.max_decode_query_len > 1)
        _delta_step[grid](*tensors, rule.filters, rule.rates, rule.biases, *sequences, *layout, _STEP_ROWS, num_warps=1)
    if batch.has_prompts:
        run_prompts(projected, batch, recurrent, rule, readouts)
    out = torch.empty_like(readouts, dtype=torch.bfloat16)
    parts = triton.cdiv(shape.value_heads, _NORM_HEADS)
    block = _NORM_HEADS, triton.next_power_of_2(triton.cdiv(shape.channels, parts))
    _delta_finish[len(out), parts](*tensors, rule.norm, rule.eps, shape.key_dim**-0.5, out, *layout, *block)
    return out
