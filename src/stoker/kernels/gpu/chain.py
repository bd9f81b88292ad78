"""Starting a kernel while the one before it still runs, on the cards that can (NVIDIA's, from Hopper on).

A decode step is hundreds of kernels of a few microseconds, so their launches and first loads cost as much as their
work. A `ChainedKernel` is placed on the GPU early, and every one of its programs must call `wait_for_previous` before it
reads what another kernel of this step writes, writes anything, or returns.
"""

from functools import cached_property

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from stoker.kernels.gpu.launch import Kernel

_LINE_BYTES = tl.constexpr(128)


@triton.constexpr_function
def _chains() -> bool:
    return not triton.knobs.runtime.interpret and cuda_capability_geq(9)


class ChainedKernel(Kernel):
    @cached_property
    def _fixed_options(self) -> dict[str, bool]:
        return {"launch_pdl": True} if _chains() else {}


@triton.jit
def wait_for_previous(SMALL: tl.constexpr) -> None:
    """Waits for all earlier kernels. A small one lets the next be placed even before that.

    Large ones do not, since programs that only wait would fill the GPU and keep the other stream's copies off it.
    """
    if _chains():
        if SMALL:
            tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
        if not SMALL:
            tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def warm_l2(start: tl.tensor, BYTES: tl.constexpr) -> None:
    """Asks for these bytes to be brought into L2, which is safe out of turn."""
    if _chains():
        LINES: tl.constexpr = (BYTES + _LINE_BYTES - 1) // _LINE_BYTES
        lines = tl.minimum(tl.arange(0, triton.next_power_of_2(LINES)), LINES - 1)
        at = start.to(tl.int64) + lines * _LINE_BYTES
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [at], tl.int32, is_pure=False, pack=1)


@triton.jit
def launch_next_early() -> None:
    """For a small kernel that may take long before its turn."""
    if _chains():
        tl.extra.cuda.gdc_launch_dependents()
