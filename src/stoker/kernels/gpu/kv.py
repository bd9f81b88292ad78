"""Reads and writes the KV entries of a page, in FP16 or FP8. `KvPages` has the layouts.

Entries are numbered within one layer's part of a page. FP8 is encoded and decoded with integer arithmetic, since GPUs
before the RTX 40 series cannot convert it.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from stoker.kernels.gpu.numerics import to_f16
from stoker.kernels.ops import FP8_SCALES, PAGE_TOKENS, PAGE_UNIT, KvPages

_LEAST_SCALE, _GREATEST_SCALE = map(tl.constexpr, FP8_SCALES)
_PAGE_TOKENS, _PAGE_UNIT = tl.constexpr(PAGE_TOKENS), tl.constexpr(PAGE_UNIT)


@dataclass(frozen=True)
class KvShape:
    """A `KvPages` without its tensors, which a kernel takes as a compile-time constant."""

    heads: int
    dim: int
    window: int
    fp8: bool
    latent: bool
    tokens_per_entry: int
    head_entries: int
    page_entries: int

    @classmethod
    def of(cls, kv: KvPages) -> "KvShape":
        return cls(
            kv.heads, kv.dim, kv.window, kv.fp8, kv.latent, kv.tokens_per_entry, kv.head_entries, kv.page_entries
        )


@triton.jit
def locate_entries(pages: tl.tensor, at: tl.tensor, live: tl.tensor, head: tl.tensor, KV: tl.constexpr) -> tl.tuple:
    """Returns the page offsets of a sequence's entries `at`, and the entries' indices within those pages."""
    if KV.tokens_per_entry == 1:  # a signed remainder would add a sixth to the instructions of attention's loop
        page = tl.load(pages + at // _PAGE_TOKENS, live, 0).to(tl.int64) * _PAGE_UNIT
        return page, head * _PAGE_TOKENS + (at & (_PAGE_TOKENS - 1))
    page = tl.load(pages + ((at + 1) * KV.tokens_per_entry - 1) // _PAGE_TOKENS, live, 0).to(tl.int64) * _PAGE_UNIT
    return page, head * KV.head_entries + at % KV.head_entries


@triton.jit
def _to_e4m3(x: tl.tensor) -> tl.tensor:
    """Rounds to nearest, ties to even. Adding 2^14 leaves a subnormal's bits at the bottom of the mantissa."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits - (120 << 23) + 0x7FFFF + ((bits >> 20) & 1)) >> 20
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    return (tl.where(size < 0.015625, subnormal, normal) | tl.where(x < 0, 0x80, 0)).to(tl.uint8)


@triton.jit
def write_entries(
    page: tl.tensor, entries: tl.tensor, live: tl.tensor, left: tl.tensor, a: tl.tensor, right: tl.tensor, b: tl.tensor,
    mask: tl.tensor, ENTRIES: tl.constexpr, D: tl.constexpr, FP8: tl.constexpr,
) -> None:  # fmt: skip
    """Stores entries whose columns `left` come from `a` and `right` from `b`. Both must be zero outside `mask`."""
    if FP8:
        peak = tl.max(tl.maximum(tl.abs(a), tl.abs(b)), 1, keep_dims=True)
        scale = tl.clamp(peak * (256 / 448), _LEAST_SCALE, _GREATEST_SCALE).to(tl.float16)
        tl.store(page + ENTRIES * D // 2 + entries, scale, live)
        codes, factor = page.to(tl.pointer_type(tl.uint8)) + entries * D, 256.0 / scale.to(tl.float32)
        tl.store(codes + left, _to_e4m3(a * factor), mask)
        tl.store(codes + right, _to_e4m3(b * factor), mask)
    else:
        tl.store(page + entries * D + left, to_f16(a), mask)
        tl.store(page + entries * D + right, to_f16(b), mask)


@triton.jit
def read_entries(
    memory: tl.tensor, pages: tl.tensor, entries: tl.tensor, live: tl.tensor, cols: tl.tensor,
    ENTRIES: tl.constexpr, D: tl.constexpr, FP8: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns one FP16 row for each entry. `pages` are offsets in `memory`."""
    mask = live[:, None] & (cols < D)
    if FP8:
        codes = memory.to(tl.pointer_type(tl.uint8)) + (2 * pages + entries * D)[:, None] + cols
        bits = tl.load(codes, mask, 0).to(tl.int8, bitcast=True).to(tl.int16)
        scales = tl.load(memory + pages + ENTRIES * D // 2 + entries, live, 0.0)
        loaded = ((bits << 7) & -0x4001).to(tl.int16).to(tl.float16, bitcast=True) * scales[:, None]
    else:
        loaded = tl.load(memory + (pages + entries * D)[:, None] + cols, mask, 0.0)
    return loaded
