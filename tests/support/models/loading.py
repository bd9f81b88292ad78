"""Loads matrices and experts from a source as the engine does, and decodes them."""

import torch

from stoker.checkpoint.weights import Weights
from stoker.experts.bank import ExpertBank
from stoker.hardware.device import Device


def load_dense(source, *refs, device="cpu"):
    """Loads the matrices. Returns the first one's format, and all their decoded values concatenated by rows."""
    weights, reported = Weights(source, Device(device)), []
    matrices = weights.matrices(*refs)
    weights.allocate_dense()
    weights.load_dense(reported.append)
    assert sum(reported) == weights.dense_bytes
    return matrices[0].format, torch.cat([each.format.decode([p.cpu() for p in each.planes]) for each in matrices])


def load_bank(source, *layers, biased=False, device="cpu"):
    weights, reported = Weights(source, Device(device)), []
    layouts = [weights.experts(experts, 1, biased).layout for experts in layers]
    memory = torch.zeros(256 + weights.expert_bytes, dtype=torch.uint8, device=device)
    bank = ExpertBank(layouts, len(layers[0]), memory, 256)
    bank.load(weights.expert_layers, source, reported.append)
    assert sum(reported) == weights.expert_bytes
    return bank


def decoded(bank, layer=0):
    """Returns a layer's decoded gate, up and down, each with a first dimension for the experts."""
    experts = (bank.layouts[layer].decode(bank.record(layer, expert).cpu()) for expert in range(bank.experts))
    return [torch.stack(each) for each in zip(*experts, strict=True)]
