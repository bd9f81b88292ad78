import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from stoker.bench import bug_report, machine_report
from stoker.bench.findings import findings_of
from stoker.bench.machine_report import CpuInfo, MachineReport, PinningTrial, sample_rates, try_pinning
from stoker.experts.calibration.costs import Calibration
from stoker.hardware import driver, memory
from stoker.hardware.cards import Card, find_cards
from stoker.hardware.device import Device
from stoker.hardware.machine import Gpu, Machine
from stoker.kernels.check.record import Record
from stoker.kernels.tables import Tile
from tests.hardware.test_host import write
from tests.support.backends import open_target

GIB = 2**30
CARD = Card("0000:01:00.0", "nvidia", "nvidia", "580.1", 16, 16)
DESKTOP = MachineReport(
    torch="2.13.0, for CUDA 13.0",
    vendor="nvidia",
    no_gpu_because=None,
    cards=[CARD],
    machine=Machine("A card", Gpu(12 * GIB, 11 * GIB), 60 * GIB, 8),
    self_test_failure=None,
    cores=CpuInfo("A processor", 24, False, 0.02, "avx2", "avx2"),
    has_huge_pages=True,
    pinning=PinningTrial(32 * GIB, 32 * GIB),
    rates=Calibration(10**6, 450e9, 50e12, 24e9, 60e9, 5e-6, 20e-6, 4e-6),
)
NO_GPU = {"vendor": "cpu", "machine": {"gpu": None}, "pinning": None}


def changed(changes):
    """Returns `DESKTOP` with these fields changed. A dict changes the fields of a nested dataclass."""
    parts = {key: replace(getattr(DESKTOP, key), **each) for key, each in changes.items() if isinstance(each, dict)}
    return replace(DESKTOP, **changes | parts)


@pytest.mark.parametrize(
    ("changes", "name", "says"),
    [
        (NO_GPU | {"cards": []}, "no_gpu", "install its driver and"),
        (NO_GPU | {"no_gpu_because": "The driver is old."}, "no_gpu", "The driver is old."),
        (NO_GPU | {"cards": [replace(CARD, vendor="amd")]}, "unused_gpu", "torch's ROCm build"),
        (NO_GPU | {"cards": [replace(CARD, driver="nouveau")]}, "no_driver", "nouveau"),
        (NO_GPU | {"cards": [replace(CARD, vendor="amd", driver=None)]}, "no_driver", "ROCm"),
        ({"self_test_failure": "graph replay failed"}, "plain_schedule", "graph replay failed"),
        ({"kernel_checks": Record(failed={"a": "op: linear", "b": "op: linear"})}, "wrong_kernel", "op: linear"),
        ({"kernel_checks": Record({"a"}, {"b": Tile(16, 32, 64)})}, "replaced_tiles", "stoker tune"),
        ({"machine": {"distrusted": True}}, "plain_schedule", "STOKER_PLAIN_SCHEDULE"),
        (
            {"machine": {"gpu": Gpu(12 * GIB, 11 * GIB, has_graphs=False)}, "pinning": None},
            "plain_schedule",
            "no other",
        ),
        ({"pinning": {"pinned_bytes": GIB}}, "pinning", "1.00 GiB of 32.00 GiB"),
        ({"machine": {"gpu": Gpu(12 * GIB, 5 * GIB)}}, "gpu_in_use", "5.00 GiB"),
        ({"cards": [replace(CARD, lanes=4), replace(CARD, vendor="amd", lanes=1)]}, "narrow_link", "4 of its 16"),
        ({"rates": {"link_bytes_per_s": 3e9}}, "slow_link", "3.0 GB/s"),
        ({"cores": {"busy_share": 0.5}}, "busy_cpu", "50%"),
        ({"cores": {"widest_isa": "avx512"}}, "narrow_isa", "STOKER_CPU_ISA"),
        ({"cores": {"isa": "portable", "widest_isa": "portable"}}, "narrow_isa", "no AVX2"),
        ({"cores": {"is_confined": True}}, "few_threads", "8 of 24"),
        ({"rates": {"cpu_expert_seconds": 50e-6}}, "slow_cores", "33%"),
        ({"rates": {"dram_bytes_per_s": 18e9}}, "slow_ram", "18.0 GB/s"),
        ({"has_huge_pages": False}, "no_huge_pages", "madvise"),
        ({"machine": {"in_container": True}}, "ram_limit", "60.00 GiB"),
        ({"machine": {"is_wsl": True}}, "ram_limit", ".wslconfig"),
    ],
)
def test_each_fault_gives_one_finding_with_a_remedy(changes, name, says):
    [finding] = findings_of(changed(changes))
    assert finding.name == name
    assert says in f"{finding.problem} {finding.remedy}"


