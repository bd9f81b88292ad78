"""Reads and writes the residual streams. `kernels/hyper_connections/ops.py` says what each op computes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.chain import ChainedKernel, wait_for_previous
from stoker.kernels.gpu.numerics import to_bf16
from stoker.kernels.hyper_connections.ops import Blending

_COLS = 512  # per program


@triton.jit
def _logits(row: tl.tensor, scales: tl.tensor, biases: tl.tensor, at: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(row + at, live, 0.0) * tl.load(scales + at, live, 0.0) + tl.load(biases + at, live, 0.0)


@triton.jit
def _write_weights(
    row: tl.tensor, scales: tl.tensor, biases: tl.tensor, to: tl.tensor, eps: tl.tensor, N: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:  # fmt: skip
    """Holds the mixing matrix as a tuple of rows, so that only the sums along a row pass between threads."""
    lanes = tl.arange(0, triton.next_power_of_2(N))
    live = lanes < N
    tl.store(to + lanes, 2.0 * tl.sigmoid(_logits(row, scales, biases, N + lanes, live)), live)
    mixing = ()  # type: tuple
    for source in tl.static_range(N):
        logits = tl.where(live, _logits(row, scales, biases, (2 + source) * N + lanes, live), -float("inf"))
        odds = tl.exp(logits - tl.max(logits))
        mixing += (tl.where(live, odds / tl.sum(odds) + eps, 0.0),)
    for iteration in tl.static_range(ROUNDS):
        rows, sums = (), tl.zeros(lanes.shape, tl.float32)  # type: (tuple, tl.tensor)
        for source in tl.static_range(N):
            rows += (mixing[source] / (tl.sum(mixing[source]) + eps) if iteration > 0 else mixing[source],)
            sums += rows[source]
        mixing = ()
        for source in tl.static_range(N):
            mixing += (rows[source] / tl.where(live, sums + eps, 1.0),)
    for source in tl.static_range(N):
        tl.store(to + (1 + source) * N + lanes, mixing[source], live)


@ChainedKernel
@triton.jit
def _blend(
    streams: tl.tensor, logits: tl.tensor, scales: tl.tensor, biases: tl.tensor, eps: tl.float32, out: tl.tensor,
    weights: tl.tensor, LOGITS: tl.constexpr, N: tl.constexpr, H: tl.constexpr, ROUNDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One extra program, past the last columns, computes the write-back weights."""
    wait_for_previous(True)
    token, cols = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = logits + token * LOGITS
    if LOGITS > N:  # noqa: SIM102 (the outer test is decided at compile time)
        if tl.program_id(1) * BLOCK >= H:
            _write_weights(row, scales, biases, weights + token * (1 + N) * N, eps, N, ROUNDS)
    total = tl.zeros((BLOCK,), tl.float32)
    for stream in tl.static_range(N):
        share = tl.sigmoid(tl.load(row + stream) * tl.load(scales + stream) + tl.load(biases + stream)) + eps
        total += share * tl.load(streams + (token * N + stream) * H + cols, cols < H, 0.0)
    tl.store(out + token * H + cols, total, cols < H)


def blend(streams: Tensor, logits: Tensor, blending: Blending) -> tuple[Tensor, Tensor]:
    tokens, count, hidden = streams.shape
    outs = streams.new_empty(tokens, hidden), streams.new_empty(tokens, 1 + count, count)
    grid, sizes = (tokens, triton.cdiv(hidden, _COLS) + 1), (logits.shape[1], count, hidden, blending.rounds, _COLS)
    _blend[grid](streams, logits, blending.scales, blending.biases, blending.eps, *outs, *sizes)
    return outs


@ChainedKernel
@triton.jit
def _squeeze(
    projected: tl.tensor, out: tl.tensor, weights: tl.tensor, WIDTH: tl.constexpr, RANK: tl.constexpr, N: tl.constexpr
) -> None:
    wait_for_previous(True)
    token, cols = tl.program_id(0), tl.arange(0, triton.next_power_of_2(WIDTH))
    row = tl.load(projected + token * WIDTH + cols, cols < WIDTH, 0.0) / N
    tl.store(out + token * RANK + cols, to_bf16(row * tl.sigmoid(row)), cols < RANK)
    if WIDTH > RANK:
        tl.store(weights + token * N + cols - RANK, 2.0 * tl.sigmoid(row), (cols >= RANK) & (cols < WIDTH))


def squeeze(projected: Tensor, rank: int, count: int) -> tuple[Tensor, Tensor]:
    tokens, width = projected.shape
    outs = projected.new_empty(tokens, rank, dtype=torch.bfloat16), projected.new_empty(tokens, 1, width - rank)
    _squeeze[(tokens,)](projected, *outs, width, rank, count)
    return outs


@ChainedKernel
@triton.jit
def _gate(
    normed: tl.tensor, logits: tl.tensor, out: tl.tensor, N: tl.constexpr, H: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    wait_for_previous(True)
    token, cols = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for stream in tl.static_range(N):
        at = (token * N + stream) * H + cols
        total += tl.load(normed + at, cols < H, 0.0).to(tl.float32) * tl.sigmoid(tl.load(logits + at, cols < H, 0.0))
    tl.store(out + token * H + cols, to_bf16(total / N), cols < H)


def gate(normed: Tensor, logits: Tensor) -> Tensor:
    tokens, count, hidden = normed.shape
    out = normed.new_empty(tokens, hidden)
    _gate[tokens, triton.cdiv(hidden, _COLS)](normed, logits, out, count, hidden, _COLS)
    return out


@ChainedKernel
@triton.jit
def _update(
    streams: tl.tensor, out: tl.tensor, weights: tl.tensor, ROWS: tl.constexpr, N: tl.constexpr, H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous(True)
    token, cols = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first, weights = streams + token * N * H + cols, weights + token * ROWS * N
    added, before = tl.load(out + token * H + cols, cols < H, 0.0), ()  # type: (tl.tensor, tuple)
    for stream in tl.static_range(N):
        before += (tl.load(first + stream * H, cols < H, 0.0),)
    for stream in tl.static_range(N):
        total = tl.load(weights + stream) * added
        if ROWS == 1:
            total += before[stream]
        for source in tl.static_range(ROWS - 1):
            total += tl.load(weights + (1 + source) * N + stream) * before[source]
        tl.store(first + stream * H, total, cols < H)
    tl.store(out + token * H + cols, 0.0, cols < H)


def update(streams: Tensor, out: Tensor, weights: Tensor) -> None:
    tokens, count, hidden = streams.shape
    _update[tokens, triton.cdiv(hidden, _COLS)](streams, out, weights, weights.shape[1], count, hidden, _COLS)
