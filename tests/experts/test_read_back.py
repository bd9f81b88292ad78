"""The start-up check that the GPU reads pinned memory correctly."""

import pytest
import torch

from stoker import LLM, StokerError
from stoker.experts.cache import ExpertCache
from stoker.experts.read_back import read_back
from stoker.kernels.placement import SplitRule
from tests.support.rig import Rig


def lose_copies(monkeypatch, of_layer):
    fetch = ExpertCache.fetch
    monkeypatch.setattr(
        ExpertCache, "fetch", lambda cache, layer, placement: layer == of_layer or fetch(cache, layer, placement)
    )


@pytest.mark.parametrize("ring_slots", [0, 2])
def test_it_passes_and_changes_no_expert(machine, ring_slots):
    rig = Rig(*machine, SplitRule(), threads=0, ring_slots=ring_slots)
    before = rig.bank.records.memory.clone()
    read_back(rig.cache)
    assert torch.equal(rig.bank.records.memory, before)
    assert not rig.cache.slot(0)[: rig.bank.slot_bytes].any()


@pytest.mark.parametrize("ring_slots", [0, 2])
@pytest.mark.parametrize("layer", [0, 2])
def test_a_lost_copy_is_refused(machine, monkeypatch, ring_slots, layer):
    rig = Rig(*machine, SplitRule(), threads=0, ring_slots=ring_slots)
    lose_copies(monkeypatch, layer)
    with pytest.raises(StokerError, match=f"layer {layer}'s experts.*--moe-pinned-memory"):
        read_back(rig.cache)


@pytest.mark.gpu
def test_a_start_fails_if_copies_are_lost(tiny_model, monkeypatch):
    lose_copies(monkeypatch, 1)
    with pytest.raises(StokerError, match="wrong bytes from pinned memory"):
        LLM(tiny_model, device="cuda", moe_backend="offload", moe_cache_size=9)