def test_a_healthy_desktop_has_no_findings(stoker, monkeypatch):
    monkeypatch.setattr("stoker.bench.machine_report.inspect_machine", lambda *_: DESKTOP)
    text = stoker("doctor").stdout
    for part in ("driver nvidia 580.1, 16 of 16 lanes", "24.0 GB/s", "32.00 GiB of", "8 threads", "Nothing was found"):
        assert part in text
    report = json.loads(stoker("doctor", "--json").stdout)
    rates = {"gpu_gb_s": 450, "gpu_tflops": 50, "link_gb_s": 24, "dram_gb_s": 60, "cpu_gb_s": 50}
    assert (report["rates"], report["findings"]) == (pytest.approx(rates), [])


@pytest.mark.parametrize(("all_core_threads", "is_said"), [(8, False), (22, True)])
def test_doctor_mentions_efficiency_cores(stoker, monkeypatch, all_core_threads, is_said):
    report = changed({"machine": {"all_core_threads": all_core_threads}})
    monkeypatch.setattr(machine_report, "inspect_machine", lambda *_: report)
    assert (f"also tries {all_core_threads} threads" in stoker("doctor").stdout) == is_said


@pytest.mark.parametrize(
    ("passed", "says"), [(set(), "not checked yet"), ({"a", "b"}, "2 variants matched their references, 0 failed")]
)
def test_doctor_says_whether_the_kernels_have_been_checked(stoker, monkeypatch, passed, says):
    monkeypatch.setattr(
        "stoker.bench.machine_report.inspect_machine", lambda *_: replace(DESKTOP, kernel_checks=Record(passed))
    )
    assert says in stoker("doctor").stdout
    report = json.loads(stoker("doctor", "--json").stdout)
    assert (report["kernel_checks"], report["findings"]) == ({"passed": len(passed), "replaced": 0, "failed": 0}, [])


@pytest.fixture
def small_samples(monkeypatch):
    monkeypatch.setattr(machine_report, "_SAMPLE_BYTES", 1 << 24)
    monkeypatch.setattr(machine_report, "_MAX_PINNED_BYTES", 1 << 28)
    monkeypatch.setattr(machine_report, "_LAYER_EXPERTS", 4)


def test_doctor_measures_this_machine_and_writes_no_files(stoker, device, small_samples, cache_folder):
    report = json.loads(stoker("doctor", "--json", "--device", device.upper()).stdout)
    on_gpu = {"gpu_gb_s", "gpu_tflops", "link_gb_s"} if device != "cpu" else set()
    assert {name for name, rate in report["rates"].items() if rate} == {"dram_gb_s", "cpu_gb_s"} | on_gpu
    assert report["torch"].startswith(torch.__version__)
    assert 1 <= report["cpu"]["threads"] <= len(os.sched_getaffinity(0))
    assert report["pinning"] is None
    assert not cache_folder.exists()


def test_pinning_is_tried_only_when_asked(stoker, small_samples, monkeypatch):
    device = Device("cpu")
    device.is_cuda = True
    monkeypatch.setattr(machine_report, "Device", lambda kind: device)
    monkeypatch.setattr(machine_report, "sample_rates", lambda *_: DESKTOP.rates)
    monkeypatch.setattr(machine_report, "try_pinning", lambda _, nbytes: PinningTrial(nbytes, 1))
    assert json.loads(stoker("doctor", "--json").stdout)["pinning"] is None
    assert json.loads(stoker("doctor", "--json", "--pinning").stdout)["pinning"]["pinned_bytes"] == 1


