import pytest
import torch

from tests.support.backends import TARGETS, open_target


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """Kernels and their torch device."""
    torch.manual_seed(0)
    kernels, device = open_target(request.param, monkeypatch)
    return kernels, device.torch
