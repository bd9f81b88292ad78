"""The requests that wait for a state row, and the order in which they get one."""

import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterator
from operator import itemgetter

from stoker.engine.group import Group
from stoker.engine.request import Request


class WaitingQueue:
    """A queue of groups, each with a queue of its requests."""

    def __init__(self) -> None:
        self._groups: OrderedDict[Group, OrderedDict[Request, None]] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Request]:
        return itertools.chain.from_iterable(self._groups.values())

    @property
    def has_unpaused(self) -> bool:
        return not all(group.is_paused for group in list(self._groups))  # a copy, so that any thread may ask

    def append(self, request: Request) -> None:
        self._groups.setdefault(request.group, OrderedDict())[request] = None
        self._count += 1

    def prepend(self, request: Request) -> None:
        self.append(request)
        self._groups[request.group].move_to_end(request, last=False)
        self._groups.move_to_end(request.group, last=False)

    def remove(self, request: Request) -> None:
        del self._groups[request.group][request]
        self._count -= 1
        if not self._groups[request.group]:
            del self._groups[request.group]

    def send_to_back(self, group: Group) -> None:
        if group in self._groups:
            self._groups.move_to_end(group)

    def in_fair_order(self, rows: Counter[Group]) -> Iterator[Request]:
        """Yields each time from the group that would hold the fewest rows by then. `rows` counts those held now.

        Paused groups are left out. The queue is read only as far as the caller goes, since it may be long.
        """
        later = []
        for group, requests in self._groups.items():
            if not group.is_paused:
                rest = iter(requests)
                if not rows[group]:
                    yield next(rest)
                later.append(zip(itertools.count(max(1, rows[group])), rest))
        for _, request in heapq.merge(*later, key=itemgetter(0)):
            yield request
