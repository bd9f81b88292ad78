import pytest
import torch

from tests.support.backends import TARGETS, open_target

QUICKLY_INTERPRETED = {"bf16", "fp8_block", "nvfp4", "q4_k", "iq3_s"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The interpreter takes seconds over each format, so `make test` has one of each kind."""
    for item in items:
        case = item.callspec.params if hasattr(item, "callspec") else {}
        if case.get("target") == "interpreter" and "fmt" in case and case["fmt"].name not in QUICKLY_INTERPRETED:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """Kernels and their torch device."""
    torch.manual_seed(0)
    kernels, device = open_target(request.param, monkeypatch)
    return kernels, device.torch
