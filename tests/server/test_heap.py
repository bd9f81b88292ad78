"""A process that serves gives back the memory that large requests have used."""

import subprocess
import sys

import pytest

# Freeing 30 MiB makes glibc keep up to 60 at the top of each arena. The main thread's last block pins those below it.
_PROGRAM = """
import threading, time
import psutil
from stoker.server.limits import heap

def mib():
    return psutil.Process().memory_info().rss >> 20

def last_of_many():
    return [b"x" * 100_000 for _ in range(400)][-1]

heap._CHECK_SECONDS = 0.01
heap.use_one_arena()
with heap.tended_heap():
    bytes(30 << 20)
    start = mib()
    thread = threading.Thread(target=last_of_many)
    thread.start()
    thread.join()
    kept = last_of_many()
    while mib() > start + 10:
        time.sleep(0.05)
"""


@pytest.mark.slow
def test_what_threads_have_freed_goes_back_to_the_system_at_rest():
    subprocess.run([sys.executable, "-c", _PROGRAM], check=True, timeout=300)
