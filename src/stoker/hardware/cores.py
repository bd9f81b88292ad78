"""How many threads to compute with."""

import os
from pathlib import Path

_LAUNCH_THREADS = 2  # one feeds the GPU, one serves clients


def default_threads(*, beside_gpu: bool) -> int:
    """The physical cores that this process may use.

    Beside a GPU, the threads that feed it keep logical CPUs of their own: a worker that loses its core to them in
    the middle of a task stalls the whole layer.
    """
    cpus = os.sched_getaffinity(0)
    logical = min(len(cpus), _cgroup_quota() or len(cpus))
    spare = min(_LAUNCH_THREADS, logical // 2) if beside_gpu else 0
    return max(1, min(len({_core_of(cpu) for cpu in cpus}), logical - spare))


def _core_of(cpu: int) -> str:
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return siblings.read_text() if siblings.exists() else str(cpu)


def _cgroup_quota() -> int | None:
    """The CPUs that a container's quota pays for."""
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "")
    return None if quota == "max" else max(1, int(quota) // int(period))
