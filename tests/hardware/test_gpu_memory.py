"""A card's free memory where the runtime and the driver disagree, with a stand-in for NVML and a made-up /sys."""

import os
import subprocess
from types import SimpleNamespace

import pytest
import torch

from stoker.hardware.device import Device
from stoker.hardware.gpu_memory import safely_free_bytes
from stoker.hardware.machine import Machine
from tests.hardware.test_host import write

GIB = 2**30
CARD = SimpleNamespace(total_memory=12 * GIB, uuid="b", pci_domain_id=0, pci_bus_id=0x2B, pci_device_id=0)
WSL = {"proc/sys/kernel/osrelease": "6.6.87.2-microsoft-standard-WSL2"}


@pytest.mark.parametrize(
    ("free_by_uuid", "files", "expected"),
    [
        pytest.param({"GPU-a": 1, "GPU-b": 8}, {}, 8, id="another program that the runtime leaves out"),
        pytest.param({"GPU-b": 11.5}, {}, 11, id="the runtime's figure is the lower"),
        pytest.param({"GPU-b": 8}, WSL, 7.5, id="WSL2"),
        pytest.param({"GPU-b": 0.25}, WSL, 0, id="WSL2, a full card"),
        pytest.param({}, {}, 11, id="no NVML"),
        pytest.param({}, WSL, 10.5, id="WSL2 without NVML"),
        pytest.param({"GPU-a": 1}, {}, 11, id="a MIG slice"),
    ],
)
def test_an_nvidia_card_has_the_lesser_figure(nvml, tmp_path, free_by_uuid, files, expected):
    nvml |= {uuid: SimpleNamespace(total=12 * GIB, free=free * GIB) for uuid, free in free_by_uuid.items()}
    assert safely_free_bytes("nvidia", CARD, 11 * GIB, write(tmp_path, files)) == expected * GIB


@pytest.mark.parametrize(("total", "used", "expected"), [(12, 3, 9), (12, 0, 11), (2, 1, 11), (None, None, 11)])
def test_an_amd_card_has_the_lesser_figure_unless_it_is_integrated(tmp_path, total, used, expected):
    figures = {"total": total, "used": used} if total else {}
    files = {f"sys/bus/pci/devices/0000:2b:00.0/mem_info_vram_{kind}": gib * GIB for kind, gib in figures.items()}
    assert safely_free_bytes("amd", CARD, 11 * GIB, write(tmp_path, files)) == expected * GIB


def test_a_plan_gets_the_lesser_figure(nvml, monkeypatch):
    nvml["GPU-b"] = SimpleNamespace(total=12 * GIB, free=8 * GIB)
    runtime = SimpleNamespace(mem_get_info=lambda: (11 * GIB, 12 * GIB), get_device_properties=lambda: CARD)
    device = Device("cpu")
    device.is_gpu, device.release_unused = True, lambda: None
    monkeypatch.setattr(torch, "get_device_module", lambda _: runtime)
    monkeypatch.setattr(Device, "vendor", "nvidia")
    monkeypatch.setattr(Device, "cards", 1)
    monkeypatch.setattr("stoker.hardware.gpu_memory.is_wsl", lambda root: False)
    assert Machine.here(device).gpu.free_bytes == 8 * GIB


@pytest.mark.gpu
def test_a_real_card_is_found_in_nvml():
    """A runtime that claimed the whole card to be free would be corrected to what nvidia-smi says."""
    if (device := Device()).vendor != "nvidia" or "microsoft" in os.uname().release:
        pytest.skip("needs an NVIDIA card under Linux")
    card = torch.cuda.get_device_properties()
    device.free_bytes()  # creates the context
    query = ["nvidia-smi", f"--id=GPU-{card.uuid}", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    expected = int(subprocess.run(query, capture_output=True, check=True).stdout) << 20
    assert safely_free_bytes("nvidia", card, card.total_memory) == pytest.approx(expected, abs=64 << 20)
