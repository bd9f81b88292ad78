import pytest
import torch

from stoker.checkpoint import threads as parallel
from tests.support.models.hub import serving


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def cut_into(monkeypatch):
    """Sets the size of a piece, so that tiny matrices are cut as large ones are."""

    return lambda nbytes: monkeypatch.setattr(parallel, "_PIECE_BYTES", range(nbytes, nbytes))


@pytest.fixture
def hub(tmp_path):
    """Its repository is the folder `hub.folder`, which starts empty, as does the client's cache."""
    (tmp_path / "repository").mkdir()
    with serving(tmp_path / "repository", tmp_path / "cache") as hub:
        yield hub
