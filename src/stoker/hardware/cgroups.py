"""The limits that a container or systemd puts on this process's memory and CPU time, under cgroup v1 or v2."""

from collections.abc import Iterator
from pathlib import Path

from stoker.hardware.host import read_system_file

_ROOT = Path("/")


def cgroup_free_bytes(root: Path = _ROOT) -> int | None:
    """What the tightest memory limit above this process still allows, or None if there is no limit.

    `memory.high` counts as a limit, since the kernel throttles and swaps a group that passes it.
    """
    allowances = []
    for folder, is_v1 in _groups("memory", root):
        names = ("memory.limit_in_bytes",) if is_v1 else ("memory.max", "memory.high")
        if limits := [int(text) for name in names if (text := read_system_file(folder / name)).isdecimal()]:
            allowances.append(max(0, min(limits) - _used_bytes(folder, is_v1)))
    return min(allowances, default=None)


def cgroup_cpus(root: Path = _ROOT) -> int | None:
    """The whole CPUs that the tightest quota above this process pays for, or None if there is no quota."""
    quotas = []
    for folder, is_v1 in _groups("cpu", root):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
        quota, _, period = " ".join(read_system_file(folder / name) for name in names).partition(" ")
        if quota.isdecimal():  # no quota is "max" in v2, and -1 in v1
            quotas.append(max(1, int(quota) // int(period)))
    return min(quotas, default=None)


def _used_bytes(folder: Path, is_v1: bool) -> int:
    """A group's memory without its file cache, which the kernel drops to make room."""
    usage, prefix = ("memory.usage_in_bytes", "total_") if is_v1 else ("memory.current", "")
    stat = dict(line.split() for line in read_system_file(folder / "memory.stat").splitlines())
    file_cache = sum(int(stat.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))
    return int(read_system_file(folder / usage) or 0) - file_cache


def _groups(controller: str, root: Path) -> Iterator[tuple[Path, bool]]:
    """Yields the folders of our group and of its ancestors, each with whether it is of v1.

    A container may be told its group's full path, yet see that group at the top.
    """
    for line in read_system_file(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / (controller if controllers else ""), Path(path.lstrip("/"))
            yield from ((mount / each, bool(controllers)) for each in (group, *group.parents))
