"""Large allocations, on the host (pinned or not) and on the device."""

import ctypes
import mmap
import resource
from collections.abc import Iterable
from contextlib import suppress

import torch
from torch import Tensor

from stoker.errors import StokerError
from stoker.hardware.cores import spread_over_nodes
from stoker.hardware.device import Device

_PORTABLE_AND_MAPPED = 3  # cudaHostRegisterPortable | cudaHostRegisterMapped


class _Mapping(mmap.mmap):
    """A mapping that unpins itself when it is freed, which happens once no tensor refers to it."""

    pinned_at = 0

    def __del__(self) -> None:
        if self.pinned_at:
            torch.cuda.cudart().cudaHostUnregister(self.pinned_at)


def host_bytes(count: int, pinned_for: Device | None = None) -> Tensor:
    """Zeroed host memory on huge pages. A GPU named in `pinned_for` can read and write it from its kernels."""
    if pinned_for is None:
        return torch.frombuffer(_map(count), dtype=torch.uint8)
    memory, pinned = partly_pinned_bytes(count, pinned_for, [count])
    if not pinned:
        raise StokerError(
            f"The driver could not pin {count / 2**20:.0f} MiB of host memory. Free some memory, stop other "
            "programs that use the GPU, lower --max-step-tokens, or use --device cpu."
        )
    return memory


def partly_pinned_bytes(
    count: int, device: Device, lengths: Iterable[int], spare_bytes: int = 0, spare_if_partly: int = 0
) -> tuple[Tensor, int]:
    """Allocates host memory, and pins the first of `lengths` that the driver allows. Also returns that length, or 0.

    No driver reports its limit, so that is found by trying. `spare_bytes` of the limit are left for later allocations,
    and `spare_if_partly` more unless all is pinned.

    Mapping and then registering is about ten times faster than having the driver allocate, and torch's own
    pinned allocator would round the size up to a power of two.
    """
    if device.is_gpu and not device.is_cuda:
        return torch.zeros(count, dtype=torch.uint8, pin_memory=True), count
    mapping = _map(count)
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    spares = [host_bytes(spare_bytes, device)] if spare_bytes else []
    for length in lengths:
        if length < count and spare_if_partly:
            spares.append(host_bytes(spare_if_partly, device))
            spare_if_partly = 0
        if _pin(mapping, memory[:length], device):
            return memory, length
    return memory, 0


def _map(count: int) -> _Mapping:
    mapping = _Mapping(-1, count, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # a kernel without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    spread_over_nodes(ctypes.addressof(ctypes.c_char.from_buffer(mapping)), count)
    return mapping


def _pin(mapping: _Mapping, memory: Tensor, device: Device) -> bool:
    if not device.is_gpu:
        return True
    memory[:: mmap.PAGESIZE] = 0  # all cores fault the pages in, where the driver would use one
    if int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), len(memory), _PORTABLE_AND_MAPPED)):
        with suppress(RuntimeError):  # the runtime keeps the error, and blames it on the next launch
            torch.ones(1, device=device.torch)
        return False
    mapping.pinned_at = memory.data_ptr()
    return True


def device_bytes(count: int, device: Device) -> Tensor:
    """Allocates uninitialised memory on the device."""
    return torch.empty(count, dtype=torch.uint8, device=device.torch) if device.is_gpu else host_bytes(count)


def release_heap() -> None:
    """Returns freed heap memory to the system. glibc otherwise keeps an arena of it for each thread that has run."""
    ctypes.CDLL(None).malloc_trim(0)


def peak_host_bytes() -> int:
    """This process's peak resident memory, mapped files included."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
