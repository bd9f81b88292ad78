"""Decodes FP8 and FP4 weights two at a time, as pairs of BF16 numbers, on NVIDIA's cards from RTX 30 on.

That takes half the instructions of the general decoder, which goes through float32. It gives the same bits, because it
serves only the formats in which a code times its scale is exact in BF16.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from stoker.formats.field import Kind
from stoker.kernels.gpu.fields import E4M3, constant, field_words, repeat, spread
from stoker.kernels.gpu.views import View

# `prmt` builds a register from any bytes of two others. Each hex digit of its last operand picks a byte, and a digit
# of 8 or more spreads that byte's sign over the whole byte. The addend of each `fma` is a pair of negative zeros.

# Extends each code to 16 bits with its sign, and moves its exponent and mantissa to where BF16 has them.
_E4M3 = tl.constexpr("""{
    .reg .b32 low, high, zeros;
    mov.b32 zeros, 0x80008000;
    prmt.b32 low, $2, 0, 0x9180;
    prmt.b32 high, $2, 0, 0xB3A2;
    shl.b32 low, low, 4;
    shl.b32 high, high, 4;
    and.b32 low, low, 0x87F087F0;
    and.b32 high, high, 0x87F087F0;
    fma.rn.bf16x2 low, low, $3, zeros;
    fma.rn.bf16x2 $1, high, $3, zeros;
    mov.b32 $0, low;
}""")

# Takes the four codes in the low half of $2. Each becomes a subnormal number: its low byte is looked up in a table of
# 16 times the magnitudes, and its high byte is its sign, which is looked up in a table of 0x00 and 0x80.
_E2M1 = tl.constexpr("""{
    .reg .b32 sizes, signs, low, high, zeros;
    mov.b32 zeros, 0x80008000;
    prmt.b32 sizes, 0x18100800, 0x60403020, $2;
    prmt.b32 signs, 0x8000, 0, $3;
    prmt.b32 low, sizes, signs, 0x5140;
    prmt.b32 high, sizes, signs, 0x7362;
    fma.rn.bf16x2 low, low, $4, zeros;
    fma.rn.bf16x2 $1, high, $4, zeros;
    mov.b32 $0, low;
}""")
_E2M1_SHORTFALL = tl.constexpr(8.0)  # those subnormals are this much smaller than the general decoder's codes


@triton.constexpr_function
def decodes_in_pairs(view: View) -> bool:
    is_exact = all(scale.kind in (Kind.E4M3, Kind.E8M0) for scale in view.scales) and not view.has_offsets
    is_minifloat = view.codes.kind in (Kind.E4M3, Kind.E2M1)
    return is_minifloat and is_exact and not triton.knobs.runtime.interpret and cuda_capability_geq(8)


@triton.jit
def decode_pairs(
    data: tl.tensor, rows: tl.tensor, first_col: tl.tensor, scales: tl.tensor, VIEW: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Returns what `decode_tile` does, in BF16. `scales` has a float32 for each group of columns."""
    words = field_words(data, rows, first_col, VIEW, constant(VIEW.codes), 0, BLOCK_K, 32)
    PAIRS: tl.constexpr = (tl.int32, tl.int32)
    if VIEW.codes.kind == E4M3:
        factors = _doubled(scales * VIEW.boost, VIEW.group // 4)
        low, high = tl.inline_asm_elementwise(_E4M3, "=r,=r,r,r", [words, factors], PAIRS, True, 1)
    else:
        factors = _doubled(scales * (VIEW.boost * _E2M1_SHORTFALL), VIEW.group // 4)
        sizes, signs = spread(words & 0x77777777, 32, 16), spread(words >> 3 & 0x11111111, 32, 16)
        low, high = tl.inline_asm_elementwise(_E2M1, "=r,=r,r,r,r", [sizes, signs, factors], PAIRS, True, 1)
    return spread(tl.interleave(low, high), 32, 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _doubled(factors: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    """Puts each factor, which must be positive and exact in BF16, in both halves of a word, and repeats the word."""
    bits = factors.to(tl.int32, bitcast=True)
    return repeat(bits | bits >> 16, TIMES)
