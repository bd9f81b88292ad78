import ctypes
from types import SimpleNamespace

import pytest
import torch

from stoker import LLM, StokerError
from stoker.hardware.device import Device


@pytest.fixture
def install(monkeypatch):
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
