"""16-bit arithmetic, with workarounds for Hopper and for Triton's interpreter.

The interpreter truncates when it converts to BF16, and cannot multiply BF16 at all.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from stoker.kernels.gpu.tiles import is_hopper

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


@triton.constexpr_function
def _has_ptx() -> bool:
    return not triton.knobs.runtime.interpret and is_cuda()


@triton.jit
def opaque(x: tl.tensor) -> tl.tensor:
    """Returns 16-bit `x`, and hides from Triton where it came from.

    Triton would otherwise choose a matmul's register layout by the narrowest load behind its operands.
    """
    if _has_ptx():
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 2)
    else:
        return x


@triton.jit
def await_dots() -> None:
    """Ends an iteration of a loop whose matmuls have their left operand in registers.

    On Hopper, matmuls of 64 rows or more run on into the next iteration, where ptxas 12.8 reuses the registers
    (Triton's issue 9433). Without this wait, 16 rows would now and then come out as noise.
    """
    if is_hopper():
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, is_pure=False, pack=1)
