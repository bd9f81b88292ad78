"""Programmatic dependent launch (PDL): a kernel starts while the one before it still runs, on Hopper and later GPUs.

A decode step is hundreds of kernels of a few microseconds, so their launches and first loads cost as much as their
work. A `ChainedKernel` is launched early. Each of its programs must call `wait_for_previous` before it reads what
another kernel of this step writes, before it writes anything, and before it returns.
"""

from functools import cached_property

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from stoker.kernels.gpu.launch import Kernel

_LINE_BYTES = tl.constexpr(128)


@triton.constexpr_function
def _has_pdl() -> bool:
    return not triton.knobs.runtime.interpret and cuda_capability_geq(9)


class ChainedKernel(Kernel):
    @cached_property
    def _fixed_options(self) -> dict[str, bool]:
        return {"launch_pdl": True} if _has_pdl() else {}


@triton.jit
def wait_for_previous(SMALL: tl.constexpr) -> None:
    """Waits for all earlier kernels. A SMALL kernel lets the next one launch even before this wait ends.

    A large kernel does not, because programs that only wait would fill the GPU and keep another stream's copies off it.
    """
    if _has_pdl():
        if SMALL:
            tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
        if not SMALL:
            tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def warm_l2(start: tl.tensor, BYTES: tl.constexpr) -> None:
    """Asks for these bytes to be brought into the L2 cache, which is safe before `wait_for_previous`."""
    if _has_pdl():
        LINES: tl.constexpr = (BYTES + _LINE_BYTES - 1) // _LINE_BYTES
        lines = tl.minimum(tl.arange(0, triton.next_power_of_2(LINES)), LINES - 1)
        at = start.to(tl.int64) + lines * _LINE_BYTES
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [at], tl.int32, is_pure=False, pack=1)


@triton.jit
def launch_next_early() -> None:
    """Lets the next kernel launch now. It is for a small kernel with much to do before `wait_for_previous`."""
    if _has_pdl():
        tl.extra.cuda.gdc_launch_dependents()