def test_an_nvidia_card_beside_torchs_cpu_build_gets_the_command(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(driver, "_driver_version", lambda: 13000)
    monkeypatch.setattr(driver, "_capabilities", lambda: [86])
    [finding] = findings_of(changed(NO_GPU))
    assert (finding.name, "-m pip install torch==2.13.0+cu130" in finding.remedy) == ("unused_gpu", True)


@pytest.fixture
def write_report(stoker, small_samples, cache_folder, tmp_path, monkeypatch):
    """Runs `stoker doctor --report` as ada on engine-pc, with a tiny model, and returns the one file that it writes."""
    tiny = {"hidden_size": 128, "num_attention_heads": 4, "head_dim": 32, "moe_intermediate_size": 64}
    monkeypatch.setattr(bug_report, "_MODEL", bug_report._MODEL | tiny)
    monkeypatch.setattr(bug_report, "_DECODE_TOKENS", 8)
    monkeypatch.setattr(bug_report, "_PROMPT_TOKENS", 128)
    (home := tmp_path / "Ada Lovelace").mkdir()
    monkeypatch.chdir(home)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("LOGNAME", "ada")
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setattr("platform.node", lambda: "engine-pc.example")

    def write(*flags):
        result = stoker("doctor", "--report", *flags)
        [path] = home.iterdir()
        assert result.exit_code == 0 and path.name in result.stdout
        return path.read_text()

    return write


def test_a_bug_report_has_the_machine_the_versions_and_a_benchmark(write_report, device, tmp_path):
    report = json.loads(text := write_report("--device", device))
    assert report["versions"]["packages"]["torch"] == torch.__version__
    assert report["machine"]["rates"]["cpu_gb_s"] > 0
    assert report["benchmark"]["decode"][0]["tok_s"] > 0 and report["benchmark"]["prefill"][0]["ttft_ms"] > 0
    assert report["kernel_checks"] is None if device == "cpu" else report["kernel_checks"]["passed"] > 0
    assert [each for each in (str(tmp_path), sys.prefix, "hf_secret") if each in text] == []


def test_a_bug_report_keeps_an_error_but_not_its_names_and_paths(write_report, monkeypatch):
    def fail(*_):
        raise RuntimeError(
            f"ptxas failed at 5 GB/s on engine-pc (engine-pc.example) for ada: {Path.home()}/.triton/a.ptx, "
            "'/mnt/c/Users/Mary Somerville/x', PATH=a:/opt/private, ~/private, file:///srv/private and C:\\private. "
            "See https://download.pytorch.org/whl/cu126"
        )

    monkeypatch.setattr(bug_report, "inspect_machine", lambda *_: DESKTOP)
    monkeypatch.setattr(bug_report, "run_bench", fail)
    report = json.loads(write_report("--device", "cpu"))
    assert report["benchmark"]["error"] == (
        "RuntimeError: ptxas failed at 5 GB/s on <host> (<host>) for <user>: <path> '<path>', PATH=a:<path> <path> "
        "<path> and <path> See https://download.pytorch.org/whl/cu126"
    )
    assert report["benchmark"]["traceback"][-2].startswith("stoker.bench.bug_report._benchmark:")
    assert report["machine"]["device"] == "A card"


def test_an_old_driver_is_a_finding_and_the_cpu_is_still_measured(stoker, small_samples, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)
    monkeypatch.setattr(driver, "_driver_version", lambda: 12040)
    result = stoker("doctor")
    assert result.exit_code == 0
    assert "for CUDA 13.0; the driver supports CUDA 12.4" in result.stdout
    assert "Update the driver" in result.stdout
    assert "GB/s through 4-bit experts" in result.stdout


@pytest.mark.parametrize("pins", [True, False])
def test_the_link_is_timed_whether_or_not_the_bank_is_pinned(device, small_samples, monkeypatch, pins):
    kernels, opened = open_target(device, monkeypatch)
    if not pins:
        monkeypatch.setattr(memory, "_pin", lambda *_: False)
    rates = sample_rates(opened, kernels, 1, 1 << 23, 1 << 21)
    assert min(rates.link_bytes_per_s, rates.gpu_bytes_per_s, rates.gpu_flops, rates.cpu_bytes_per_s) > 0


@pytest.mark.parametrize(("limit", "least"), [(8 * GIB, 4 * GIB), (GIB, GIB * 2 // 3), (0, 0)])
def test_the_pinning_limit_is_found_by_trying(monkeypatch, limit, least):
    monkeypatch.setattr(memory, "_pin", lambda mapping, part, device: len(part) <= limit)
    assert least <= try_pinning(Device("cpu"), 4 * GIB).pinned_bytes <= min(limit, 4 * GIB)


def plug_in(root, *chain, driver=None):
    """Adds a chain of PCI devices to a fake sysfs, each as address, vendor, class, and current and maximum lanes."""
    folder, listed = root / "sys/devices/pci0000:00", root / "sys/bus/pci/devices"
    listed.mkdir(parents=True, exist_ok=True)
    for address, *values in chain:
        names = "vendor", "class", "current_link_width", "max_link_width"
        folder = write(folder / address, dict(zip(names, values, strict=False)))
        (listed / address).symlink_to(folder)
    if driver:
        (folder / "driver").symlink_to(write(root / "sys/bus/pci/drivers" / driver.name, driver.files))


def test_a_cards_lanes_are_those_of_its_pcie_slot(tmp_path):
    bridge, display = "0x060400", "0x030000"
    nvidia = SimpleNamespace(name="nvidia", files={"module/version": "580.1"})
    amdgpu = SimpleNamespace(name="amdgpu", files={"bind": ""})
    plug_in(tmp_path, ("00:01.0", "0x8086", bridge, 8, 16), ("01:00.0", "0x10de", display, 8, 16), driver=nvidia)
    plug_in(tmp_path, ("00:02.0", "0x8086", display, 0, 255))  # integrated
    plug_in(tmp_path, ("00:03.0", "0x1234", display))  # a virtual machine's display
    plug_in(tmp_path, ("00:04.0", "0x8086", "0x020000", 1, 1))  # a network card
    behind_switch = ("02:00.0", "0x1002", bridge, 4, 16), ("03:00.0", "0x1002", display, 16, 16)
    plug_in(tmp_path, ("00:05.0", "0x8086", bridge, 4, 4), *behind_switch, driver=amdgpu)
    behind_switch = ("04:00.0", "0x8086", bridge, 8, 8), ("05:00.0", "0x8086", display, 1, 1)
    plug_in(tmp_path, ("00:06.0", "0x8086", bridge, 8, 16), *behind_switch)
    assert find_cards(tmp_path) == [
        Card("01:00.0", "nvidia", "nvidia", "580.1", 8, 16),
        Card("03:00.0", "amd", "amdgpu", None, 4, 16),
        Card("05:00.0", "intel", None, None, 8, 8),
    ]
