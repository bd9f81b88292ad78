"""Lets an engine on the CPU sleep as one on a GPU does. The soak benchmark uses it too."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from stoker.hardware.device import Device
from stoker.kernels.cpu import CpuKernels
from stoker.startup.follower import follow


def stand_in_for_a_gpu(monkeypatch: pytest.MonkeyPatch) -> SimpleNamespace:
    """Call it before the engine starts. Returns a card whose `free_bytes` the test may set."""
    card = SimpleNamespace(free_bytes=1 << 40)
    for module in ("stoker.hardware.arena", "stoker.checkpoint.weights"):
        monkeypatch.setattr(f"{module}.device_bytes", lambda count, _: torch.empty(count, dtype=torch.uint8))
    monkeypatch.setattr(Device, "free_bytes", lambda _: card.free_bytes)
    for name in ("gather", "scatter"):  # torch cannot resize a storage that NumPy has seen, so NumPy gets another
        copy = getattr(CpuKernels, name)
        monkeypatch.setattr(
            CpuKernels, name, lambda self, at, *rest, copy=copy: copy(self, torch.from_dlpack(at), *rest)
        )
    return card


def follow_as_on_a_gpu(folder: Path, rank: int) -> None:
    stand_in_for_a_gpu(pytest.MonkeyPatch())
    follow(folder, rank)
