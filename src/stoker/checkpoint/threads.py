"""The thread pool that loads weights. Reading, repacking and copying all release the GIL."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from operator import call

import numpy as np
import torch

from stoker.hardware.cores import default_threads
from stoker.hardware.device import Device

Progress = Callable[[int], None]  # called with the number of bytes that each task loaded
Task = Callable[[], int]  # returns the bytes that it loaded

_THREADS_PER_CORE = 2  # the disk needs requests in flight while the cores repack
_MAX_THREADS = 12  # each needs temporaries of a few times its task's size
_HEAP_BLOCK_BYTES = 31 << 20
_TASK_BYTES = range(8 << 20, 32 << 20)


def task_bytes(total_bytes: int) -> int:
    """Returns how much one task should load. Each task waits some milliseconds for the GIL, whatever its size."""
    return min(max(total_bytes // 128, _TASK_BYTES.start), _TASK_BYTES.stop)


def keep_torch_to_one_thread() -> None:
    """Limits torch to one thread in the calling thread, and in threads that start before the count is set again."""
    torch.get_num_threads()  # a thread's first use of torch resets its count
    torch.set_num_threads(1)


def run_tasks(tasks: Iterable[Task], device: Device, progress: Progress) -> None:
    """Runs tasks in parallel, and calls `progress` on this thread. An error or interrupt cancels the queued ones."""

    def prepare() -> None:
        device.make_current()
        keep_torch_to_one_thread()

    # Once glibc has unmapped a block, it serves smaller ones from its heap. Until then each temporary is a fresh
    # mapping, and page faults make repacking up to five times slower.
    np.empty(_HEAP_BLOCK_BYTES, np.uint8)
    torch_threads = torch.get_num_threads()
    threads = min(_THREADS_PER_CORE * default_threads(beside_gpu=False), _MAX_THREADS)
    pool = ThreadPoolExecutor(threads, "stoker-load", prepare)
    try:
        for nbytes in pool.map(call, tasks):
            progress(nbytes)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(torch_threads)  # threads that start later take the last count that was set
    device.synchronize()
