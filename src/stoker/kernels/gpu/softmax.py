"""What the attention kernels share: the softmax's constants, the output gate, and the merging of split keys."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.chain import ChainedKernel, launch_next_early, wait_for_previous
from stoker.kernels.gpu.numerics import to_bf16
from stoker.kernels.ops import Batch

MASKED = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(math.log2(math.e))
_MERGED_ELEMENTS = 4096  # per program


@triton.jit
def gated(result: tl.tensor, gates: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if gates is not None:
        result *= tl.sigmoid(tl.load(gates + at, mask, 0.0))
    return to_bf16(result)


@ChainedKernel
@triton.jit
def _merge(
    parts: tl.tensor, log_totals: tl.tensor, positions: tl.tensor, out: tl.tensor, sinks: tl.tensor, gates: tl.tensor,
    GATE_STRIDE: tl.constexpr, D: tl.constexpr, PARTS: tl.constexpr, PART_KEYS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    launch_next_early()
    token, head, cols = tl.program_id(0), tl.program_id(1), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    row = token * tl.num_programs(1) + head
    at, written = row * PARTS + tl.arange(0, PARTS), tl.arange(0, PARTS) * PART_KEYS <= tl.load(positions + token)
    sink = MASKED if sinks is None else tl.load(sinks + head) * LOG2_E

    wait_for_previous(True)
    results = tl.load(parts + at[:, None] * D + cols[None, :], written[:, None] & (cols[None, :] < D), 0.0)
    logs = tl.load(log_totals + at, written, MASKED)
    if gates is not None:
        gate = tl.load(gates + token * GATE_STRIDE + head * D + cols, cols < D, 0.0)
    peak = tl.maximum(tl.max(logs), sink)
    weights = tl.exp2(logs - peak)
    merged = tl.sum(results.to(tl.float32) * weights[:, None], 0) / (tl.sum(weights) + tl.exp2(sink - peak))
    if gates is not None:
        merged *= tl.sigmoid(gate)
    tl.store(out + row * D + cols, to_bf16(merged), cols < D)


def empty_parts(out: Tensor, parts: int) -> tuple[Tensor, Tensor]:
    """Returns room for each part's result, which is a mean of FP16 values, and for the logarithm of its weight."""
    tokens, heads, dim = out.shape
    results = out.new_empty(tokens, heads, parts, dim, dtype=torch.float16)
    return results, out.new_empty(tokens, heads, parts, dtype=torch.float32)


def merge_parts(
    split: tuple[Tensor, Tensor], part_keys: int, batch: Batch, out: Tensor, sinks: Tensor | None, gates: Tensor | None
) -> None:
    """Merges each token's parts. It reads part i only for a token whose position is at least i * `part_keys`."""
    tokens, heads, parts, dim = split[0].shape
    block = min(triton.next_power_of_2(dim), _MERGED_ELEMENTS // parts)
    finish = out, sinks, gates, 0 if gates is None else gates.stride(0)
    _merge[tokens, heads, triton.cdiv(dim, block)](*split, batch.positions, *finish, dim, parts, part_keys, block)
