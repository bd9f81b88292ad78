"""Large host allocations."""

import mmap
import resource
from contextlib import suppress

import torch
from torch import Tensor

from stoker.errors import StokerError
from stoker.hardware.device import Device

_PORTABLE_AND_MAPPED = 3  # cudaHostRegisterPortable | cudaHostRegisterMapped


class _Mapping(mmap.mmap):
    """Tensors over a mapping keep it alive, so this is where the driver must let go of it."""

    pinned_at = 0

    def __del__(self) -> None:
        if self.pinned_at:
            torch.cuda.cudart().cudaHostUnregister(self.pinned_at)


def host_bytes(count: int, pinned_for: Device | None = None) -> Tensor:
    """Zeroed host memory on huge pages. A GPU named in `pinned_for` can read and write it from its kernels.

    Mapping and then registering is about ten times faster than having the driver allocate, and torch's own
    pinned allocator would round the size up to a power of two.
    """
    if pinned_for and pinned_for.is_gpu and not pinned_for.is_cuda:
        return torch.zeros(count, dtype=torch.uint8, pin_memory=True)
    mapping = _Mapping(-1, count, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # a kernel without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    if pinned_for and pinned_for.is_gpu:
        status = int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), count, _PORTABLE_AND_MAPPED))
        if status:
            raise StokerError(
                f"The driver could not pin {count / 2**30:.1f} GiB of host memory (error {status}). "
                "Free some memory, raise the limit on locked memory, or use --moe-backend cpu."
            )
        mapping.pinned_at = memory.data_ptr()
    return memory


def device_bytes(count: int, device: Device) -> Tensor:
    """Memory on the device, with any contents."""
    return torch.empty(count, dtype=torch.uint8, device=device.torch) if device.is_gpu else host_bytes(count)


def peak_host_bytes() -> int:
    """This process's peak resident memory, mapped files included."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
