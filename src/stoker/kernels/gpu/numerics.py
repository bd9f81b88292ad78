"""16-bit arithmetic that is also right in Triton's interpreter, which truncates to BF16 and cannot multiply it."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def to_bf16(x: tl.tensor) -> tl.tensor:
    if _INTERPRETED:
        bits = x.to(tl.float32).to(tl.int32, bitcast=True)
        x = ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)
    return x.to(tl.bfloat16)


@triton.jit
def to_f16(x: tl.tensor) -> tl.tensor:
    return tl.clamp(x, -65504.0, 65504.0).to(tl.float16)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if _INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total)
