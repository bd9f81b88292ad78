"""Choosing cores and NUMA nodes, against made-up /sys trees."""

import os
from pathlib import Path

import pytest

from stoker.hardware.cores import (
    compute_cpus,
    default_threads,
    memory_nodes,
    on_compute_cpus,
    share_cpus,
    spread_over_nodes,
)
from stoker.hardware.memory import host_bytes
from tests.hardware.test_host import write

CPUS, NODES = "sys/devices/system/cpu", "sys/devices/system/node"
QUOTA = {"proc/self/cgroup": "0::/stoker.service", "sys/fs/cgroup/stoker.service/cpu.max": "450000 100000"}
TWO_NODES = {
    "proc/self/numa_maps": "55627bd0f000 default file=/usr/bin/python",
    f"{NODES}/has_memory": "0-2",
    f"{NODES}/node0/cpulist": "0-3,8-11",
    f"{NODES}/node1/cpulist": "4-7,12-15",
    f"{NODES}/node2/cpulist": "",  # memory without cores
}


@pytest.fixture
def allowed(monkeypatch):
    """A fake CPU affinity mask for this thread, which starts with 16 CPUs."""
    cpus = set(range(16))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cpus))
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, new: (cpus.clear(), cpus.update(new)))
    return cpus


def intel(performance_cores):
    """The /sys files of 16 CPUs: performance cores with two threads each, and efficiency cores for the rest."""
    pairs = {cpu: f"{cpu & ~1}-{cpu | 1}" for cpu in range(2 * performance_cores)}
    files = {f"{CPUS}/cpu{cpu}/topology/thread_siblings_list": pair for cpu, pair in pairs.items()}
    return files | {"sys/devices/cpu_atom/cpus": f"{len(pairs)}-15" if len(pairs) < 16 else ""}


@pytest.mark.parametrize(
    ("files", "cpus", "alone", "beside_gpu"),
    [
        pytest.param({}, 16, 16, 14, id="no topology"),
        pytest.param(intel(8), 16, 8, 8, id="two threads a core"),
        pytest.param(intel(6), 12, 6, 6, id="6P+4E"),
        pytest.param(intel(2), 16, 14, 14, id="2P+12E"),
        pytest.param(intel(6) | QUOTA, 12, 4, 2, id="a quota"),
        pytest.param(
            {f"{CPUS}/cpu{cpu}/cpu_capacity": 1024 if cpu < 2 else 900 if cpu < 10 else 400 for cpu in range(16)},
            *(10, 10, 10),
            id="three sizes of Arm core",
        ),
    ],
)
def test_threads_go_to_the_fast_physical_cores(tmp_path, allowed, files, cpus, alone, beside_gpu):
    root = write(tmp_path, files)
    assert compute_cpus(root) == set(range(cpus))
    assert [default_threads(beside_gpu=each, root=root) for each in (False, True)] == [alone, beside_gpu]


@pytest.mark.parametrize(
    ("files", "fast", "all_cores"),
    [(intel(4), 4, 12), (intel(8), 8, 8), ({"sys/devices/cpu_atom/cpus": "6-15"}, 6, 14), (intel(4) | QUOTA, 2, 2)],
    ids=["4P+8E", "one kind", "no second threads", "a quota"],
)
def test_the_count_with_efficiency_cores_leaves_cpus_to_feed_the_gpu(tmp_path, allowed, files, fast, all_cores):
    root = write(tmp_path, files)
    assert [default_threads(beside_gpu=True, all_cores=each, root=root) for each in (False, True)] == [fast, all_cores]


def test_a_process_that_is_confined_to_efficiency_cores_uses_them(tmp_path, allowed):
    allowed -= set(range(12))
    assert compute_cpus(write(tmp_path, intel(6))) == {12, 13, 14, 15}


@pytest.mark.parametrize(("threads", "cpus"), [(6, 12), (7, 16)])
def test_threads_are_confined_to_fast_cores_only_if_each_gets_one(tmp_path, allowed, threads, cpus):
    with on_compute_cpus(threads, write(tmp_path, intel(6))):
        assert allowed == set(range(cpus))
    assert allowed == set(range(16))


def test_memory_goes_to_the_compute_nodes_unless_the_user_has_set_a_policy(tmp_path, allowed):
    root = write(tmp_path, TWO_NODES)
    assert memory_nodes(root) == {0, 1}
    allowed &= {5, 12}
    assert memory_nodes(root) == {1}
    assert memory_nodes(write(root, {"proc/self/numa_maps": "55627bd0f000 bind:0 file=/usr/bin/python"})) == set()


@pytest.mark.skipif(memory_nodes() != {0}, reason="needs a kernel with NUMA, and one node")
def test_the_kernel_is_asked_to_interleave_only_over_several_nodes(tmp_path, allowed):
    memory, root = host_bytes(1 << 20), write(tmp_path, TWO_NODES)
    address, maps = memory.data_ptr(), Path("/proc/self/numa_maps")
    spread_over_nodes(address, len(memory))
    assert "interleave" not in maps.read_text()
    spread_over_nodes(address, len(memory), root)
    assert f"{address:x} interleave:0" in maps.read_text()


@pytest.mark.parametrize(
    ("nodes", "shares"),
    [
        ([1, 0], [{4, 5, 6, 7, 12, 13, 14, 15}, {0, 1, 2, 3, 8, 9, 10, 11}]),
        ([-1] * 4, [{0, 1, 8, 9}, {2, 3, 10, 11}, {4, 5, 12, 13}, {6, 7, 14, 15}]),
        ([1, 1], [{4, 5, 6, 7, 12, 13, 14, 15}, {0, 1, 2, 3, 8, 9, 10, 11}]),
        ([1, -1, 0], [{4, 5, 12, 13}, {2, 3, 10, 11}, {0, 1, 8, 9}]),
        ([0] * 9, [set(range(16))] * 9),
    ],
)
def test_ranks_get_whole_cores_near_their_cards(tmp_path, allowed, nodes, shares):
    pairs = {f"{CPUS}/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}
    write(tmp_path, TWO_NODES | pairs | {f"{NODES}/online": "0-2"})
    assert share_cpus(nodes, tmp_path) == shares
