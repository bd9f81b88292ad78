"""The embedding and the RMS norms."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.formats import Matrix
from stoker.kernels.gpu.chain import ChainedKernel, wait_for_previous, warm_l2
from stoker.kernels.gpu.decoders import decode_tile, input_cols, row_multipliers
from stoker.kernels.gpu.launch import Kernel
from stoker.kernels.gpu.numerics import to_bf16
from stoker.kernels.gpu.views import code_table, dense_view


# The embedding is not chained, so the kernels after it may read the resolved batch before their own wait.
@Kernel
@triton.jit
def _embed(
    data: tl.tensor, table: tl.tensor, ids: tl.tensor, out: tl.tensor, scale: tl.float32,
    VIEW: tl.constexpr, STACK_STRIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, first = tl.program_id(0), tl.program_id(1) * BLOCK
    token_id = tl.load(ids + token)
    if STACK_STRIDE > 0:
        data, token_id = data + (token_id // VIEW.rows).to(tl.int64) * STACK_STRIDE, token_id % VIEW.rows
    rows, cols = tl.full((1,), token_id, tl.int32), first + tl.arange(0, BLOCK)
    row = decode_tile(data, table, rows, first, VIEW, BLOCK).to(tl.float32)
    row *= row_multipliers(data, rows, VIEW)[:, None] * scale
    tl.store(out + token * VIEW.cols + input_cols(data, cols, VIEW)[None, :], row, cols[None, :] < VIEW.cols)


def embed(table: Matrix, ids: Tensor, scale: float) -> Tensor:
    out = ids.new_empty(len(ids), table.cols, dtype=torch.float32)
    view, codes, block = dense_view(table.format, table.rows, table.cols), code_table(table.format, ids.device), 1024
    stride = table.stride if table.count > 1 else 0
    _embed[len(ids), triton.cdiv(table.cols, block)](table.data, codes, ids, out, scale, view, stride, block)
    return out


@ChainedKernel
@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: tl.float32, N: tl.constexpr, H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    if N > 1:
        weight += tl.program_id(0) % N * H
    warm_l2(weight, 4 * H)
    wait_for_previous(True)
    token, cols = tl.program_id(0), tl.arange(0, BLOCK)
    row = tl.load(x + token * H + cols, cols < H, 0.0)
    scaled = row * tl.load(weight + cols, cols < H)
    tl.store(out + token * H + cols, to_bf16(scaled * tl.rsqrt(tl.sum(row * row) / H + eps)), cols < H)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out, hidden = torch.empty_like(x, dtype=torch.bfloat16), x.shape[-1]
    sizes = weight.numel() // hidden, hidden, triton.next_power_of_2(hidden)
    _rms_norm[(x.numel() // hidden,)](x, weight, out, eps, *sizes, num_warps=8)
    return out


@ChainedKernel
@triton.jit
def _add_normed(
    x: tl.tensor, weight: tl.tensor, eps: tl.float32, plus: tl.tensor, scale: tl.float32, H: tl.constexpr
) -> None:
    warm_l2(weight, 4 * H)
    wait_for_previous(True)
    cols = tl.arange(0, triton.next_power_of_2(H))
    at = tl.program_id(0) * H + cols
    row = tl.load(x + at, cols < H, 0.0)
    row *= tl.load(weight + cols, cols < H, 0.0) * tl.rsqrt(tl.sum(row * row) / H + eps)
    if plus is not None:
        row += tl.load(plus + at, cols < H, 0.0)
    tl.store(x + at, row * scale, cols < H)


def add_normed(x: Tensor, weight: Tensor, eps: float, plus: Tensor | None, scale: float) -> None:
    _add_normed[(len(x),)](x, weight, eps, plus, scale, x.shape[1], num_warps=8)
