"""Checks the driver and the card against torch's build, and names the build that would work.

torch itself only warns. With a driver that is too old it reports no GPU, as if the machine had none, and with a card
that it was not built for, its first kernel fails. `scripts/check-prerequisites.sh` applies the same rules before torch
is downloaded.
"""

import ctypes
import re
import shlex
import sys
from collections.abc import Sequence

import pynvml
import torch

from stoker.errors import StokerError

TESTED_TORCH = "2.13.0"
# Compute capabilities, as 86 for 8.6. Triton assembles Blackwell's kernels with CUDA 13, whatever torch's build is.
_TURING, _BLACKWELL = 75, 100
_UPDATE = "Update the driver to version 580 or later"


def refuse_old_driver() -> None:
    """A build of torch runs on any driver of its own major CUDA version, or of a later one."""
    built_for = torch.version.cuda
    if not built_for or not (found := _driver_version()):
        return
    major, minor, needed = found // 1000, found % 1000 // 10, int(built_for.partition(".")[0])
    if major < needed:
        raise StokerError(
            f"The NVIDIA driver supports CUDA {major}.{minor}, but torch {torch.__version__} needs CUDA {needed}.0 or "
            f"later. {nvidia_remedy()}"
        )


def refuse_unsupported_card(name: str) -> None:
    """Checks that torch has kernels for the current CUDA or ROCm device."""
    properties, built_for = torch.cuda.get_device_properties(), torch.cuda.get_arch_list()
    if torch.version.hip:
        target, targets = properties.gcnArchName.partition(":")[0], [each.partition(":")[0] for each in built_for]
        # A target such as gfx11-generic serves several cards.
        is_supported = target in targets or not all(re.fullmatch(r"gfx\w+", each) for each in targets)
        remedy = "Install a ROCm build that lists it, or use --device cpu."
    else:
        capability = 10 * properties.major + properties.minor
        target, is_supported = f"sm_{capability}", any(_runs_on(each, capability) for each in built_for)
        remedy = "" if is_supported else nvidia_remedy([capability])
    if built_for and not is_supported:
        raise StokerError(
            f"torch {torch.__version__} has no kernels for the {name} ({target}), only for {', '.join(built_for)}. "
            + remedy
        )


def nvidia_remedy(capabilities: Sequence[int] = ()) -> str:
    """Says how to get a driver and a build of torch that suit each other and the newest of the NVIDIA cards."""
    newest, cuda = max(capabilities or _capabilities(), default=None), _driver_version() // 1000
    if newest and newest < _TURING:
        return "Stoker's GPU kernels need an RTX 20 or a later card. Use --device cpu."
    if cuda >= 13:
        return f"Install torch's build for CUDA 13:\n  {_install_command('cu130')}"
    if not (torch.version.cuda or "").startswith("13."):
        update = f"{_UPDATE}, and then run:\n  {_install_command('cu130')}"
    else:
        update = f"{_UPDATE}, or use --device cpu."
    if cuda == 12 and newest and newest < _BLACKWELL:
        return f"{update}\nTo keep this driver, install torch's build for CUDA 12:\n  {_install_command('cu126')}"
    return update


def describe_torch() -> str:
    """Describes torch's version, the GPUs that it was built for, and the driver."""
    builds = {"ROCm": torch.version.hip, "CUDA": torch.version.cuda, "XPU": getattr(torch.version, "xpu", None)}
    built_for = next((f"{name} {version}" for name, version in builds.items() if version), "the CPU only")
    found = _driver_version()
    driver = f"; the driver supports CUDA {found // 1000}.{found % 1000 // 10}" if found else ""
    return f"{torch.__version__}, for {built_for}{driver}"


def _runs_on(architecture: str, capability: int) -> bool:
    """Machine code (sm_86) runs on later cards of its major version, and PTX (compute_86) on all later cards."""
    built_for = int(re.sub(r"\D", "", architecture))
    return built_for <= capability and (architecture.startswith("compute") or built_for // 10 == capability // 10)


def _install_command(build: str) -> str:
    """The version names the build, or pip would keep the one that is installed."""
    index = f"https://download.pytorch.org/whl/{build}"
    return f"{shlex.quote(sys.executable)} -m pip install torch=={TESTED_TORCH}+{build} --index-url {index}"


def _capabilities() -> list[int]:
    """The compute capability of each NVIDIA card, as NVML reports it even where torch finds no GPU."""
    try:
        pynvml.nvmlInit()
        cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [10 * major + minor for major, minor in map(pynvml.nvmlDeviceGetCudaComputeCapability, cards)]
    except pynvml.NVMLError:
        return []


def _driver_version() -> int:
    """The CUDA version that the driver supports, such as 12040 for 12.4. It is 0 without a driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.pointer(version))
    return version.value
