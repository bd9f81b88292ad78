"""The latest responses, in memory, for `previous_response_id`."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from pydantic_core import to_json

from stoker.chat.conversation import Json, Message
from stoker.server.errors import RequestError

MAX_RESPONSES = 1024
MAX_CHARACTERS = 256 << 20  # as if each had its own copy of its history


class _Kept(NamedTuple):
    response: bytes
    history: Sequence[Message]  # with its answer
    characters: int


class ResponseStore:
    def __init__(self) -> None:
        self._kept: OrderedDict[str, _Kept] = OrderedDict()  # the least recently used first
        self._lock = threading.RLock()

    def add(self, response: Json, history: Sequence[Message]) -> None:
        body = to_json(response)
        sizes = (len(each.text) + len(each.reasoning) + sum(len(c.arguments) for c in each.calls) for each in history)
        with self._lock:
            self._kept[response["id"]] = _Kept(body, history, len(body) + sum(sizes))
            excess = sum(kept.characters for kept in self._kept.values()) - MAX_CHARACTERS
            while excess > 0 or len(self._kept) > MAX_RESPONSES:
                excess -= self._kept.popitem(last=False)[1].characters

    def history(self, id_: str) -> Sequence[Message]:
        return self._find(id_, status=400, param="previous_response_id", code="previous_response_not_found").history

    def response(self, id_: str) -> bytes:
        return self._find(id_).response

    def remove(self, id_: str) -> None:
        with self._lock:
            self._find(id_)
            del self._kept[id_]

    def _find(self, id_: str, status: int = 404, param: str | None = None, code: str | None = None) -> _Kept:
        with self._lock:
            if id_ not in self._kept:
                message = f"There is no response {id_[:80]!r}. Only the latest are kept, until the server stops."
                raise RequestError(message, status=status, param=param, code=code)
            self._kept.move_to_end(id_)
            return self._kept[id_]
