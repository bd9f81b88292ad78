"""A machine as plain numbers, so that a plan can be made for one that is not here."""

import os
from dataclasses import dataclass, field, replace
from functools import partial

import psutil
import torch

from stoker.hardware.cgroups import cgroup_free_bytes
from stoker.hardware.cores import default_threads
from stoker.hardware.device import Device
from stoker.hardware.host import is_wsl
from stoker.hardware.specifications import Specification, specification_of

UNLIMITED = 1 << 60

# Python, torch and the tokenizer, as measured with and without the GPU's libraries.
_PROCESS_BYTES_WITH_GPU, _PROCESS_BYTES = 2 * 2**30, int(0.55 * 2**30)


@dataclass(frozen=True)
class Gpu:
    total_bytes: int
    free_bytes: int  # after our own CUDA context has taken its share
    has_graphs: bool = True
    can_shrink_cache: bool = True  # while the engine serves


@dataclass(frozen=True)
class Machine:
    name: str
    gpu: Gpu | None
    host_bytes: int  # the most RAM that the whole process may use
    cpu_threads: int
    in_container: bool = False  # a cgroup's limit, and not the machine's RAM, bounds `host_bytes`
    is_wsl: bool = False
    distrusted: bool = False  # STOKER_PLAIN_SCHEDULE is set, or the GPU has failed its self-test
    held_bytes: int = 0  # the part of `host_bytes` that this process already uses
    all_core_threads: int = 0  # above `cpu_threads` if the processor has efficiency cores that those leave out
    pinnable_bytes: int = UNLIMITED  # what the driver is expected to pin. Start-up finds out by trying
    specification: Specification = field(default_factory=Specification)

    @property
    def is_plain(self) -> bool:
        """Whether it runs the plain schedule, which needs only torch's streams: no graphs and no CPU handshake."""
        return self.distrusted or (self.gpu is not None and not self.gpu.has_graphs)

    @classmethod
    def here(cls, device: Device, ranks: int = 1) -> "Machine":
        gpu = None
        if device.is_gpu:
            total_bytes = torch.get_device_module(device.torch).mem_get_info()[1]
            free_bytes = device.free_bytes() // -(-ranks // device.cards)
            gpu = Gpu(total_bytes, free_bytes, device.has_graphs, device.reaches_any_address)
        ram = psutil.virtual_memory()
        free = free_host_bytes(ram.available)
        # A plan counts the process's own memory. Most of that is already in use, so it is added back to the free.
        held = min(psutil.Process().memory_info().rss, process_bytes(beside_gpu=device.is_gpu))
        machine = cls(device.name, gpu, free + held, 0, free < ram.available, is_wsl(), asks_for_plain(), held)
        if machine.is_wsl:
            machine = replace(machine, pinnable_bytes=ram.total // 2)
        if gpu:
            machine = replace(machine, specification=specification_of(device.name, gpu.total_bytes))
        return with_threads_here(machine, ranks)


def with_threads_here(machine: Machine, ranks: int) -> Machine:
    """Returns `machine` with the expert threads that this processor has for it."""
    threads = partial(default_threads, beside_gpu=machine.gpu is not None, ranks=ranks)
    return replace(machine, cpu_threads=threads(), all_core_threads=threads(all_cores=True))


def asks_for_plain() -> bool:
    return os.environ.get("STOKER_PLAIN_SCHEDULE", "").strip().lower() not in ("", "0", "false", "no", "off")


def process_bytes(*, beside_gpu: bool) -> int:
    return _PROCESS_BYTES_WITH_GPU if beside_gpu else _PROCESS_BYTES


def free_host_bytes(available: int | None = None) -> int:
    """Returns the RAM that this process can still take: what the system has `available`, or what its cgroup allows."""
    available, allowed = psutil.virtual_memory().available if available is None else available, cgroup_free_bytes()
    return available if allowed is None else min(available, allowed)
