"""Facts about the host (the CPU's name, WSL2), and Stoker's cache folder on it."""

import os
import platform
import tempfile
from pathlib import Path

import psutil
from platformdirs import user_cache_path

_WINDOWS_FILE_SYSTEMS = ("9p", "drvfs", "virtiofs")


def cpu_name(root: Path = Path("/")) -> str:
    lines = (line.partition(":") for line in read_system_file(root / "proc/cpuinfo").splitlines())
    return next((name.strip() for key, _, name in lines if key.strip() == "model name"), platform.machine())


def is_wsl(root: Path = Path("/")) -> bool:
    return "microsoft" in read_system_file(root / "proc/sys/kernel/osrelease").lower()


def is_on_windows_drive(path: Path) -> bool:
    """Call it only under WSL2, since other virtual machines share folders through the same file systems."""
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = path.resolve()
    return next((mounts[each] for each in (path, *path.parents) if each in mounts), None) in _WINDOWS_FILE_SYSTEMS


def read_system_file(path: Path) -> str:
    """Reads a file in /sys or /proc. Returns "" if it is missing or unreadable, as for a card that is asleep."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def cache_folder() -> Path:
    """The folder for files that can be recomputed if they are lost."""
    return Path(os.environ.get("STOKER_CACHE_DIR") or user_cache_path("stoker"))


def write_atomically(path: Path, text: str) -> None:
    """Replaces a file so that other processes see its old text or its new text, and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        draft.write_text(text)
        draft.replace(path)
