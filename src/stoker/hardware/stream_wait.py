"""Makes an NVIDIA stream wait for a word of pinned memory, by a stream memory operation that torch does not offer.

No kernel runs during such a wait, so it keeps no multiprocessor busy, and no limit on a kernel's time applies to it.
"""

import ctypes
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from stoker.errors import EngineError
from stoker.hardware.device import Device

_WAIT_VALUE_EQ = 1  # CU_STREAM_WAIT_VALUE_EQ
_KERNEL_EXEC_TIMEOUT = 17  # CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT


@dataclass(frozen=True)
class StreamWait:
    address: int  # of the word, as the GPU sees it
    kernels_time_out: bool  # whether the driver ends long kernels on this card, as it does beside a display

    def until_zero(self) -> None:
        """Holds up later work on the current stream until the word is zero. A graph can capture that."""
        if status := _queue_wait(self.address):
            raise EngineError(f"The driver refused to make a stream wait for the CPU (CUDA error {status}).")


def stream_wait_on(device: Device, word: Tensor) -> StreamWait | None:
    """Tries a wait on a pinned int32 that is zero now. Returns None if the driver has no such waits."""
    if device.vendor != "nvidia":
        return None
    address, card, times_out = ctypes.c_uint64(), ctypes.c_int(), ctypes.c_int()
    try:
        driver = _driver()
        status = (
            driver.cuMemHostGetDevicePointer_v2(ctypes.pointer(address), ctypes.c_void_p(word.data_ptr()), 0)
            or driver.cuCtxGetDevice(ctypes.pointer(card))
            or driver.cuDeviceGetAttribute(ctypes.pointer(times_out), _KERNEL_EXEC_TIMEOUT, card)
            or _queue_wait(address.value)
        )
    except (OSError, AttributeError):  # the library or one of its functions is missing
        return None
    device.synchronize()  # the word may change or be freed once this returns
    return None if status else StreamWait(address.value, bool(times_out.value))


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _queue_wait(address: int) -> int:
    """Returns the driver's status, which is 0 for success."""
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    return int(_driver().cuStreamWaitValue32_v2(stream, ctypes.c_uint64(address), 0, _WAIT_VALUE_EQ))
