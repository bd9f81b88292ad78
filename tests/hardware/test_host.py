from types import SimpleNamespace

import pytest

from stoker.hardware.cgroups import cgroup_cpus, cgroup_free_bytes
from stoker.hardware.device import Device
from stoker.hardware.host import is_wsl
from stoker.hardware.machine import UNLIMITED, Machine
from stoker.options import Options
from stoker.planning.advice import loading_warning

V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("files", "free"),
    [
        pytest.param({}, None, id="no cgroups"),
        pytest.param({"proc/self/cgroup": "0::/", f"{V2}/memory.max": "max"}, None, id="no limit"),
        pytest.param(
            {
                "proc/self/cgroup": "0::/",
                f"{V2}/memory.max": 1000,
                f"{V2}/memory.current": 900,
                f"{V2}/memory.stat": "anon 200\nactive_file 300\ninactive_file 400",
            },
            800,
            id="v2, full of file cache",
        ),
        pytest.param(
            {
                "proc/self/cgroup": "0::/pod/app",
                f"{V2}/pod/app/memory.max": 5000,
                f"{V2}/pod/app/memory.current": 100,
                f"{V2}/pod/memory.max": 1000,
                f"{V2}/pod/memory.current": 700,
            },
            300,
            id="v2, a tighter parent",
        ),
        pytest.param(
            {
                "proc/self/cgroup": "0::/system.slice/stoker.service",
                f"{V2}/system.slice/stoker.service/memory.max": "max",
                f"{V2}/system.slice/stoker.service/memory.high": 600,
                f"{V2}/system.slice/stoker.service/memory.current": 100,
                f"{V2}/system.slice/memory.max": 1000,
                f"{V2}/system.slice/memory.high": 2000,
            },
            500,
            id="v2, systemd's MemoryHigh",
        ),
        pytest.param(
            {
                "proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/",
                f"{V1}/memory.limit_in_bytes": 1000,
                f"{V1}/memory.usage_in_bytes": 600,
                f"{V1}/memory.stat": "inactive_file 1\ntotal_inactive_file 100",
            },
            500,
            id="v1, mounted at the container's own group",
        ),
    ],
)
def test_free_memory_follows_the_tightest_cgroup_limit(tmp_path, files, free):
    assert cgroup_free_bytes(write(tmp_path, files)) == free


def quota_v1(group, microseconds):
    return {f"{V2}/cpu/{group}/cpu.cfs_quota_us": microseconds, f"{V2}/cpu/{group}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "files", "cpus"),
    [
        pytest.param("0::/a", {f"{V2}/a/cpu.max": "max 100000"}, None, id="v2, no quota"),
        pytest.param("0::/", {f"{V2}/cpu.max": "50000 100000"}, 1, id="v2, half a CPU"),
        pytest.param("0::/a/b", {f"{V2}/a/b/cpu.max": "400000 100000"}, 4, id="v2, systemd's CPUQuota"),
        pytest.param(
            "0::/a/b/c",
            {f"{V2}/a/b/c/cpu.max": "80000 10000", f"{V2}/a/b/cpu.max": "max 100000", f"{V2}/a/cpu.max": "3500 1000"},
            3,
            id="v2, a tighter slice",
        ),
        pytest.param("3:cpu,cpuacct:/a", quota_v1("a", -1), None, id="v1, no quota"),
        pytest.param("3:cpu,cpuacct:/a/b\n0::/", quota_v1("a/b", -1) | quota_v1("a", 400000), 4, id="v1, a parent"),
        pytest.param("3:cpuacct,cpu:/docker/abc", quota_v1("", 200000), 2, id="v1, in a container"),
        pytest.param("4:cpuset:/a\n3:cpu:/b", quota_v1("a", 200000), None, id="v1, another controller's path"),
    ],
)
def test_cpus_follow_the_tightest_cgroup_quota(tmp_path, groups, files, cpus):
    assert cgroup_cpus(write(tmp_path, files | {"proc/self/cgroup": groups})) == cpus


def test_a_container_limit_bounds_the_machines_host_memory(monkeypatch):
    monkeypatch.setattr("stoker.hardware.machine.cgroup_free_bytes", lambda: 1 << 20)
    machine = Machine.here(Device("cpu"))
    assert machine.in_container
    assert machine.host_bytes < 2**30


@pytest.mark.parametrize(("release", "wsl"), [("6.6.87.2-microsoft-standard-WSL2", True), ("6.8.0-45-generic", False)])
def test_wsl_is_detected_from_the_kernel_release(tmp_path, release, wsl):
    assert is_wsl(write(tmp_path, {"proc/sys/kernel/osrelease": release})) == wsl


@pytest.mark.parametrize("wsl", [True, False])
def test_wsl_is_expected_to_pin_half_of_its_ram(monkeypatch, wsl):
    monkeypatch.setattr("stoker.hardware.machine.is_wsl", lambda: wsl)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=48 << 30, available=40 << 30))
    assert Machine.here(Device("cpu")).pinnable_bytes == (24 << 30 if wsl else UNLIMITED)


def test_a_model_on_a_windows_drive_gets_a_warning(tmp_path, monkeypatch):
    write(tmp_path, {"c/model/config.json": "{}", "cache/config.json": "{}"})
    (tmp_path / "link").symlink_to(tmp_path / "c/model")
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4"), SimpleNamespace(mountpoint=tmp_path / "c", fstype="9p")]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)

    def warning(name, wsl=True):
        return loading_warning(str(tmp_path / name), Options(), Machine("test", None, 0, 1, is_wsl=wsl))

    assert "Windows drive" in warning("c/model")
    assert "Windows drive" in warning("link")
    assert warning("cache") is None
    assert warning("c/model", wsl=False) is None
