"""How much of a card's memory is free once other programs are counted.

CUDA and HIP report what this process could allocate. Under WSL2, on AMD cards and beside a display, that can include
memory which other programs hold, and the driver then pages to RAM without a word. NVML and sysfs count every program.
"""

from pathlib import Path
from typing import Any

import pynvml

from stoker.hardware.cards import pci_folder
from stoker.hardware.host import is_wsl, read_system_file

WSL_RESERVE_BYTES = 512 << 20  # for Windows' desktop to grow into; assumed, not measured
_SAME_MEMORY = 0.9  # two totals that are this close describe the same memory


def safely_free_bytes(vendor: str, properties: Any, runtime_free_bytes: int, root: Path = Path("/")) -> int:
    """Returns the lesser of the runtime's figure and the driver's. `properties` are torch's, of the card."""
    total, free = _from_nvml(properties) if vendor == "nvidia" else _from_sysfs(vendor, properties, root)
    # An integrated GPU also uses RAM that its driver does not count, so the driver's figure would be too low.
    if total < _SAME_MEMORY * properties.total_memory:
        free = runtime_free_bytes
    return max(0, min(free, runtime_free_bytes) - WSL_RESERVE_BYTES * is_wsl(root))


def _from_nvml(properties: Any) -> tuple[int, int]:
    """The total and free bytes, or zeros where NVML has none, as for a MIG slice or in a container without it."""
    try:
        pynvml.nvmlInit()
        # NVML's indices do not follow CUDA_VISIBLE_DEVICES.
        memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{properties.uuid}"))
    except pynvml.NVMLError:
        return 0, 0
    return memory.total, memory.free


def _from_sysfs(vendor: str, properties: Any, root: Path) -> tuple[int, int]:
    """The total and free bytes, or zeros where sysfs has none: for Intel's cards, and under WSL2."""
    if vendor != "amd":
        return 0, 0
    folder = pci_folder(properties, root)
    total, used = (int(read_system_file(folder / f"mem_info_vram_{kind}") or 0) for kind in ("total", "used"))
    return total, total - used
