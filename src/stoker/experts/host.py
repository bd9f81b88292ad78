"""The CPU's experts: a mailbox, and the threads that answer it from the bank."""

import weakref

from stoker.errors import EngineError
from stoker.experts.bank import ExpertBank
from stoker.hardware.device import Device
from stoker.kernels.cpu import start_worker
from stoker.kernels.mailbox import Mailbox

PATIENCE_SECONDS = 3.0


class HostExperts:
    def __init__(
        self,
        device: Device,
        bank: ExpertBank,
        top_k: int,
        max_tokens: int,
        threads: int,
        patience_seconds: float = PATIENCE_SECONDS,
    ) -> None:
        self.mailbox = Mailbox.allocate(device, max_tokens, top_k, bank.layouts[0].hidden, patience_seconds)
        worker = start_worker(self.mailbox, bank.records, bank.layouts, threads)
        self.wake = worker.wake
        # The threads hold only addresses, so the finalizer keeps the memory until they have stopped.
        self.stop = weakref.finalize(self, lambda *memory: worker.stop(), self.mailbox, bank)

    def check(self) -> None:
        """Call once a step has ended, before trusting its results."""
        if self.mailbox.failed:
            raise EngineError(
                "The CPU's expert threads stopped answering. If the machine is overloaded or swapping, "
                "lower --moe-cpu-threads or use --moe-backend offload."
            )
