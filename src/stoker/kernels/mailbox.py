"""The mailbox: pinned memory through which the device hands routes to CPU threads, with no host call in between.

The device fills `x`, `routes`, `weights` and the header, then increments POSTED. The worker fills the routes' rows of
`out`, then copies POSTED to ANSWERED. The worker also increments HEARTBEAT as it goes. A watchdog thread sets FAILED if
a post waits too long without a heartbeat. From then on the device neither posts nor waits, so its results are wrong,
and the host must check FAILED before it uses them.

The watchdog runs on the host because a GPU keeps running while the process is stopped, and cannot tell a stopped
process from a dead worker. A GPU gives up by itself only after `longest_wait_seconds`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from stoker.hardware.device import Device
from stoker.hardware.memory import host_bytes

# Indices of the int32 words of `control`, as in csrc/mailbox.h. Each side writes to cache lines of its own.
POSTED, LAYER, TOKENS, WEIGHT_ON_INPUT, SHARE = range(5)
ANSWERED, HEARTBEAT, FAILED = 16, 32, 48
ARRIVED = 1  # used only in `shadow`: how many rows of the current post have been written
_WORDS = 64

LONGEST_PAUSE_SECONDS = 7 * 24 * 3600.0
TRIAL_WAIT_SECONDS = 3.0  # for self-tests, where a faulty driver or kernel may never see what the host writes


@dataclass(frozen=True)
class Mailbox:
    control: Tensor
    shadow: Tensor  # the GPU's copy of POSTED, ANSWERED and FAILED, which saves it round trips over PCIe
    x: Tensor  # [capacity, H]
    routes: Tensor  # [capacity, K]
    weights: Tensor  # [capacity, K]
    out: Tensor  # [capacity, K, H]
    longest_wait_seconds: float

    @classmethod
    def allocate(cls, device: Device, capacity: int, top_k: int, hidden: int, longest_wait_seconds: float) -> "Mailbox":
        def shared(dtype: torch.dtype, *shape: int) -> Tensor:
            return host_bytes(torch.Size(shape).numel() * dtype.itemsize, device).view(dtype).view(shape)

        return cls(
            control=shared(torch.int32, _WORDS),
            shadow=torch.zeros(_WORDS, dtype=torch.int32, device=device.torch),
            x=shared(torch.bfloat16, capacity, hidden),
            routes=shared(torch.int32, capacity, top_k),
            weights=shared(torch.float32, capacity, top_k),
            out=shared(torch.bfloat16, capacity, top_k, hidden),
            longest_wait_seconds=longest_wait_seconds,
        )

    @property
    def failed(self) -> bool:
        return bool(self.control[FAILED])
