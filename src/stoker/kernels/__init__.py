"""Every op exists in Triton (`gpu/`), in C++ (`cpu.py` over `csrc/`) and in plain PyTorch (`reference.py`).

`interface.py` lists the ops and says what they compute. `ops.py` defines their arguments.
"""

from importlib import import_module

from stoker.errors import StokerError
from stoker.hardware.device import Device
from stoker.kernels.cpu import CpuKernels
from stoker.kernels.interface import Kernels


def kernels_for(device: Device, threads: int) -> Kernels:
    if not device.is_gpu:
        return CpuKernels(threads)
    try:
        gpu = import_module("stoker.kernels.gpu")  # CPU builds of torch come without Triton
    except ModuleNotFoundError as error:
        raise StokerError(
            f"The GPU kernels need Triton 3.6 or later ({error}). Install it, or use --device cpu."
        ) from None
    return gpu.GpuKernels(device)
