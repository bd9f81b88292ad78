"""The per-layer n-gram embedding. `kernels/ngrams/ops.py` says what each op computes."""

import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.chain import ChainedKernel, wait_for_previous
from stoker.kernels.gpu.pooling import earlier
from stoker.kernels.ngrams.ops import Hashing, Injection
from stoker.kernels.ops import Batch

_COLS = 512  # columns that one program convolves


@ChainedKernel
@triton.jit
def _hash_ngrams(
    ids: tl.tensor, recent: tl.tensor, positions: tl.tensor, rows: tl.tensor,
    multipliers: tl.tensor, sizes: tl.tensor, offsets: tl.tensor, float_ids: tl.tensor, out: tl.tensor,
    END: tl.constexpr, ROW_STRIDE: tl.constexpr, LENGTH: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous(True)
    token, heads = tl.program_id(0), tl.arange(0, triton.next_power_of_2(HEADS))
    position, mixed, has_ended = tl.load(positions + token), tl.zeros(heads.shape, tl.int64), False
    for age in tl.static_range(LENGTH):
        found = earlier(ids, recent, positions, rows, age, 0, position >= age, 1, ROW_STRIDE, LENGTH - 1, 1).to(
            tl.int64
        )
        if age == 0:
            tl.store(float_ids + token, found.to(tl.float32))
        else:
            has_ended = (found == END) | (position < age) | has_ended
            found = tl.where(has_ended, END, found)
        mixed ^= tl.where(heads * (LENGTH - 1) >= (age - 1) * HEADS, found * tl.load(multipliers + age), 0)
    size = tl.load(sizes + heads, heads < HEADS, 1)
    table_row = mixed % size  # unlike torch's, this remainder is negative for a negative hash
    table_row += tl.where(table_row < 0, size, 0) + tl.load(offsets + heads, heads < HEADS, 0)
    tl.store(out + token * HEADS + heads, table_row.to(tl.int32), heads < HEADS)


def find_rows(batch: Batch, recent: Tensor, hashing: Hashing) -> tuple[Tensor, Tensor]:
    tokens, heads = len(batch.ids), len(hashing.sizes)
    outs = recent.new_empty(tokens, 1), batch.ids.new_empty(tokens, heads)
    inputs = batch.ids, recent, batch.positions, batch.rows, hashing.multipliers, hashing.sizes, hashing.offsets
    _hash_ngrams[(tokens,)](
        *inputs, *outs, hashing.end_id, recent.stride(0), len(hashing.multipliers), heads, num_warps=1
    )
    return outs


@triton.jit
def _normed(x: tl.tensor, eps: tl.tensor, H: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) / H + eps)


@ChainedKernel
@triton.jit
def _add_gated_value(
    streams: tl.tensor, projected: tl.tensor, agreement: tl.tensor, norm: tl.tensor, eps: tl.float32, inputs: tl.tensor,
    N: tl.constexpr, H: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous(True)
    token, cols = tl.program_id(0), tl.arange(0, triton.next_power_of_2(H))
    own, live = tl.program_id(1) * H + cols, cols < H
    at, projected = token * N * H + own, projected + token * (N + 1) * H
    stream, key = tl.load(streams + at, live, 0.0), tl.load(projected + own, live, 0.0)
    logit = tl.sum(_normed(key, eps, H) * _normed(stream, eps, H) * tl.load(agreement + own, live, 0.0))
    sign = tl.where(logit > 0, 1.0, 0.0) - tl.where(logit < 0, 1.0, 0.0)
    gated = tl.sigmoid(tl.sqrt(tl.maximum(tl.abs(logit), 1e-6)) * sign) * tl.load(projected + N * H + cols, live, 0.0)
    tl.store(streams + at, stream + gated, live)
    tl.store(inputs + at, _normed(gated, eps, H) * tl.load(norm + own, live, 0.0), live)


@ChainedKernel
@triton.jit
def _add_convolved(
    streams: tl.tensor, inputs: tl.tensor, recent: tl.tensor, positions: tl.tensor, rows: tl.tensor, filters: tl.tensor,
    ROW_STRIDE: tl.constexpr, R: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr, SPACING: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous(True)
    token, cols = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    position, total, to = tl.load(positions + token), tl.zeros((BLOCK,), tl.float32), streams + token * WIDTH + cols
    for tap in tl.static_range(TAPS):
        age, mask = tl.full((1,), tap * SPACING, tl.int32), cols < tl.where(position >= tap * SPACING, WIDTH, 0)
        found = earlier(inputs, recent, positions, rows, age, cols, mask, WIDTH, ROW_STRIDE, R, WIDTH)
        total += found * tl.load(filters + tap * WIDTH + cols, mask, 0.0)
    tl.store(to, tl.load(to, cols < WIDTH) + total * tl.sigmoid(total), cols < WIDTH)


def inject(streams: Tensor, projected: Tensor, batch: Batch, recent: Tensor, injection: Injection) -> Tensor:
    (tokens, count, hidden), (_, size, width) = streams.shape, recent.shape
    inputs = streams.new_empty(tokens, width)
    _add_gated_value[tokens, count](
        streams, projected, injection.agreement, injection.norm, injection.eps, inputs, count, hidden, num_warps=8
    )
    sizes = recent.stride(0), size, width, len(injection.filters), injection.spacing, _COLS
    _add_convolved[tokens, triton.cdiv(width, _COLS)](
        streams, inputs, recent, batch.positions, batch.rows, injection.filters, *sizes
    )
    return inputs
