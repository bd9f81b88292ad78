"""The mailbox's worker for experts on disk. It caches some in RAM, and runs them there or stages them for a fetch."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch

from stoker.errors import EngineError
from stoker.experts.disk.bank import DiskBank
from stoker.experts.disk.reads import DiskReads
from stoker.experts.host import PATIENCE_SECONDS, HostExperts
from stoker.experts.policy import score_tables
from stoker.hardware.device import Device
from stoker.kernels import _native
from stoker.kernels.interface import Kernels
from stoker.kernels.ops import Routed
from stoker.kernels.placement import FETCHED_SLICES, PAIRS, Placement

# A post asks for staging by adding one of these, times the number of layers, to its layer. See csrc/mailbox.cpp.
_STAGE, _STAGE_UNSCORED = 1, 2


def staging_tokens(experts_per_layer: int, top_k: int) -> int:
    """The number of tokens that a mailbox must hold for a layer's list of transfers to fit in its routes."""
    return -(-(PAIRS + 2 * experts_per_layer) // top_k)


@dataclass(frozen=True)
class RamCounts:
    """The distinct experts that layers have asked RAM for, and how many of them had to be read."""

    active: int
    missing: int


class DiskExperts(HostExperts):
    """`HostExperts` with a RAM cache over the checkpoint. It owns `reads`, and stops them when it stops."""

    def __init__(
        self,
        device: Device,
        bank: DiskBank,
        reads: DiskReads,
        policy: str,
        top_k: int,
        max_tokens: int,
        threads: int,
        patience_seconds: float = PATIENCE_SECONDS,
    ) -> None:
        self._device, self._reads, self._bank, self.most_staged = device, reads, bank, bank.most_staged
        weakref.finalize(self, reads.stop)  # in case the mailbox cannot be pinned
        max_tokens = max(max_tokens, staging_tokens(bank.experts, top_k))
        super().__init__(device, bank, top_k, max_tokens, threads, patience_seconds)
        slots = bank.experts, bank.fitting, [*map(len, reads.parts)], bank.slot_offsets, bank.blank_offset
        addresses, tables = (bank.first_address, bank.staged.data_ptr()), score_tables(policy, len(bank.layouts))
        self._ram = _native.RamCache(reads.queue, self.mailbox.control.data_ptr(), *slots, *addresses, *tables)
        self._ram.serve(self._worker)
        self.stop = weakref.finalize(self, _stop, reads, self.stop)

    def stage(self, kernels: Kernels, layer: int, routed: Routed, placement: Placement, scored: bool) -> None:
        """Makes the device wait until the experts that it is to fetch are in RAM. They stay until the next call.

        If the RAM cache is not pinned, the host waits too, so the call cannot be captured in a graph.
        """
        if not self._bank.pinned_layers:
            transfers = placement.transfers.cpu()
            self._ram.stage(layer, transfers.data_ptr(), scored)
            return
        # Outside a graph, launches would pile up behind a slow disk. A call that then blocked while holding the GIL,
        # as recording an event may, would keep the reading threads from the very read that it is waiting for.
        self._device.synchronize_unless_capturing()
        # The list of transfers travels as the routes of one token.
        words = placement.transfers[None, : PAIRS + 2 * self._bank.experts]
        tagged_layer = layer + len(self._bank.layouts) * (_STAGE if scored else _STAGE_UNSCORED)
        request = Routed(routed.x[:1], words, words.view(torch.float32))
        kernels.post(self.mailbox, tagged_layer, request, placement.transfers[FETCHED_SLICES : FETCHED_SLICES + 1])
        kernels.await_answer(self.mailbox)

    def counts(self) -> RamCounts:
        return RamCounts(*self._ram.counts())

    def check(self) -> None:
        if failure := self._reads.failure():
            raise EngineError(
                f"{failure} Experts that do not fit in RAM are read from the checkpoint, so it has to stay readable "
                "and unchanged. Start the model again."
            )
        super().check()


def _stop(reads: DiskReads, stop_worker: Callable[[], object]) -> None:
    reads.stop()  # first, or the worker would wait for them
    stop_worker()
