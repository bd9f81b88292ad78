"""The CPU threads that run experts. The GPU posts routes to a mailbox in pinned memory, and they answer there."""

import weakref
from collections.abc import Callable
from dataclasses import astuple, dataclass

import torch

from stoker.errors import EngineError
from stoker.experts.bank import ExpertBank
from stoker.hardware.device import Device
from stoker.kernels import _native
from stoker.kernels.cpu import start_worker
from stoker.kernels.interface import Kernels
from stoker.kernels.mailbox import HEARTBEAT, LONGEST_PAUSE_SECONDS, Mailbox
from stoker.kernels.ops import Routed
from stoker.kernels.placement import FETCHED_SLICES, PAIRS, Placement

PATIENCE_SECONDS = 30.0  # the threads count as dead after this long without a heartbeat; pauses do not count

# A post asks for staging by adding one of these, times the number of layers, to its layer. See csrc/mailbox.cpp.
_STAGE, _STAGE_UNSCORED = 1, 2


def staging_tokens(experts_per_layer: int, top_k: int) -> int:
    """The number of tokens that a mailbox must hold for a layer's list of transfers to fit in its routes."""
    return -(-(PAIRS + 2 * experts_per_layer) // top_k)


@dataclass(frozen=True)
class CpuWork:
    """Sums over the posts that the CPU has answered, from which its costs are fitted.

    A post's bytes are those of its distinct experts. A split expert counts with the CPU's slices only.
    """

    seconds: float = 0.0
    bytes: float = 0.0
    # The other fields cover only short posts (up to 64 tokens), which are those of decode.
    posts: float = 0.0
    short_seconds: float = 0.0
    short_bytes: float = 0.0
    bytes_squared: float = 0.0
    byte_seconds: float = 0.0
    token_bytes: float = 0.0  # each expert's bytes times its tokens

    def __sub__(self, earlier: "CpuWork") -> "CpuWork":
        return CpuWork(*(now - then for now, then in zip(astuple(self), astuple(earlier), strict=True)))


class HostExperts:
    """Owns the mailbox, the threads that answer it from the bank, and their watchdog."""

    def __init__(
        self,
        device: Device,
        bank: ExpertBank,
        top_k: int,
        max_tokens: int,
        threads: int,
        patience_seconds: float = PATIENCE_SECONDS,
        longest_wait_seconds: float = LONGEST_PAUSE_SECONDS,
        slow_from_tokens: int | None = None,
    ) -> None:
        self._layers, self._experts = len(bank.layouts), bank.experts
        if bank.ring or bank.most_staged:
            max_tokens = max(max_tokens, staging_tokens(bank.experts, top_k))
        self.mailbox = Mailbox.allocate(
            device, max_tokens, top_k, bank.layouts[0].hidden, longest_wait_seconds, slow_from_tokens
        )
        # The watchdog outlasts `stop`, so that a post to a stopped worker fails instead of waiting.
        watchdog = _native.MailboxWatchdog(self.mailbox.control.data_ptr(), patience_seconds)
        weakref.finalize(self, lambda mailbox: watchdog.stop(), self.mailbox)
        worker = self._worker = start_worker(self.mailbox, bank.records, bank.layouts, threads)
        if ring := bank.ring:
            worker.copy_through(ring.memory.data_ptr(), ring.slot_bytes)
        self.wake, self._sums = worker.wake, worker.work
        # The threads hold only addresses, so the finalizer keeps the memory until they have stopped.
        self.stop: Callable[[], object] = weakref.finalize(self, lambda *memory: worker.stop(), self.mailbox, bank)

    def stage(
        self, kernels: Kernels, layer: int, routed: Routed, placement: Placement, scored: bool, to_ring: bool
    ) -> None:
        """Makes the device wait until the experts that it is to fetch are staged. They stay until the next call.

        `to_ring` says that the fetch will read the ring. The worker fills that whenever the bank has one.
        """
        words = placement.transfers[None, : PAIRS + 2 * self._experts]  # they travel as the routes of one token
        tagged_layer = layer + self._layers * (_STAGE if scored else _STAGE_UNSCORED)
        request = Routed(routed.x[:1], words, words.view(torch.float32))
        kernels.post(self.mailbox, tagged_layer, request, placement.transfers[FETCHED_SLICES : FETCHED_SLICES + 1])
        kernels.await_answer(self.mailbox)

    def work(self) -> CpuWork:
        """The sums so far. A post is added a moment after it is answered."""
        return CpuWork(*self._sums())

    def heartbeat(self) -> int:
        """A number that changes as experts are run or read. Any thread may read it."""
        return int(self.mailbox.control[HEARTBEAT])

    def check(self) -> None:
        """Raises if the threads have failed. Call it after a step has ended, before trusting the step's results."""
        if self.mailbox.failed:
            raise EngineError(
                "The CPU's expert threads stopped answering. If the machine is overloaded or swapping, "
                "lower --moe-cpu-threads or use --moe-backend offload."
            )
