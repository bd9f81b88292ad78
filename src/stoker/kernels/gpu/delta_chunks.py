"""The Gated DeltaNet over prompts, in chunks of tokens, so that tensor cores do the work.

Let S be the state before a chunk, [key_dim, value_dim], and f[i, j] the decay from token j to token i. Token i
adds the outer product of its key and a change c[i], which depends on the changes before it:

    c[i] = beta[i] * (v[i] - f[i, start] k[i] S - sum over j < i of f[i, j] (k[i] · k[j]) c[j])
    readout[i] = f[i, start] q[i] S + sum over j <= i of f[i, j] (q[i] · k[j]) c[j]

The first equation is a triangular system whose matrix does not involve S. So all chunks' matrices are inverted in
parallel, and only five small matmuls per chunk remain sequential. Operands are FP16; the state and all sums are
float32.

Chunks start at multiples of their size, wherever a step starts, so a snapshot always falls between two chunks.
"""

import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.delta_inputs import beta_and_log_decay, key_head_of, l2_normalise, load_logits, silu
from stoker.kernels.gpu.launch import Kernel
from stoker.kernels.gpu.numerics import to_f16
from stoker.kernels.ops import DELTA_CHUNK_TOKENS, Batch, DeltaRule

_CHUNK = tl.constexpr(DELTA_CHUNK_TOKENS)
_DOUBLINGS = tl.constexpr(DELTA_CHUNK_TOKENS.bit_length() - 1)
_CONVOLVED_TOKENS = 16  # per program
_SCAN_COLS = 32  # state columns per program, which makes 128 programs for one sequence with 32 heads of 128


