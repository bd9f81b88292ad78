"""Keeps the latest responses in memory, for `previous_response_id` and `item_reference`."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from pydantic_core import to_json

from stoker.chat.conversation import Json, Message
from stoker.chat.size import characters
from stoker.server.errors import RequestError

MAX_RESPONSES = 1024
MAX_CHARACTERS = 256 << 20  # counted as if each response had its own copy of its history
_OBJECT_CHARACTERS = 256  # what a message or a call takes even if it is empty
_RETENTION_NOTE = "Only the latest responses are kept, until the server stops."


class _StoredResponse(NamedTuple):
    response: bytes
    history: Sequence[Message]  # including this response's answer
    characters: int
    item_ids: list[str]  # of the items in its output


class ResponseStore:
    def __init__(self) -> None:
        self._responses: OrderedDict[str, _StoredResponse] = OrderedDict()  # the least recently used first
        self._items: dict[str, tuple[str, Json]] = {}  # by their ids, each with its response's id
        self._lock = threading.RLock()

    def add(self, response: Json, history: Sequence[Message]) -> None:
        body, items = to_json(response), {item["id"]: (response["id"], item) for item in response["output"]}
        sizes = (characters(message) + _OBJECT_CHARACTERS * (1 + len(message.calls)) for message in history)
        with self._lock:
            self._responses[response["id"]] = _StoredResponse(body, history, len(body) + sum(sizes), list(items))
            self._items |= items
            excess = sum(stored.characters for stored in self._responses.values()) - MAX_CHARACTERS
            while excess > 0 or len(self._responses) > MAX_RESPONSES:
                excess -= self._drop(next(iter(self._responses))).characters

    def item(self, id_: str) -> Json:
        """Returns an item of a stored response's output."""
        with self._lock:
            if id_ not in self._items:
                raise RequestError(
                    f"There is no item {id_[:80]!r} for item_reference. {_RETENTION_NOTE}", param="input"
                )
            response_id, item = self._items[id_]
            self._responses.move_to_end(response_id)
            return item

    def history(self, id_: str) -> Sequence[Message]:
        return self._find(id_, status=400, param="previous_response_id", code="previous_response_not_found").history

    def response(self, id_: str) -> bytes:
        return self._find(id_).response

    def remove(self, id_: str) -> None:
        with self._lock:
            self._find(id_)
            self._drop(id_)

    def _drop(self, id_: str) -> _StoredResponse:
        stored = self._responses.pop(id_)
        for item_id in stored.item_ids:
            del self._items[item_id]
        return stored

    def _find(self, id_: str, status: int = 404, param: str | None = None, code: str | None = None) -> _StoredResponse:
        with self._lock:
            if id_ not in self._responses:
                message = f"There is no response {id_[:80]!r}. {_RETENTION_NOTE}"
                raise RequestError(message, status=status, param=param, code=code)
            self._responses.move_to_end(id_)
            return self._responses[id_]
