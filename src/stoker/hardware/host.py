"""Facts about the host (a container's memory limit, the CPU's name, WSL2), and Stoker's cache folder on it."""

import os
import platform
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
from platformdirs import user_cache_path

_WINDOWS_FILE_SYSTEMS = ("9p", "drvfs", "virtiofs")


@dataclass(frozen=True)
class _CgroupFiles:
    mount: str
    limit: str
    usage: str
    file_cache: tuple[str, ...]  # in memory.stat; it counts as usage, but the kernel drops it to make room


_V1 = _CgroupFiles(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_V2 = _CgroupFiles("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file"))


def cgroup_free_bytes(root: Path = Path("/")) -> int | None:
    """What the tightest memory limit above this process still allows, or None if there is no limit."""
    allowances = []
    for folder, files in _memory_cgroups(root):
        if (limit := read_system_file(folder / files.limit)).isdecimal():
            stat = dict(line.split() for line in read_system_file(folder / "memory.stat").splitlines())
            used = int(read_system_file(folder / files.usage) or 0) - sum(
                int(stat.get(key, 0)) for key in files.file_cache
            )
            allowances.append(max(0, int(limit) - used))
    return min(allowances, default=None)


def _memory_cgroups(root: Path) -> Iterator[tuple[Path, _CgroupFiles]]:
    """Yields our cgroup and its ancestors. A container may be told its full path, yet see its own group at the top."""
    for line in read_system_file(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            files, group = _V1 if controllers else _V2, Path(path.lstrip("/"))
            yield from ((root / files.mount / each, files) for each in (group, *group.parents))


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
