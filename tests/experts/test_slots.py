"""Slots of several sizes, for models whose expert records differ in size between layers."""

import random

import torch

from stoker.experts.cache import ExpertCache
from stoker.experts.executor import HybridDecodeExecutor
from stoker.experts.slots import slot_classes
from stoker.hardware.arena import Arena
from stoker.hardware.device import SideStream
from stoker.kernels.placement import SplitRule
from tests.support.backends import assert_close, open_target
from tests.support.rig import LAYOUTS, TOP_K, Rig


def test_slot_sizes_are_in_proportion_to_the_layers():
    sizes = [464] * 36 + [498] * 3 + [562]
    assert slot_classes(sizes, 2000, 8) == {562: 50, 498: 150, 464: 1800}
    assert slot_classes(sizes, 40 * 256, 8) == {562: 256, 498: 3 * 256, 464: 36 * 256}
    assert slot_classes(sizes, 20, 8) == {562: 8, 498: 0, 464: 12}


def test_every_layer_has_room_for_a_token_and_more_slots_take_more_memory():
    rng = random.Random(0)
    for _ in range(50):
        sizes, used = rng.choices([100, 130, 131, 400], k=rng.randint(1, 9)), 0
        for slots in range(4, 60):
            classes = slot_classes(sizes, slots, 4)
            assert sum(classes.values()) == slots and classes[max(sizes)] >= 4 and min(classes.values()) >= 0
            assert used < (used := sum(size * count for size, count in classes.items()))


def test_records_go_only_to_slots_that_are_large_enough(device, monkeypatch):
    kernels, device = open_target(device, monkeypatch)
    rig = Rig(kernels, device, SplitRule(), threads=0)
    classes = slot_classes([layout.record_bytes for layout in LAYOUTS], 6, TOP_K)
    arena = Arena(device, sum(size * count for size, count in classes.items()))
    offsets = [offset for size, count in classes.items() for offset in arena.take(count, size)]
    cache = ExpertCache(kernels, rig.bank, arena.memory, offsets, "lru", classes)
    rig.executor, owners = HybridDecodeExecutor(kernels, cache, SideStream(device), SplitRule()), []
    for step in range(40):
        layer, routed = step % 3, rig.routed(1 + step % 4)
        expected = rig.expected(layer, routed)
        assert_close(rig.run(layer, routed), expected, 1e-2)
        owners.append(cache.tables.owners.cpu() // rig.bank.experts)
    layers = torch.stack(owners[3:])
    assert set(layers[:, 4:].flatten().tolist()) <= {-1, 1} and (layers[-1, 4:] == 1).all()
    assert set(layers[:, :4].flatten().tolist()) == {0, 1, 2}
