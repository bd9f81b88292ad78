import pytest
import torch

from tests.support.backends import TARGETS, open_target

QUICKLY_INTERPRETED = {"bf16", "fp8_block", "nvfp4", "q4_k", "iq3_s"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks most formats as slow in the interpreter, which takes seconds for each. `make test` keeps one per kind."""
    for item in items:
        case = item.callspec.params if hasattr(item, "callspec") else {}
        if case.get("target") == "interpreter" and "fmt" in case and case["fmt"].name not in QUICKLY_INTERPRETED:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """Returns the kernels of each backend in `TARGETS`, and their torch device."""
    torch.manual_seed(0)
    kernels, device = open_target(request.param, monkeypatch)
    return kernels, device.torch
