import pytest

from tests.support.backends import open_target


@pytest.fixture
def machine(device, monkeypatch):
    """Kernels and their `Device`: the CPU, or the GPU."""
    return open_target(device, monkeypatch)
