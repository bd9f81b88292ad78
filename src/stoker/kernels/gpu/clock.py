"""Reads the GPU's own clock, to time waits inside a graph. Triton can read the clock of only some GPUs."""

import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels import placement as rules
from stoker.kernels.gpu.launch import Kernel
from stoker.kernels.placement import Placement

_FETCHED_SLICES, _HOST_EXPERTS = tl.constexpr(rules.FETCHED_SLICES), tl.constexpr(rules.HOST_EXPERTS)
_WAITED_NS = tl.constexpr(rules.WAITED_NS)


@Kernel
@triton.jit(do_not_specialize=["weight"])
def _add_clock(counters: tl.tensor, transfers: tl.tensor, weight: tl.int32) -> None:
    if tl.load(transfers + _FETCHED_SLICES) + tl.load(transfers + _HOST_EXPERTS) > 0:
        tl.atomic_add(counters + _WAITED_NS, weight * tl.extra.cuda.globaltimer(), sem="relaxed")


def add_clock(counters: Tensor, placement: Placement, weight: int) -> None:
    _add_clock[(1,)](counters, placement.transfers, weight, num_warps=1)
