"""Checks NVIDIA's driver. If it is too old, torch only warns, and reports no GPU as if the machine had none."""

import ctypes

import torch

from stoker.errors import StokerError


def refuse_old_driver() -> None:
    """A build of torch runs on any driver of its own major CUDA version, or of a later one."""
    built_for = torch.version.cuda
    if not built_for or not (found := _driver_version()):
        return
    major, minor, needed = found // 1000, found % 1000 // 10, int(built_for.partition(".")[0])
    if major < needed:
        raise StokerError(
            f"The NVIDIA driver supports CUDA {major}.{minor}, but torch {torch.__version__} needs CUDA {needed}.0 or "
            f"later. Update the driver, install torch's build for CUDA {major}, or use --device cpu."
        )


def describe_torch() -> str:
    """Describes torch's version, the GPUs that it was built for, and the driver."""
    builds = {"ROCm": torch.version.hip, "CUDA": torch.version.cuda, "XPU": getattr(torch.version, "xpu", None)}
    built_for = next((f"{name} {version}" for name, version in builds.items() if version), "the CPU only")
    found = _driver_version()
    driver = f"; the driver supports CUDA {found // 1000}.{found % 1000 // 10}" if found else ""
    return f"{torch.__version__}, for {built_for}{driver}"


def _driver_version() -> int:
    """The CUDA version that the driver supports, such as 12040 for 12.4. It is 0 without a driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.pointer(version))
    return version.value
