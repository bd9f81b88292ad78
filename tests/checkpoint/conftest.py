import pytest
import torch

from stoker.checkpoint import threads
from tests.support.models.hub import serving


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def set_task_bytes(monkeypatch):
    """Sets the bytes in a loading task, so that tiny matrices are split into several tasks as large ones are."""
    return lambda nbytes: monkeypatch.setattr(threads, "_TASK_BYTES", range(nbytes, nbytes))


@pytest.fixture
def hub(tmp_path):
    """A local stand-in for the hub. It serves `hub.folder`, which starts empty, as does the client's cache."""
    (tmp_path / "repository").mkdir()
    with serving(tmp_path / "repository", tmp_path / "cache") as hub:
        yield hub
