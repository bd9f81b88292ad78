"""Runs the soak's clients, in a process apart from the server's so that they take neither its memory nor its GIL.

    python -m benchmarks.serving.soak_load PORT SEED SECONDS COSTLY_CLIENTS < KNOWN_ANSWERS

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
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.serving.soak_answers import KnownAnswer
from benchmarks.serving.soak_clients import Client, Json, SharedTexts
from benchmarks.serving.soak_costly import CostlyClient, Refused

CLIENTS = 24
_MIN_ACTIONS = 5  # for each ordinary client, however slow the machine
_MAX_STALL_SECONDS = 20
_ROUND_SECONDS, _QUIET_SHARE, _QUIET_CLIENTS = 60, 0.15, 2


class Results:
    """Counts the actions, refusals and faults of one kind of client."""

    def __init__(self) -> None:
        self._acts, self._faults, self._refusals = Counter[str](), Counter[str](), dict[str, str]()
        self._lock = threading.Lock()

    def run(self, actions: Iterator[Callable[[], None]], minimum: int, ends_at: float) -> None:
        for done, action in enumerate(actions, 1):
            self._count(self._acts, action.__name__)
            try:
                action()
            except Refused as refusal:
                self._refusals[action.__name__] = str(refusal)
            except Exception as error:
                self._count(self._faults, f"{action.__name__}: {error!r}"[:400])
                if isinstance(error, ConnectionRefusedError):  # the server has gone
                    return
            if done >= minimum and time.monotonic() > ends_at:
                return

    def report(self) -> Json:
        faults = [f"{fault} ({times} times)" for fault, times in self._faults.most_common(20)]
        return {"actions": self._acts, "failed": self._faults.total(), "faults": faults, "refusals": self._refusals}

    def _count(self, counter: Counter[str], key: str) -> None:
        with self._lock:
            counter[key] += 1


def drive(port: int, seed: int, seconds: float, costly_clients: int, answers: Sequence[KnownAnswer]) -> Json:
    """Runs rounds, in each of which all clients are busy, the server sleeps, and a few clients wake it.

    Only then is the batch small enough for drafts. Clients start at different actions, so that even the shortest run
    does each at least once.
    """
    shared, ends_at = SharedTexts(seed, answers), time.monotonic() + seconds
    clients = [Client(port, shared, f"{seed}/{number}/{seconds}") for number in range(CLIENTS)]
    openings = itertools.cycle(range(len(clients[0].actions)))
    picks = [itertools.chain([list(each.actions)[next(openings)]], iter(each.pick, None)) for each in clients]
    stall_seconds = min(_MAX_STALL_SECONDS, seconds / 4)
    rotations = [
        _rotation(CostlyClient(port, f"{seed}/{number}", stall_seconds), number, costly_clients)
        for number in range(costly_clients)
    ]
    ordinary, costly = Results(), Results()
    while (left := min(_ROUND_SECONDS, ends_at - time.monotonic())) > 0:
        busy = [partial(ordinary.run, each, _MIN_ACTIONS) for each in picks]
        _together([*busy, *(partial(costly.run, *each) for each in rotations)], (1 - _QUIET_SHARE) * left)
        ordinary.run(iter([clients[0].put_to_sleep]), 1, 0)
        quiet = [itertools.chain([each.check_answer], iter(each.pick, None)) for each in clients[:_QUIET_CLIENTS]]
        _together([partial(ordinary.run, each, _MIN_ACTIONS) for each in quiet], _QUIET_SHARE * left)
    return {"ordinary": ordinary.report(), "costly": costly.report()}


def _rotation(client: CostlyClient, number: int, clients: int) -> tuple[Iterator[Callable[[], None]], int]:
    """Returns the client's actions in a cycle, from the start of its own share of them, and the size of that share."""
    first, end = (len(client.actions) * at // clients for at in (number, number + 1))
    return itertools.islice(itertools.cycle(client.actions), first, None), end - first


def _together(runs: Sequence[Callable[[float], None]], seconds: float) -> None:
    """Gives each run a thread, and the time at which to end."""
    ends_at = time.monotonic() + seconds
    with ThreadPoolExecutor(len(runs)) as pool:
        for future in [pool.submit(run, ends_at) for run in runs]:
            future.result()


if __name__ == "__main__":
    os.nice(10)  # real clients do not share the server's cores
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    known = [KnownAnswer(*fields) for fields in json.load(sys.stdin)]
    print(json.dumps(drive(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]), known)))
