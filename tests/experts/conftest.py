import pytest

from tests.support.backends import open_target


@pytest.fixture
def machine(device, monkeypatch):
    """The kernels and the `Device` under test, which is the CPU or the GPU."""
    return open_target(device, monkeypatch)
