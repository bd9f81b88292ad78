"""The driver and the card against torch's build: at start-up, and in the script that runs before an install."""

import ctypes
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from stoker import LLM, StokerError
from stoker.hardware.device import Device
from stoker.hardware.driver import TESTED_TORCH, refuse_unsupported_card

CUDA_12 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.fixture
def install(monkeypatch, nvml):
    """Fakes a build of torch that finds no GPU, and a driver of the given version (None for no driver)."""

    def set_up(built_for, driver):
        def load(name):
            if driver is None:
                raise OSError(f"{name}: cannot open shared object file")
            return SimpleNamespace(cuDriverGetVersion=ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int))(report))

        def report(version):
            version[0] = driver

        monkeypatch.setattr(torch.version, "cuda", built_for)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)
        monkeypatch.setattr(ctypes, "CDLL", load)

    return set_up


@pytest.mark.parametrize("kind", ["auto", "cuda"])
def test_an_old_driver_is_refused_before_the_model_is_looked_for(install, kind):
    install("13.2", 12040)
    with pytest.raises(StokerError, match=r"supports CUDA 12\.4, but torch \S+ needs CUDA 13\.0 or later"):
        LLM("./nowhere", device=kind)


@pytest.mark.parametrize(
    ("built_for", "driver", "kind"),
    [
        ("13.0", 12040, "cpu"),
        ("13.0", None, "auto"),
        ("13.0", 0, "auto"),
        ("12.8", 12040, "auto"),
        (None, 11080, "auto"),
    ],
    ids=["cpu_asked_for", "no_driver", "stub_driver", "same_major_version", "cpu_build"],
)
def test_the_cpu_is_used_when_an_old_driver_is_not_what_hides_the_gpu(install, built_for, driver, kind):
    install(built_for, driver)
    assert not Device(kind).is_gpu


def builds_named(message):
    return re.findall(r"download\.pytorch\.org/whl/(\w+)", str(message))


@pytest.mark.parametrize(
    ("driver", "capabilities", "says", "builds"),
    [
        pytest.param(12040, [(8, 6)], f"{sys.executable} -m pip install torch==2.13.0+cu126", ["cu126"], id="RTX 30"),
        pytest.param(12080, [(12, 0)], "580 or later", [], id="RTX 50"),
        pytest.param(12080, [(8, 6), (12, 0)], "580 or later", [], id="both"),
        pytest.param(11080, [(8, 6)], "580 or later", [], id="too old for CUDA 12"),
        pytest.param(12040, [(6, 1)], "RTX 20", [], id="GTX 10"),
        pytest.param(12040, [], "580 or later", [], id="no NVML"),
    ],
)
def test_an_old_driver_gets_only_a_build_that_has_the_card(install, nvml, driver, capabilities, says, builds):
    install("13.0", driver)
    nvml |= {str(each): SimpleNamespace(capability=each) for each in capabilities}
    with pytest.raises(StokerError, match=re.escape(says)) as refusal:
        Device()
    assert builds_named(refusal.value) == builds


@pytest.fixture
def plug_in(install, monkeypatch):
    """Fakes a card that torch sees, such as (8, 6) or "gfx1100", and the architectures of torch's build."""

    def set_up(card, architectures, driver=13000):
        is_amd = isinstance(card, str)
        install(None if is_amd else "12.6" if architectures is CUDA_12 else "13.0", driver)
        properties = SimpleNamespace(gcnArchName=card) if is_amd else SimpleNamespace(major=card[0], minor=card[1])
        monkeypatch.setattr(torch.version, "hip", "7.2" if is_amd else None)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: properties)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Card")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)

    return set_up


@pytest.mark.parametrize(
    ("card", "architectures", "driver", "says", "builds"),
    [
        ((12, 0), CUDA_12, 13000, r"Card \(sm_120\).*Install torch's build", ["cu130"]),
        ((12, 0), CUDA_12, 12080, "Update the driver to version 580 or later, and then", ["cu130"]),
        ((6, 1), CUDA_13, 13000, "RTX 20", []),
        ("gfx1031", ["gfx1030", "gfx90a:xnack-"], None, r"\(gfx1031\).*ROCm", []),
    ],
)
def test_a_card_that_the_build_lacks_is_refused_first(plug_in, card, architectures, driver, says, builds):
    plug_in(card, architectures, driver)
    with pytest.raises(StokerError, match=says) as refusal:
        LLM("./nowhere")
    assert builds_named(refusal.value) == builds


@pytest.mark.parametrize(
    ("card", "architectures"),
    [
        ((8, 9), CUDA_13),
        ((12, 1), CUDA_13),
        ((9, 0), ["sm_90a"]),
        ((13, 0), [*CUDA_13, "compute_120"]),
        ((8, 6), []),
        ("gfx942:sramecc+:xnack-", ["gfx942", "gfx1100"]),
        ("gfx1103", ["gfx11-generic"]),
    ],
)
def test_a_card_that_the_build_can_serve_is_accepted(plug_in, card, architectures):
    plug_in(card, architectures)
    assert refuse_unsupported_card("Card") is None


@pytest.mark.parametrize(
    ("printed", "index", "builds"),
    [
        ("8.6, 580.95.05", "", None),
        ("8.6, 550.120", "", ["cu126"]),
        ("8.6, 550.120", "https://download.pytorch.org/whl/cu126", None),
        ("8.6, 515.43", "https://download.pytorch.org/whl/cu126", ["cpu"]),
        ("12.0, 575.64\n8.6, 575.64", "", ["cpu"]),
        ("12.0, 575.64", "https://download.pytorch.org/whl/cu126/", ["cu130"]),
        ("12.0, 575.64", "https://download.pytorch.org/whl/cpu", None),
        ("12.0, 580.95.05", "https://download.pytorch.org/whl/cu126", ["cu130"]),
        ("12.0, 580.95.05", "https://download.pytorch.org/whl/cu129", None),
        ("6.1, 580.95.05", "", ["cpu"]),
        ("NVIDIA-SMI has failed", "", None),
    ],
)
def test_the_install_checks_the_driver_before_it_downloads_torch(pytestconfig, tmp_path, printed, index, builds):
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{printed}'\n")
    tool.chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CXX": "true"}  # `true` also stands in for Python
    command = ["sh", pytestconfig.rootpath / "scripts/check-prerequisites.sh", "true", index]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, builds_named(result.stderr)) == (1 if builds else 0, builds or [])


def test_the_advice_names_the_torch_that_make_installs(pytestconfig):
    assert f"\nTORCH = torch=={TESTED_TORCH}\n" in (pytestconfig.rootpath / "Makefile").read_text()
