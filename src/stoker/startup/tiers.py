"""Builds the tiers of saved context (RAM, and an outer store) that the plan and the options ask for."""

from collections.abc import Callable, Sequence

import xxhash
from torch import Tensor

from stoker.checkpoint.file_version import FileVersion
from stoker.checkpoint.identity import ModelIdentity
from stoker.errors import StokerError
from stoker.experts.bank import ExpertBank
from stoker.hardware.device import Device
from stoker.hardware.machine import Machine
from stoker.parallel.rendezvous import RankGroup
from stoker.planning.plan import Plan
from stoker.state.layout import StateLayout
from stoker.state.offload.codec import Codec, fingerprint
from stoker.state.offload.entries import block_bytes
from stoker.state.offload.faults import Faults
from stoker.state.offload.slabs import SlabAllocator
from stoker.state.offload.stores.base import Store
from stoker.state.offload.stores.memory import MemoryStore
from stoker.state.offload.tiers import Tiers


def agreed_codec(
    model: ModelIdentity,
    trace: Tensor | None,
    state_layout: StateLayout,
    group: RankGroup,
    has_store: bool,
    mtp_files: Sequence[FileVersion] = (),
) -> Codec:
    """Checks that all ranks opened the same model, and returns the codec that names this rank's saved context.

    No other model sees this process's memory, so only an outer store needs the weights to be read for a digest.
    """
    head = ModelIdentity({}, mtp_files)
    if not all(all(map(own.is_same_as, group.gather(own))) for own in (model, head)):
        raise StokerError("The model's files changed while the ranks were opening them. Start it again.")
    if trace is not None:  # other routes give other keys and values
        model = model.with_input("replayed_routes", xxhash.xxh3_128_hexdigest(trace.long().numpy().tobytes()))
    shard = group.shard
    digests = group.gather((model.digested(), head.digested()) if has_store and not shard.rank else (None, None))[0]
    return Codec(
        fingerprint(digests[0], state_layout.without_mtp(), shard.rank, shard.ranks),
        fingerprint(digests, state_layout, shard.rank, shard.ranks),
    )


def make_host_store(
    plan: Plan, device: Device, machine: Machine, bank: ExpertBank, state_layout: StateLayout
) -> MemoryStore | None:
    if not (capacity := plan.kv_host_bytes):
        return None
    slabs = SlabAllocator(device, capacity, block_bytes(state_layout)) if may_pin(device, machine, bank) else None
    return MemoryStore(capacity, slabs)


def may_pin(device: Device, machine: Machine, bank: ExpertBank) -> bool:
    """Whether the tier in RAM may pin its memory. The CPU reads any memory in place, so it needs no real pinning.

    Where pinned memory is scarce, the tier could take what the engine's steps need. It is scarce under WSL2, and
    wherever part of the bank is unpinned. Only CUDA and ROCm have a way to pin whose refusal is harmless.
    """
    return not device.is_gpu or (device.is_cuda and not machine.is_wsl and bank.pinned_layers == len(bank.layouts))


def make_tiers(
    host: MemoryStore | None, outer: Store | None, codec: Codec, tiers_of: Callable[..., Tiers]
) -> Tiers | None:
    if not host and not outer:
        return None
    tiers = tiers_of(codec, host, outer, Faults())
    if tiers.outer:
        tiers.outer.has(["probe"])  # so that an unreachable store is reported at start-up
    return tiers
