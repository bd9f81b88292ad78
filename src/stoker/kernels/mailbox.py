"""The pinned words and buffers through which the device hands experts to the CPU, with no host call in between.

The device fills `x`, `routes`, `weights` and the header, then raises POSTED. The worker fills the routes' rows of
`out`, then copies POSTED to ANSWERED. It also raises HEARTBEAT as it goes. A device that has waited out its patience
without a heartbeat sets FAILED, and from then on neither posts nor waits: its results are wrong, and the host
must check FAILED before it uses them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from stoker.hardware.device import Device
from stoker.hardware.memory import host_bytes

# Words of `control`, as in csrc/mailbox.h. Each side writes its own cache lines.
POSTED, LAYER, TOKENS, WEIGHT_ON_INPUT, SHARE = range(5)
ANSWERED, HEARTBEAT, FAILED = 16, 32, 48
ARRIVED = 1  # only in `shadow`: how many rows of the post are written
_WORDS = 64


@dataclass(frozen=True)
class Mailbox:
    control: Tensor
    shadow: Tensor  # a GPU's own copy of POSTED, ANSWERED and FAILED, which saves it trips over the link
    x: Tensor  # [capacity, H]
    routes: Tensor  # [capacity, K]
    weights: Tensor  # [capacity, K]
    out: Tensor  # [capacity, K, H]
    patience_seconds: float

    @classmethod
    def allocate(cls, device: Device, capacity: int, top_k: int, hidden: int, patience_seconds: float) -> "Mailbox":
        def shared(dtype: torch.dtype, *shape: int) -> Tensor:
            return host_bytes(torch.Size(shape).numel() * dtype.itemsize, device).view(dtype).view(shape)

        return cls(
            control=shared(torch.int32, _WORDS),
            shadow=torch.zeros(_WORDS, dtype=torch.int32, device=device.torch),
            x=shared(torch.bfloat16, capacity, hidden),
            routes=shared(torch.int32, capacity, top_k),
            weights=shared(torch.float32, capacity, top_k),
            out=shared(torch.bfloat16, capacity, top_k, hidden),
            patience_seconds=patience_seconds,
        )

    @property
    def failed(self) -> bool:
        return bool(self.control[FAILED])
