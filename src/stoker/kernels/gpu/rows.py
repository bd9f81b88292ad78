"""The embedding and the RMS norm: one program per token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.formats import Matrix
from stoker.kernels.gpu.numerics import to_bf16


@triton.jit
def _embed(
    table: tl.tensor, ids: tl.tensor, sampled: tl.tensor, out: tl.tensor, scale: tl.float32,
    H: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, cols = tl.program_id(0), tl.arange(0, BLOCK)
    token_id = tl.load(ids + token)
    if token_id < 0:
        token_id = tl.load(sampled - 1 - token_id)
    row = tl.load(table + token_id.to(tl.int64) * H + cols, cols < H)
    tl.store(out + token * H + cols, row.to(tl.float32) * scale, cols < H)


def embed(table: Matrix, ids: Tensor, sampled: Tensor, scale: float) -> Tensor:
    out = ids.new_empty(len(ids), table.cols, dtype=torch.float32)
    block = triton.next_power_of_2(table.cols)
    _embed[(len(ids),)](table.data.view(torch.bfloat16), ids, sampled, out, scale, table.cols, block)
    return out


@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: tl.float32, H: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token, cols = tl.program_id(0), tl.arange(0, BLOCK)
    row = tl.load(x + token * H + cols, cols < H, 0.0)
    scaled = row * tl.load(weight + cols, cols < H)
    tl.store(out + token * H + cols, to_bf16(scaled * tl.rsqrt(tl.sum(row * row) / H + eps)), cols < H)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(x, dtype=torch.bfloat16)
    _rms_norm[(len(x),)](x, weight, out, eps, x.shape[1], triton.next_power_of_2(x.shape[1]), num_warps=8)
    return out