@Kernel
@triton.jit(do_not_specialize=["first_sequence"])
def _delta_convolve(
    projected: tl.tensor, mixed: tl.tensor, filters: tl.tensor,
    positions: tl.tensor, rows: tl.tensor, snapshot_rows: tl.tensor, recurrent: tl.tensor, ROW_STRIDE: tl.constexpr,
    starts: tl.tensor, first_sequence: tl.int32, SHAPE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Convolves a head's channels for BLOCK tokens, and writes snapshots' tails. Queries and keys get unit length."""
    sequence = first_sequence + tl.program_id(2)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if start + tl.program_id(1) * BLOCK >= end:
        return
    K: tl.constexpr = SHAPE.key_dim
    KEPT: tl.constexpr = SHAPE.taps - 1
    index = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    channels = tl.program_id(0) * K + tl.arange(0, K)[None, :]
    live = (start + index < end) & (channels < SHAPE.channels)
    position = tl.load(positions + start)
    tail = recurrent + tl.load(rows + start).to(tl.int64) * ROW_STRIDE + SHAPE.state_floats
    snapshot_row = tl.load(snapshot_rows + start + index, start + index < end, -1)
    copy = recurrent + snapshot_row.to(tl.int64) * ROW_STRIDE + SHAPE.state_floats
    total = tl.zeros((BLOCK, K), tl.float32)
    for tap in tl.static_range(KEPT + 1):
        source = index + (tap - KEPT)
        x = tl.load(projected + (start + source) * SHAPE.projections + channels, live & (source >= 0), 0.0)
        in_tail = (position + index + tap) % KEPT * SHAPE.channels + channels
        if tap < KEPT:
            x += tl.load(tail + in_tail, live & (source < 0) & (position + source >= 0), 0.0)
        if tap > 0:
            tl.store(copy + in_tail, x, live & (snapshot_row >= 0))
        # The mask gives the filter the shape of `x`, and so its layout. Otherwise `x` would pass through shared memory.
        total += x * tl.load(filters + tap * SHAPE.channels + channels, live, 0.0)
    total = silu(total)
    if tl.program_id(0) < 2 * SHAPE.key_heads:
        total = l2_normalise(total)
    tl.store(mixed + (start + index) * SHAPE.channels + channels, to_f16(total), live)


@triton.jit
def _inverse(lower: tl.tensor) -> tl.tensor:
    """Inverts the identity plus `lower`'s strict lower triangle, by doubling the size of the inverted diagonal blocks.

    Every intermediate entry is also an entry of the result. A power series takes as many matmuls, but its terms explode
    when keys repeat.
    """
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    apart = tl.where(i > j, i ^ j, 0)  # its highest bit is the size of the two blocks that an entry joins
    inverse = tl.where(i == j, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in tl.static_range(1, _DOUBLINGS):
        joins, known = tl.where(apart >> level == 1, lower, 0.0).to(tl.float16), inverse.to(tl.float16)
        inverse -= tl.dot(tl.dot(known, joins).to(tl.float16), known)
    return inverse


@Kernel
@triton.jit(do_not_specialize=["first_sequence"])
def _delta_solve(
    projected: tl.tensor, mixed: tl.tensor, rates: tl.tensor, biases: tl.tensor,
    solved: tl.tensor, scores: tl.tensor, log_decays: tl.tensor, positions: tl.tensor,
    starts: tl.tensor, first_sequence: tl.int32, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """Computes one head's two matrices for one chunk, with a row per token, and log f[i, start]."""
    head, sequence = tl.program_id(0), first_sequence + tl.program_id(2)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    first = start - tl.maximum(tl.load(positions + start), 0) % _CHUNK + tl.program_id(1) * _CHUNK
    if first >= end:
        return
    K: tl.constexpr = SHAPE.key_dim
    lanes = tl.arange(0, _CHUNK)
    tokens = first + lanes
    live = (start <= tokens) & (tokens < end)
    queries = mixed + tokens[:, None] * SHAPE.channels + key_head_of(head, SHAPE) * K + tl.arange(0, K)[None, :]
    q, k = tl.load(queries, live[:, None], 0.0), tl.load(queries + SHAPE.key_width, live[:, None], 0.0)
    logits = load_logits(projected + tokens * SHAPE.projections, live, head, SHAPE)
    beta, log_decay = beta_and_log_decay(logits, tl.load(rates + head), tl.load(biases + head))
    beta, log_decay = tl.where(live, beta, 0.0), tl.where(live, log_decay, 0.0)  # zeros leave the state unchanged
    # Below -30 the state is erased either way, and the clamp preserves the sum's precision for the tokens that follow.
    log_decay = tl.cumsum(tl.maximum(log_decay, -30.0), 0)
    decays = tl.exp(tl.where(lanes[:, None] >= lanes[None, :], log_decay[:, None] - log_decay[None, :], -float("inf")))

    at = tokens * SHAPE.value_heads + head
    entries = at[:, None] * _CHUNK + lanes[None, :]
    tl.store(log_decays + at, log_decay, live)
    tl.store(scores + entries, (tl.dot(q, tl.trans(k)) * decays).to(tl.float16), live[:, None])
    inverse = _inverse(tl.dot(k, tl.trans(k)) * decays * beta[:, None])
    tl.store(solved + entries, (inverse * beta[None, :]).to(tl.float16), live[:, None])


@Kernel
@triton.jit(do_not_specialize=["first_sequence"])
def _delta_scan(
    mixed: tl.tensor, readouts: tl.tensor, solved: tl.tensor, scores: tl.tensor, log_decays: tl.tensor,
    positions: tl.tensor, rows: tl.tensor, snapshot_rows: tl.tensor, recurrent: tl.tensor, ROW_STRIDE: tl.constexpr,
    starts: tl.tensor, first_sequence: tl.int32, SHAPE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Carries BLOCK columns of one head's state through a sequence's chunks, in registers."""
    head, sequence = tl.program_id(1), first_sequence + tl.program_id(2)
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    position = tl.load(positions + start)
    if position < 0:  # a padding sequence, whose state row belongs to another
        return
    K: tl.constexpr = SHAPE.key_dim
    lanes, key_cols = tl.arange(0, _CHUNK), key_head_of(head, SHAPE) * K + tl.arange(0, K)[None, :]
    cols = head * SHAPE.value_dim + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    own_state, in_row = recurrent + tl.load(rows + start).to(tl.int64) * ROW_STRIDE, cols * K + tl.arange(0, K)[:, None]
    state = tl.where(position > 0, tl.load(own_state + in_row), 0.0)
    for first in range(start - position % _CHUNK, end, _CHUNK):
        tokens, last = first + lanes, tl.minimum(first + _CHUNK, end) - 1
        is_live = (start <= tokens) & (tokens < end)
        live, at = is_live[:, None], tokens * SHAPE.value_heads + head
        channels, entries = mixed + tokens[:, None] * SHAPE.channels, at[:, None] * _CHUNK + lanes[None, :]
        q, k = tl.load(channels + key_cols, live, 0.0), tl.load(channels + SHAPE.key_width + key_cols, live, 0.0)
        v = tl.load(channels + 2 * SHAPE.key_width + cols, live, 0.0)
        inverse, score = tl.load(solved + entries, live, 0.0), tl.load(scores + entries, live, 0.0)
        log_decay, whole = tl.load(log_decays + at, is_live, 0.0), tl.load(log_decays + last * SHAPE.value_heads + head)
        snapshot_row = tl.load(snapshot_rows + last)

        before, decay = to_f16(state), tl.exp(log_decay)[:, None]
        changes = tl.dot(inverse, to_f16(v.to(tl.float32) - decay * tl.dot(k, before)))
        readout = tl.dot(score, to_f16(changes), decay * tl.dot(q, before))
        state = tl.dot(tl.trans(k), to_f16(changes * tl.exp(whole - log_decay)[:, None]), state * tl.exp(whole))
        tl.store(readouts + tokens[:, None] * SHAPE.value_width + cols, to_f16(readout), live)
        if snapshot_row >= 0:
            tl.store(recurrent + snapshot_row.to(tl.int64) * ROW_STRIDE + in_row, state)
    tl.debug_barrier()
    tl.store(own_state + in_row, state)


def run_prompts(projected: Tensor, batch: Batch, recurrent: Tensor, rule: DeltaRule, readouts: Tensor) -> None:
    """Advances the states of the sequences after the decode sequences, and fills their rows of `readouts`."""
    shape, tokens, prompts = rule.shape, len(projected), batch.sequences - batch.decode_sequences
    mixed = readouts.new_empty(tokens, shape.channels)
    solved, scores = readouts.new_empty(2, tokens, shape.value_heads, DELTA_CHUNK_TOKENS)
    chunks = solved, scores, projected.new_empty(tokens, shape.value_heads)
    state = batch.positions, batch.rows, batch.snapshot_rows, recurrent, recurrent.stride(0)
    sequences = batch.starts, batch.decode_sequences, shape

    grid = triton.cdiv(shape.channels, shape.key_dim), triton.cdiv(batch.max_query_len, _CONVOLVED_TOKENS), prompts
    _delta_convolve[grid](projected, mixed, rule.filters, *state, *sequences, _CONVOLVED_TOKENS)
    grid = shape.value_heads, triton.cdiv(batch.max_query_len, DELTA_CHUNK_TOKENS) + 1, prompts
    _delta_solve[grid](projected, mixed, rule.rates, rule.biases, *chunks, batch.positions, *sequences)
    cols = min(_SCAN_COLS, shape.value_dim)
    grid = shape.value_dim // cols, shape.value_heads, prompts
    _delta_scan[grid](mixed, readouts, *chunks, *state, *sequences, cols, num_stages=2)
