"""How many threads to compute with, on which cores, and on which NUMA nodes their memory lies."""

import ctypes
import os
import platform
from collections.abc import Iterator, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from stoker.hardware.cgroups import cgroup_cpus
from stoker.hardware.host import read_system_file

_LAUNCH_THREADS = 2  # one feeds the GPU, one serves clients
_LEAST_FAST_CORES = 4  # fewer cannot keep memory busy, so the slow ones join them
_FAST_CAPACITY = 0.75  # a core counts as fast with this share of the fastest core's capacity
_MBIND = {"x86_64": 237, "aarch64": 235}  # the system call's number: glibc has no wrapper
_MPOL_INTERLEAVE = 3
_ROOT = Path("/")


def default_threads(*, beside_gpu: bool, ranks: int = 1, all_cores: bool = False, root: Path = _ROOT) -> int:
    """The default number of expert threads: one for each physical core among `compute_cpus`.

    With `all_cores`, efficiency cores count too. Beside a GPU, the threads that feed it keep logical CPUs of their own:
    a worker that loses its core to them in the middle of a task stalls the whole layer.
    """
    allowed = os.sched_getaffinity(0)
    logical = min(len(allowed), cgroup_cpus(root) or len(allowed))
    spare = min(_LAUNCH_THREADS * ranks, logical // 2) if beside_gpu else 0
    return max(1, min(_count_cores(allowed if all_cores else compute_cpus(root), root), logical - spare))


def compute_cpus(root: Path = _ROOT) -> set[int]:
    """The CPUs that this thread may use, less a hybrid processor's efficiency cores.

    A layer waits for its slowest task, so whether the efficiency cores help is left to a calibration.
    """
    cpus = os.sched_getaffinity(0)
    capacities = {cpu: int(read_system_file(_folder(cpu, root) / "cpu_capacity") or 0) for cpu in cpus}
    least = _FAST_CAPACITY * max(capacities.values())
    fast = {cpu for cpu in cpus if capacities[cpu] >= least} - _listed(root / "sys/devices/cpu_atom/cpus")
    return fast if _count_cores(fast, root) >= _LEAST_FAST_CORES else cpus


def share_cpus(nodes: Sequence[int], root: Path = _ROOT) -> list[set[int]]:
    """Gives each rank equally many whole cores, preferring those on `nodes[rank]`, the NUMA node of its GPU."""
    cpus, folder = compute_cpus(root), root / "sys/devices/system/node"
    node_of = {cpu: node for node in _listed(folder / "online") for cpu in _listed(folder / f"node{node}/cpulist")}
    siblings = {
        frozenset(_listed(_folder(cpu, root) / "topology/thread_siblings_list") & cpus or {cpu}) for cpu in cpus
    }
    cores = sorted(siblings, key=lambda core: (node_of.get(min(core), 0), min(core)))
    if not (each := len(cores) // len(nodes)):
        return [cpus] * len(nodes)
    shares: list[list[frozenset[int]]] = [[] for _ in nodes]
    for is_near in (True, False):
        for share, node in zip(shares, nodes, strict=True):
            share += [core for core in cores if not is_near or node_of.get(min(core)) == node][: each - len(share)]
            cores = [core for core in cores if core not in share]
    return [set().union(*share) for share in shares]


def on_compute_cpus(threads: int, root: Path = _ROOT) -> AbstractContextManager[None]:
    """Confines the threads that start in this context to `compute_cpus`, if those have a core for each."""
    cpus = compute_cpus(root)
    return (
        nullcontext() if cpus == os.sched_getaffinity(0) or threads > _count_cores(cpus, root) else cpu_affinity(cpus)
    )


@contextmanager
def cpu_affinity(cpus: Set[int]) -> Iterator[None]:
    """Confines the calling thread to `cpus` within the context. Threads that it starts there stay confined."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def memory_nodes(root: Path = _ROOT) -> set[int]:
    """The NUMA nodes of the CPUs that compute. Empty if the user has set a memory policy."""
    if not (maps := root / "proc/self/numa_maps").exists():
        return set()
    # The kernel counts the pages of every mapping that a read covers, so a buffered read would take milliseconds.
    with maps.open("rb", buffering=0) as lines:
        if lines.readline().split()[1:2] != [b"default"]:
            return set()
    cpus, nodes = compute_cpus(root), root / "sys/devices/system/node"
    return {node for node in _listed(nodes / "has_memory") if cpus & _listed(nodes / f"node{node}/cpulist")}


def spread_over_nodes(address: int, nbytes: int, root: Path = _ROOT) -> None:
    """Interleaves untouched pages over `memory_nodes`. This is only a hint, since a container may forbid it.

    Any thread may read any expert. Left where the loader first touched it, the bank could lie behind one node's
    memory channels.
    """
    nodes, call = memory_nodes(root), _MBIND.get(platform.machine())
    if len(nodes) > 1 and call:
        words = max(nodes) // 64 + 1
        mask = sum(1 << node for node in nodes).to_bytes(8 * words, "little")
        before = map(ctypes.c_ulong, (call, address, nbytes, _MPOL_INTERLEAVE))
        ctypes.CDLL(None).syscall(*before, mask, ctypes.c_ulong(64 * words + 1), ctypes.c_ulong(0))


def _count_cores(cpus: set[int], root: Path) -> int:
    return len({read_system_file(_folder(cpu, root) / "topology/thread_siblings_list") or cpu for cpu in cpus})


def _folder(cpu: int, root: Path) -> Path:
    return root / f"sys/devices/system/cpu/cpu{cpu}"


def _listed(path: Path) -> set[int]:
    """Reads a file with a list such as 0-3,8."""
    ranges = (item.split("-") for item in read_system_file(path).split(",") if item)
    return {number for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1)}
