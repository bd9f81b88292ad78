"""The threads that read experts from the checkpoint while it is being served."""

import time
from collections.abc import Sequence
from threading import Barrier, Lock, Thread, current_thread

import torch

from stoker.checkpoint.source import TensorSource
from stoker.checkpoint.threads import keep_torch_to_one_thread
from stoker.checkpoint.weights import ExpertLayer
from stoker.errors import StokerError
from stoker.experts.bank import load_part
from stoker.experts.disk.bank import DiskBank
from stoker.kernels import _native

STALL_SECONDS = 60.0  # a disk has failed if no read ends for this long; spinning up can take a good part of it
_PART_BYTES = 4 << 20  # so that threads share a large expert, and their temporaries stay small
_TEMPORARIES = 4  # copies of a part that reading and repacking it may hold
_THREADS = range(4, 12)
_JOIN_SECONDS = 2.0


def reading_threads(cpu_threads: int) -> int:
    """Uses more threads than cores, so that the disk has requests to serve while the cores repack."""
    return min(max(2 * cpu_threads, _THREADS.start), _THREADS.stop)


def reading_bytes(cpu_threads: int, record_bytes: int) -> int:
    return reading_threads(cpu_threads) * _TEMPORARIES * min(record_bytes, _PART_BYTES)


class DiskReads:
    """Serves the reads that the RAM cache puts in `queue`, until the queue is closed. A failed read closes it."""

    def __init__(
        self,
        bank: DiskBank,
        layers: Sequence[ExpertLayer],
        source: TensorSource,
        threads: int,
        stall_seconds: float = STALL_SECONDS,
    ) -> None:
        self.queue = _native.ReadQueue(stall_seconds)
        self.parts = [layer.layout.parts(_PART_BYTES) for layer in layers]
        self._bank, self._layers, self._source = bank, layers, source
        self._stall_seconds = stall_seconds
        self._errors: list[str] = []
        # Packing one expert takes hundreds of tiny ops. Threads that packed at once would trade the GIL at every op.
        self._packing = Lock()
        torch_threads, started = torch.get_num_threads(), Barrier(threads + 1)
        self._threads = [
            Thread(target=self._serve, args=(started,), name="stoker-disk", daemon=True) for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()
        started.wait()
        torch.set_num_threads(torch_threads)  # restores the default, which torch gives to threads that start later

    def failure(self) -> str | None:
        """Describes the failure that makes the reads so far untrustworthy, or returns None."""
        if self._errors:
            return self._errors[0]
        if self.queue.stalled():
            return f"No read of the checkpoint has ended for {self._stall_seconds:g} s. Check its disk."
        return None

    def stop(self) -> None:
        """Stops the threads. One that hangs in a read is left behind, and keeps the bank's memory alive."""
        self.queue.close()
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            if thread is not current_thread():  # the garbage collector may call this on any thread
                thread.join(max(0.0, deadline - time.monotonic()))

    def _serve(self, started: Barrier) -> None:
        keep_torch_to_one_thread()
        started.wait()
        try:
            while read := self.queue.take():
                self._read(*read)
                self.queue.finish()
        except Exception as error:  # whatever it is, a step is waiting for this read
            self._errors.append(str(error) if isinstance(error, StokerError) else f"A read failed: {error!r}.")
            self.queue.close()

    def _read(self, layer: int, expert: int, slot: int, part: int) -> None:
        records, which = self._bank.slot(layer, slot)[None], slice(expert, expert + 1)
        load_part(self._source, self._layers[layer], which, self.parts[layer][part], records, self._packing)
