import pytest
import torch

from stoker.checkpoint import weights
from stoker.checkpoint.gguf.source import GgufSource
from stoker.checkpoint.random import RandomSource
from stoker.checkpoint.safetensors import SafetensorsSource
from stoker.experts import bank
from tests.support.hub import serving


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def cut_into(monkeypatch):
    """Sets the size of a piece, so that tiny matrices are cut as large ones are."""

    def cut(nbytes):
        for module in (weights, bank):
            monkeypatch.setattr(module, "FILE_PIECE_BYTES", nbytes)
        for source in (GgufSource, RandomSource, SafetensorsSource):
            monkeypatch.setattr(source, "piece_bytes", nbytes)

    return cut


@pytest.fixture
def hub(tmp_path):
    """Its repository is the folder `hub.folder`, which starts empty, as does the client's cache."""
    (tmp_path / "repository").mkdir()
    with serving(tmp_path / "repository", tmp_path / "cache") as hub:
        yield hub
