"""Kernels that copy between pinned memory and the device, over the PCIe link.

A memcpy would not do, because a captured one has fixed addresses, and a sequence's state lies in many small parts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels import placement as rules
from stoker.kernels.gpu.chain import ChainedKernel, wait_for_previous
from stoker.kernels.gpu.launch import Kernel
from stoker.kernels.gpu.mailbox import load_fresh
from stoker.kernels.ops import Slots
from stoker.kernels.placement import Placement

_FETCHED_SLICES, _PAIRS = tl.constexpr(rules.FETCHED_SLICES), tl.constexpr(rules.PAIRS)
_PROMOTION, _UNIT_WORDS = tl.constexpr(rules.PROMOTION), tl.constexpr(rules.COPY_UNIT // 4)

# Together these keep enough bytes in flight to fill the link. More would only queue ahead of the mailbox's polls.
_PROGRAMS, _WORDS = 32, tl.constexpr(2048)
_SAVE_PROGRAMS = 8  # nothing waits for context to be saved, so decode's misses should get most of the link


@triton.jit
def _copy(
    address: tl.tensor, memory: tl.tensor, offset: tl.tensor, start: tl.tensor, stop: tl.tensor,
    FRESH: tl.constexpr = False,
) -> None:  # fmt: skip
    source = tl.multiple_of(address.to(tl.pointer_type(tl.int32)), 16)
    target = tl.multiple_of((memory + offset).to(tl.pointer_type(tl.int32)), 16)
    for first in range(start + tl.program_id(0) * _WORDS, stop, tl.num_programs(0) * _WORDS):
        at = first + tl.arange(0, _WORDS)
        words = load_fresh(source + at, at < stop) if FRESH else tl.load(source + at, at < stop)
        tl.store(target + at, words, at < stop)


@ChainedKernel
@triton.jit
def _fetch(
    transfers: tl.tensor, addresses: tl.tensor, memory: tl.tensor, offsets: tl.tensor,
    SLICE_WORDS: tl.constexpr, SLICES: tl.constexpr, IS_STAGED: tl.constexpr,
) -> None:  # fmt: skip
    """Staged experts and their addresses are rewritten within a step, so the GPU's caches may hold stale copies."""
    wait_for_previous(False)
    fetched = tl.load(transfers + _FETCHED_SLICES)
    for copy in range(tl.cdiv(fetched, SLICES)):
        expert, slot = tl.load(transfers + _PAIRS + 2 * copy), tl.load(transfers + _PAIRS + 2 * copy + 1)
        words = tl.minimum(fetched - copy * SLICES, SLICES) * SLICE_WORDS
        address = load_fresh(addresses + expert) if IS_STAGED else tl.load(addresses + expert)
        _copy(address, memory, tl.load(offsets + slot), 0, words, IS_STAGED)


def fetch(placement: Placement, addresses: Tensor, slots: Slots, record_bytes: int, is_staged: bool = False) -> None:
    sizes = record_bytes // 4 // placement.slices, placement.slices
    _fetch[(_PROGRAMS,)](placement.transfers, addresses, slots.memory, slots.offsets, *sizes, is_staged)


@ChainedKernel
@triton.jit
def _promote(transfers: tl.tensor, addresses: tl.tensor, memory: tl.tensor, offsets: tl.tensor) -> None:
    wait_for_previous(False)
    part = transfers + _PROMOTION
    start, stop = tl.load(part + 2) * _UNIT_WORDS, tl.load(part + 3) * _UNIT_WORDS
    _copy(tl.load(addresses + tl.load(part)), memory, tl.load(offsets + tl.load(part + 1)), start, stop)


def promote(placement: Placement, addresses: Tensor, slots: Slots) -> None:
    _promote[(_PROGRAMS,)](placement.transfers, addresses, slots.memory, slots.offsets)


@Kernel
@triton.jit(do_not_specialize=["count"])
def _move(memory: tl.tensor, extents: tl.tensor, count: tl.int32, staging: tl.tensor, GATHERS: tl.constexpr) -> None:
    for index in range(count):
        extent = extents + 3 * index
        offset, staged, words = tl.load(extent), tl.load(extent + 1), (tl.load(extent + 2) // 16).to(tl.int32) * 4
        if GATHERS:
            _copy(memory + offset, staging, staged, 0, words)
        else:
            _copy(staging + staged, memory, offset, 0, words)


def gather(memory: Tensor, extents: Tensor, staging: Tensor) -> None:
    _move[(_SAVE_PROGRAMS,)](memory, extents, len(extents), staging, True)


def scatter(memory: Tensor, extents: Tensor, staging: Tensor) -> None:
    _move[(_PROGRAMS,)](memory, extents, len(extents), staging, False)


@Kernel
@triton.jit
def _address_of(host: tl.tensor, out: tl.tensor) -> None:
    tl.store(out, host.to(tl.int64))


def address_of(host: Tensor, device: torch.device) -> int:
    """Some drivers map pinned memory at an address other than the host's. Triton's launcher finds the right one."""
    out = torch.empty(1, dtype=torch.int64, device=device)
    _address_of[(1,)](host, out)
    return int(out)
