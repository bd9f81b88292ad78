from types import SimpleNamespace

import pynvml
import pytest


@pytest.fixture
def nvml(monkeypatch):
    """A stand-in for NVIDIA's library, with the cards that a test adds, by UUID. With none, it fails to load."""
    cards: dict[str, SimpleNamespace] = {}

    def init():
        if not cards:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    def by_uuid(uuid):
        if uuid not in cards:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return cards[uuid]

    monkeypatch.setattr(pynvml, "nvmlInit", init)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: len(cards))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: list(cards.values())[index])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", by_uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda card: card)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCudaComputeCapability", lambda card: card.capability)
    return cards
