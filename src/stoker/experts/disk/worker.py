"""The mailbox's worker for experts on disk. It caches some in RAM, and runs them there or stages them for a fetch."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

from stoker.errors import EngineError
from stoker.experts.disk.bank import DiskBank
from stoker.experts.disk.reads import DiskReads
from stoker.experts.host import PATIENCE_SECONDS, HostExperts
from stoker.experts.policy import score_tables
from stoker.hardware.device import Device
from stoker.kernels import _native
from stoker.kernels.interface import Kernels
from stoker.kernels.ops import Routed
from stoker.kernels.placement import Placement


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
        self._device, self._reads, self._bank = device, reads, bank
        weakref.finalize(self, reads.stop)  # in case the mailbox cannot be pinned
        super().__init__(device, bank, top_k, max_tokens, threads, patience_seconds, slow_from_tokens=0)
        slots = bank.experts, bank.fitting, [*map(len, reads.parts)], bank.slot_offsets, bank.blank_offset
        addresses, tables = (bank.first_address, bank.staged.data_ptr()), score_tables(policy, len(bank.layouts))
        self._ram = _native.RamCache(reads.queue, self.mailbox.control.data_ptr(), *slots, *addresses, *tables)
        self._ram.serve(self._worker)
        self.stop = weakref.finalize(self, _stop, reads, self.stop)

    def stage(
        self, kernels: Kernels, layer: int, routed: Routed, placement: Placement, scored: bool, to_ring: bool
    ) -> None:
        """Reads the experts into RAM. If the driver is to copy them, the host waits too, so no graph can hold that."""
        if not (self._bank.pinned_layers or to_ring):
            transfers = placement.transfers.cpu()
            self._ram.stage(layer, transfers.data_ptr(), scored)
            return
        # Outside a graph, launches would pile up behind a slow disk. A call that then blocked while holding the GIL,
        # as recording an event may, would keep the reading threads from the very read that it is waiting for.
        self._device.synchronize_unless_capturing()
        super().stage(kernels, layer, routed, placement, scored, to_ring)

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
