"""The mailbox: pinned memory through which the device hands routes to CPU threads, with no host call in between.

The device fills `x`, `routes`, `weights` and the header, then increments POSTED. The worker fills the routes' rows of
`out`, then copies POSTED to ANSWERED. The worker also increments HEARTBEAT as it goes. A watchdog thread sets FAILED if
a post waits too long without a heartbeat. From then on the device neither posts nor waits, so its results are wrong,
and the host must check FAILED before it uses them.

The watchdog runs on the host because a GPU keeps running while the process is stopped, and cannot tell a stopped
process from a dead worker. A GPU gives up by itself only after `longest_wait_seconds`.

A wait always ends with a kernel that spins until ANSWERED reaches POSTED. A driver may kill a kernel that spins for
seconds, so the host or a stream memory operation can do the waiting before it. Such an operation compares a word with a
constant, which is all that a graph can hold. So a post also sets BUSY, and the worker clears it just before it answers,
as the watchdog does after a failure. If a layer has posted nothing, BUSY is still zero, and the wait passes at once.
"""

import time
from dataclasses import dataclass

import torch
from torch import Tensor

from stoker.hardware.device import Device
from stoker.hardware.memory import host_bytes
from stoker.hardware.stream_wait import StreamWait, stream_wait_on

# Indices of the int32 words of `control`, as in csrc/mailbox.h. Each side writes to cache lines of its own, apart
# from BUSY and FAILED.
POSTED, LAYER, TOKENS, WEIGHT_ON_INPUT, SHARE = range(5)
ANSWERED, BUSY, HEARTBEAT, FAILED = 16, 17, 32, 48
ARRIVED = 1  # used only in `shadow`: how many rows of the current post have been written
_WORDS = 64

LONGEST_PAUSE_SECONDS = 7 * 24 * 3600.0
TRIAL_WAIT_SECONDS = 3.0  # for self-tests, where a faulty driver or kernel may never see what the host writes
_POLL_SECONDS = 1e-4


@dataclass(frozen=True)
class Mailbox:
    control: Tensor
    shadow: Tensor  # the GPU's copy of POSTED, ANSWERED and FAILED, which saves it round trips over PCIe
    x: Tensor  # [capacity, H]
    routes: Tensor  # [capacity, K]
    weights: Tensor  # [capacity, K]
    out: Tensor  # [capacity, K, H]
    longest_wait_seconds: float
    device: Device
    stream_wait: StreamWait | None  # on BUSY, where a spinning kernel would do harm
    slow_from_tokens: int | None  # a post of this many tokens or more may take seconds to answer

    @classmethod
    def allocate(
        cls,
        device: Device,
        capacity: int,
        top_k: int,
        hidden: int,
        longest_wait_seconds: float,
        slow_from_tokens: int | None = None,
    ) -> "Mailbox":
        def shared(dtype: torch.dtype, *shape: int) -> Tensor:
            return host_bytes(torch.Size(shape).numel() * dtype.itemsize, device).view(dtype).view(shape)

        control = shared(torch.int32, _WORDS)
        return cls(
            control=control,
            shadow=torch.zeros(_WORDS, dtype=torch.int32, device=device.torch),
            x=shared(torch.bfloat16, capacity, hidden),
            routes=shared(torch.int32, capacity, top_k),
            weights=shared(torch.float32, capacity, top_k),
            out=shared(torch.bfloat16, capacity, top_k, hidden),
            longest_wait_seconds=longest_wait_seconds,
            device=device,
            stream_wait=_stream_wait(device, control[BUSY], is_slow=slow_from_tokens is not None),
            slow_from_tokens=slow_from_tokens,
        )

    @property
    def failed(self) -> bool:
        return bool(self.control[FAILED])

    def wait_on_host(self) -> None:
        """Sleeps until the last post that was queued is done. While a graph is captured, it does nothing."""
        if self.device.is_capturing:
            return
        self.device.sleep_until(self.device.record_event())
        while self.control[BUSY]:
            time.sleep(_POLL_SECONDS)


def _stream_wait(device: Device, busy: Tensor, is_slow: bool) -> StreamWait | None:
    """On an H200, a stream's wait costs each layer 14 µs more than spinning. So it serves only two kinds of machine.

    A laptop takes a spinning kernel for load, and gives its CPU less power. And where kernels time out, the driver
    could kill one that waits for a slow answer.
    """
    wait = stream_wait_on(device, busy) if device.is_laptop or is_slow else None
    return wait if wait and (device.is_laptop or wait.kernels_time_out) else None
