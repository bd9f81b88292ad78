"""A process that serves gives back the memory that large requests have used."""

import os
import subprocess
import sys

import pytest

# Freeing 30 MiB makes glibc keep up to 60 at the top of each arena. The main thread's last block pins those below it.
_PROGRAM = """
from stoker.server.limits.allocator import use_trimmable_heap
use_trimmable_heap()
import threading, time
import psutil
from stoker.server.limits import heap

def mib():
    return psutil.Process().memory_info().rss >> 20

def last_of_many():
    return [b"x" * 100_000 for _ in range(400)][-1]

heap._CHECK_SECONDS = heap._WORK_SECONDS = 0.01
with heap.serving_heap():
    bytes(30 << 20)
    start = mib()
    thread = threading.Thread(target=last_of_many)
    thread.start()
    thread.join()
    kept = last_of_many()
    kept_small = [b"%400d" % number for number in range(100_000)][::1000]  # two in each of Python's arenas
    deadline = time.monotonic() + 60
    while mib() > start + 10:
        assert time.monotonic() < deadline
        time.sleep(0.05)
"""


def test_stoker_serve_restarts_itself_under_malloc():
    program = """
import os
from stoker.cli import app, main
app.app = lambda prog_name: print(os.environ["PYTHONMALLOC"])
main()
"""
    command = [sys.executable, "-c", program, "serve"]
    assert subprocess.check_output(command, env=os.environ | {"PYTHONMALLOC": ""}) == b"malloc\n"


@pytest.mark.slow
def test_memory_freed_by_threads_and_around_small_objects_goes_back_to_the_system_at_rest():
    subprocess.run([sys.executable, "-c", _PROGRAM], check=True, timeout=300, env=os.environ | {"PYTHONMALLOC": ""})
