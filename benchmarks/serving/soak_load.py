"""Runs the soak's clients, in a process apart from the server's so that they take neither its memory nor its GIL.

    python -m benchmarks.serving.soak_load PORT SEED SECONDS COSTLY_CLIENTS

It prints one JSON object: what was done, what was refused, and what went wrong.
"""

import itertools
import json
import os
import resource
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.serving.soak_clients import Client, Json, SharedTexts
from benchmarks.serving.soak_costly import CostlyClient, Refused

CLIENTS = 24
_MIN_ACTIONS = 5  # for each ordinary client, however slow the machine
_MAX_STALL_SECONDS = 20


class Results:
    """Counts the actions, refusals and faults of one kind of client."""

    def __init__(self) -> None:
        self._acts, self._faults, self._refusals = Counter[str](), Counter[str](), dict[str, str]()
        self._lock = threading.Lock()

    def run(self, actions: Iterator[Callable[[], None]], minimum: int, ends_at: float) -> None:
        for done, action in enumerate(actions):
            if done >= minimum and time.monotonic() > ends_at:
                return
            self._count(self._acts, action.__name__)
            try:
                action()
            except Refused as refusal:
                self._refusals[action.__name__] = str(refusal)
            except Exception as error:
                self._count(self._faults, f"{action.__name__}: {error!r}"[:400])
                if isinstance(error, ConnectionRefusedError):  # the server has gone
                    return

    def report(self) -> Json:
        faults = [f"{fault} ({times} times)" for fault, times in self._faults.most_common(20)]
        return {"actions": self._acts, "failed": self._faults.total(), "faults": faults, "refusals": self._refusals}

    def _count(self, counter: Counter[str], key: str) -> None:
        with self._lock:
            counter[key] += 1


def drive(port: int, seed: int, seconds: float, costly_clients: int) -> Json:
    """Runs all clients. They start at different actions, so that even the shortest run does each at least once."""
    shared, ends_at = SharedTexts(seed), time.monotonic() + seconds
    ordinary, costly, running = Results(), Results(), []
    with ThreadPoolExecutor(CLIENTS + costly_clients) as pool:
        for number in range(CLIENTS):
            client = Client(port, shared, f"{seed}/{number}/{seconds}")
            opening = list(client.actions)[number % len(client.actions)]
            picks = itertools.chain([opening], iter(client.pick, None))
            running.append(pool.submit(ordinary.run, picks, _MIN_ACTIONS, ends_at))
        for number in range(costly_clients):
            actions = CostlyClient(port, f"{seed}/{number}", min(_MAX_STALL_SECONDS, seconds / 4)).actions
            first, end = (len(actions) * at // costly_clients for at in (number, number + 1))
            rotation = itertools.islice(itertools.cycle(actions), first, None)
            running.append(pool.submit(costly.run, rotation, end - first, ends_at))
    for future in running:
        future.result()
    return {"ordinary": ordinary.report(), "costly": costly.report()}


if __name__ == "__main__":
    os.nice(10)  # real clients do not share the server's cores
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print(json.dumps(drive(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]))))
