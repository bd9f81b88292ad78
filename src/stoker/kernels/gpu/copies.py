"""Kernels that copy between pinned memory and the device, over the PCIe link.

A memcpy would not do, because a captured one has fixed addresses, and a sequence's state lies in many small parts.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels import placement as rules
from stoker.kernels.gpu.chain import ChainedKernel, wait_for_previous
from stoker.kernels.gpu.launch import Kernel
from stoker.kernels.gpu.mailbox import load_fresh
from stoker.kernels.ops import Slots
from stoker.kernels.placement import Placement, Source
from stoker.kernels.tables import MAX_GEMV_TOKENS

_FETCHED_SLICES, _PAIRS = tl.constexpr(rules.FETCHED_SLICES), tl.constexpr(rules.PAIRS)
_PROMOTION, _UNIT_WORDS = tl.constexpr(rules.PROMOTION), tl.constexpr(rules.COPY_UNIT // 4)


class _Spread(NamedTuple):
    """How a copy is spread over the GPU. Together, its programs keep enough bytes in flight to fill the link.

    A copy's loads take microseconds, and slow down every kernel that shares its multiprocessors. On 24 of them, 32
    small programs make a prompt's GEMM take four times as long. Four large ones disturb it least, but do not fill the
    link beside a prompt on a whole H200.
    """

    programs: int
    warps: int
    words: int  # that a program copies at once


_BESIDE_DECODE = _Spread(16, 4, 2048)  # small programs find room at once, and short copies need that
_BESIDE_PROMPT = _Spread(8, 16, 8192)
_SAVE = _Spread(8, 4, 2048)  # nothing waits for context to be saved, so decode's misses should get most of the link


@triton.jit
def _copy(
    address: tl.tensor, memory: tl.tensor, offset: tl.tensor, start: tl.tensor, stop: tl.tensor, WORDS: tl.constexpr,
    FRESH: tl.constexpr = False,
) -> None:  # fmt: skip
    source = tl.multiple_of(address.to(tl.pointer_type(tl.int32)), 16)
    target = tl.multiple_of((memory + offset).to(tl.pointer_type(tl.int32)), 16)
    for first in range(start + tl.program_id(0) * WORDS, stop, tl.num_programs(0) * WORDS):
        at = first + tl.arange(0, WORDS)
        words = load_fresh(source + at, at < stop) if FRESH else tl.load(source + at, at < stop)
        tl.store(target + at, words, at < stop)


@ChainedKernel
@triton.jit
def _fetch(
    transfers: tl.tensor, addresses: tl.tensor, memory: tl.tensor, offsets: tl.tensor,
    SLICE_WORDS: tl.constexpr, SLICES: tl.constexpr, IS_STAGED: tl.constexpr, IS_RING: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_previous(False)
    fetched = tl.load(transfers + _FETCHED_SLICES)
    for copy in range(tl.cdiv(fetched, SLICES)):
        expert, slot = tl.load(transfers + _PAIRS + 2 * copy), tl.load(transfers + _PAIRS + 2 * copy + 1)
        words = tl.minimum(fetched - copy * SLICES, SLICES) * SLICE_WORDS
        if IS_RING:
            address = tl.load(addresses + copy)
        else:
            address = load_fresh(addresses + expert) if IS_STAGED else tl.load(addresses + expert)
        _copy(address, memory, tl.load(offsets + slot), 0, words, WORDS, IS_STAGED)


def fetch(placement: Placement, addresses: Tensor, slots: Slots, record_bytes: int, source: Source) -> None:
    programs, warps, words = _BESIDE_DECODE if len(placement.hits) <= MAX_GEMV_TOKENS else _BESIDE_PROMPT
    sizes = (
        record_bytes // 4 // placement.slices,
        placement.slices,
        source is not Source.BANK,
        source is Source.RING,
        words,
    )
    _fetch[(programs,)](placement.transfers, addresses, slots.memory, slots.offsets, *sizes, num_warps=warps)


@ChainedKernel
@triton.jit
def _promote(
    transfers: tl.tensor, addresses: tl.tensor, memory: tl.tensor, offsets: tl.tensor, WORDS: tl.constexpr
) -> None:
    wait_for_previous(False)
    part = transfers + _PROMOTION
    start, stop = tl.load(part + 2) * _UNIT_WORDS, tl.load(part + 3) * _UNIT_WORDS
    _copy(tl.load(addresses + tl.load(part)), memory, tl.load(offsets + tl.load(part + 1)), start, stop, WORDS)


def promote(placement: Placement, addresses: Tensor, slots: Slots) -> None:
    programs, warps, words = _BESIDE_DECODE
    _promote[(programs,)](placement.transfers, addresses, slots.memory, slots.offsets, words, num_warps=warps)


@Kernel
@triton.jit(do_not_specialize=["count"])
def _move(
    memory: tl.tensor, extents: tl.tensor, count: tl.int32, staging: tl.tensor,
    GATHERS: tl.constexpr, WORDS: tl.constexpr,
) -> None:  # fmt: skip
    for index in range(count):
        extent = extents + 3 * index
        offset, staged, words = tl.load(extent), tl.load(extent + 1), (tl.load(extent + 2) // 16).to(tl.int32) * 4
        if GATHERS:
            _copy(memory + offset, staging, staged, 0, words, WORDS)
        else:
            _copy(staging + staged, memory, offset, 0, words, WORDS)


def gather(memory: Tensor, extents: Tensor, staging: Tensor) -> None:
    _move[(_SAVE.programs,)](memory, extents, len(extents), staging, True, _SAVE.words, num_warps=_SAVE.warps)


def scatter(memory: Tensor, extents: Tensor, staging: Tensor) -> None:
    programs, warps, words = _BESIDE_PROMPT
    _move[(programs,)](memory, extents, len(extents), staging, False, words, num_warps=warps)


@Kernel
@triton.jit
def _address_of(host: tl.tensor, out: tl.tensor) -> None:
    tl.store(out, host.to(tl.int64))


def address_of(host: Tensor, device: torch.device) -> int:
    """Some drivers map pinned memory at an address other than the host's. Triton's launcher finds the right one."""
    out = torch.empty(1, dtype=torch.int64, device=device)
    _address_of[(1,)](host, out)
    return int(out)
