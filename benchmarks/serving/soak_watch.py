"""Watches the soak's server from a process that does nothing else, so that a late answer is the server's doing.

    python -m benchmarks.serving.soak_watch PORT PID KILL_AT_MIB

Ten times a second it asks for `/health` and reads the server's memory. When its input ends, it prints the samples as
one JSON object.
"""

import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException

import psutil

from benchmarks.serving.soak_clients import TIMEOUT_SECONDS

_INTERVAL_SECONDS = 0.1


def resident_mib(server: psutil.Process) -> float:
    """Returns the resident memory of the server and its child processes, without the soak's own."""
    total = server.memory_info().rss
    for child in server.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if not any(word.startswith("benchmarks.serving.") for word in child.cmdline()[:3]):
                total += child.memory_info().rss
    return total / 2**20


def watch_memory(server: psutil.Process, kill_at_mib: float, ended: threading.Event) -> list[float]:
    samples = [resident_mib(server)]
    while not ended.wait(_INTERVAL_SECONDS):
        samples.append(resident_mib(server))
        if samples[-1] > kill_at_mib:
            print(f"The server holds {samples[-1]:.0f} MiB, and is killed to spare the machine.", file=sys.stderr)
            server.kill()
    return samples


def watch_health(port: int, ended: threading.Event) -> tuple[list[float], int]:
    """Returns how many milliseconds each answer took, and how many were not a 200."""
    waits, failures = list[float](), 0
    with closing(HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)) as connection:
        while not (waits and ended.wait(_INTERVAL_SECONDS)):
            began = time.monotonic()
            try:
                connection.request("GET", "/health")
                with connection.getresponse() as response:
                    response.read()
                failures += response.status != 200
            except (OSError, HTTPException):
                failures += 1
                connection.close()
            waits.append(1000 * (time.monotonic() - began))
    return waits, failures


if __name__ == "__main__":
    ended = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        health = pool.submit(watch_health, int(sys.argv[1]), ended)
        memory = pool.submit(watch_memory, psutil.Process(int(sys.argv[2])), float(sys.argv[3]), ended)
        try:
            sys.stdin.read()
        finally:
            ended.set()
    waits, failures = health.result()
    print(json.dumps({"health_ms": waits, "health_failures": failures, "mib": memory.result()}))
