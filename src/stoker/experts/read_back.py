"""Checks at start-up that the GPU reads from pinned memory what the host has written there.

Under WSL2, a driver that has pinned much memory has been reported to lose copies without an error.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from stoker.errors import StokerError
from stoker.experts.cache import ExpertCache
from stoker.kernels.placement import COPY_UNIT, PAIRS, Placement

_SAMPLES = 16  # places in a record that are compared, each of one COPY_UNIT


def read_back(cache: ExpertCache) -> None:
    """Fetches each layer's first and last expert, and compares samples. Call it after loading, before any step."""
    try:
        for layer, expert, record in _sources(cache):
            transfers = cache.tables.transfers.new_tensor([1] * PAIRS + [expert, 0])
            arrived = _sample(cache.slot(0)[: len(record)]).zero_()
            cache.fetch(layer, Placement.empty(transfers, transfers, 1))
            if not torch.equal(arrived.cpu(), _sample(record)):
                raise StokerError(
                    f"The GPU reads wrong bytes from pinned memory, in layer {layer}'s experts, so the model's answers "
                    "would be wrong too. Pin less with --moe-pinned-memory, or try another driver."
                )
    finally:
        cache.clear()


def _sources(cache: ExpertCache) -> Iterator[tuple[int, int, Tensor]]:
    """Yields layers and experts, each with the pinned memory that its fetch reads.

    The ring and RAM's cache over a disk are still empty, so their samples are filled with noise.
    """
    bank, noise = cache.bank, torch.Generator().manual_seed(0)
    for layer in range(len(bank.layouts) if bank.ring else bank.pinned_layers):
        for expert in (0, bank.experts - 1):
            record, ring = bank.record(layer, expert), bank.ring if layer >= bank.pinned_layers else None
            if ring:
                record = ring.memory[: len(record)]
            if ring or bank.most_staged:
                _sample(record).random_(generator=noise)
            yield layer, expert, record


def _sample(record: Tensor) -> Tensor:
    units = record.view(-1, COPY_UNIT)
    return units[:: max(1, len(units) // _SAMPLES)]
