"""Collectives for tensor-parallel ranks on one machine: NCCL or RCCL between GPUs, and otherwise gloo."""

import os
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stoker.hardware.device import Device

# The libraries' timeouts would count the time in which a rank is paused. The engine's own watchdog notices a hang.
_STEP_TIMEOUT = timedelta(days=7)
_JOIN_TIMEOUT = timedelta(seconds=30)


@dataclass(frozen=True)
class Collectives:
    """Every rank must make the same calls in the same order. NCCL only queues them, so a graph can hold them."""

    group: Any = None  # with None the calls do nothing, which suits a single rank and any rank's warm-up
    has_graphs: bool = True

    @classmethod
    def join(cls, device: Device, rank: int, ranks: int, folder: Path) -> "Collectives":
        """Joins the other ranks through a file in `folder`. torch's default group stays free for the user's program."""
        dist = import_module("torch.distributed")
        store = dist.FileStore(str(folder / "store"), ranks)
        if device.is_gpu and device.cards >= ranks:  # NCCL refuses two ranks on one card
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = _STEP_TIMEOUT
            joined = cls(dist.ProcessGroupNCCL(store, rank, ranks, options))
            # NCCL connects at its first call, which must not be in a graph.
            joined.all_reduce(torch.zeros(1, device=device.torch))
            return joined
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = _JOIN_TIMEOUT
        group = dist.ProcessGroupGloo(store, rank, ranks, options)
        group._set_default_timeout(_STEP_TIMEOUT)
        return cls(group, has_graphs=not device.is_gpu)

    def all_reduce(self, values: Tensor) -> None:
        """Sums `values` over the ranks, in place. Every rank gets the same bits."""
        if self.group is not None:
            self.group.allreduce([values]).wait()

    def all_gather(self, own: Tensor, parts: Tensor) -> None:
        """Fills `parts`, [ranks, *own.shape], with each rank's `own`."""
        if self.group is not None:
            self.group._allgather_base(parts.view(-1), own.view(-1)).wait()

    def broadcast(self, values: Tensor) -> None:
        """Overwrites `values` with those of rank 0."""
        if self.group is not None:
            self.group.broadcast([values]).wait()

    def abort(self) -> None:
        """Releases a GPU that is waiting for a rank that has gone. Any thread may call it."""
        if self.group is not None:
            self.group.abort()


NO_COLLECTIVES = Collectives()
