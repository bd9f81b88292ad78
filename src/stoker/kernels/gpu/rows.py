"""The embedding and the RMS norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.formats import Matrix
from stoker.kernels.gpu.chain import ChainedKernel, take_turn, warm
from stoker.kernels.gpu.decoders import decode_tile, input_cols, row_multipliers
from stoker.kernels.gpu.launch import Kernel
from stoker.kernels.gpu.numerics import to_bf16
from stoker.kernels.gpu.views import code_table, dense_view


@Kernel
@triton.jit
def _embed(
    data: tl.tensor, table: tl.tensor, ids: tl.tensor, sampled: tl.tensor, out: tl.tensor, scale: tl.float32,
    VIEW: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, first = tl.program_id(0), tl.program_id(1) * BLOCK
    token_id = tl.load(ids + token)
    if token_id < 0:
        token_id = tl.load(sampled - 1 - token_id)
    rows, cols = tl.full((1,), token_id, tl.int32), first + tl.arange(0, BLOCK)
    row = decode_tile(data, table, rows, first, VIEW, BLOCK).to(tl.float32)
    row *= row_multipliers(data, rows, VIEW)[:, None] * scale
    tl.store(out + token * VIEW.cols + input_cols(data, cols, VIEW)[None, :], row, cols[None, :] < VIEW.cols)


def embed(table: Matrix, ids: Tensor, sampled: Tensor, scale: float) -> Tensor:
    out = ids.new_empty(len(ids), table.cols, dtype=torch.float32)
    view, codes, block = dense_view(table.format, table.rows, table.cols), code_table(table.format, ids.device), 1024
    _embed[len(ids), triton.cdiv(table.cols, block)](table.data, codes, ids, sampled, out, scale, view, block)
    return out


@ChainedKernel
@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: tl.float32, H: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    warm(weight, 4 * H)
    take_turn(True)
    token, cols = tl.program_id(0), tl.arange(0, BLOCK)
    row = tl.load(x + token * H + cols, cols < H, 0.0)
    scaled = row * tl.load(weight + cols, cols < H)
    tl.store(out + token * H + cols, to_bf16(scaled * tl.rsqrt(tl.sum(row * row) / H + eps)), cols < H)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(x, dtype=torch.bfloat16)
    _rms_norm[(len(x),)](x, weight, out, eps, x.shape[1], triton.next_power_of_2(x.shape[1]), num_warps=8)
    return out
