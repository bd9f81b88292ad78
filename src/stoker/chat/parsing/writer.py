"""Builds the JSON of a call's arguments while they are read, and decides when the client may see it."""

import json
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Any

from pydantic_core import from_json

from stoker.chat.conversation import Call, Json, Tool
from stoker.chat.parsing.cursor import MalformedError
from stoker.chat.parsing.events import ArgumentsDelta, CallCut, CallStart, Event
from stoker.chat.tool_schema import is_required, properties, types

WRAPPER_KEYS = "arguments", "parameters", "args", "input"  # under which a call's JSON object may hold the arguments


class JsonWriter:
    """Collects JSON in the layout of `json.dumps`."""

    def __init__(self) -> None:
        self._pieces: list[str] = []

    def write(self, piece: str) -> None:
        self._pieces.append(piece)

    def write_characters(self, text: str) -> None:
        """Inside a string."""
        self.write(json.dumps(text, ensure_ascii=False)[1:-1])

    def write_value(self, value: Any) -> None:
        try:
            self.write(json.dumps(value, ensure_ascii=False, allow_nan=False))
        except ValueError as error:  # a number beyond a float's range
            raise MalformedError from error

    def value(self, ending: str = "") -> Any:
        try:
            return from_json("".join(self._pieces) + ending)
        except ValueError as error:  # nested more deeply than the library reads
            raise MalformedError from error


class CallWriter(JsonWriter):
    """One call. Its closing brace goes out only in `deliver`, so a client can never run it before then."""

    def __init__(
        self,
        name: str,
        tool: Tool | None,
        emit: Callable[[Event], None],
        is_valid: Callable[[Any, Json], bool],
        *,
        streams: bool,
        hold: float,
        is_opened: bool,
    ) -> None:
        """The call is certain once its arguments are longer than `hold`. From then on it `streams`, or else waits."""
        super().__init__()
        self.name = name
        self.tool = tool or Tool(name)
        self.keys: dict[str, None] = {}  # those given so far, in order
        self.is_certain = False
        self.is_enclosed = hold == inf  # by thinking or by Markdown code, so it may be a quotation however long it is
        self.is_opened = is_opened  # it began with an opening tag, as a grammar would have required
        self.has_slips = False  # a tag was missing, or was judged to be part of a value
        self._id = Call(name, "").id
        self._emit, self._streams, self._hold = emit, streams, hold
        self._is_valid = is_valid
        self._size = self._sent = 0  # characters written; pieces sent
        self._tentative_size: float = 0

    @property
    def has_begun(self) -> bool:
        """Whether the client has seen a part of it."""
        return self._sent > 0

    @property
    def needs_schema_check(self) -> bool:
        """The grammar that enforces a strict tool's schema starts at the opening tag, so it misses a call with none."""
        return self.tool.strict and not self.is_opened

    @property
    def declared(self) -> dict[str, Any]:
        return properties(self.tool.parameters)

    def types(self, key: str) -> list[Any]:
        """The JSON types that the tool's schema allows for an argument. Empty if it allows any."""
        found = types(self.tool, key)
        return found if "string" in found or None not in found else []

    def write(self, piece: str) -> None:
        super().write(piece)
        self._size += len(piece)
        self.is_certain |= self._size > self._hold
        if self._streams and self.is_certain and self._size > self._tentative_size:
            self._send()

    def write_key(self, key: str) -> None:
        if not (self.is_opened or self.keys or key in self.declared or not self.declared):
            raise MalformedError  # with no opening tag, only the tool's own parameters show that this is a call
        separator = ", " if self.keys else "{"
        self.keys[key] = None
        self.write(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")

    def needs_whole_value(self, key: str) -> bool:
        """Whether `add` has to see the value, which therefore cannot be streamed."""
        return key in self.keys or self._may_wrap(key)

    def add(self, key: str, value: Any) -> None:
        """A whole argument. One that repeats an earlier one is dropped, and a needless wrapper is taken off."""
        if key in self.keys:
            if self.value("}")[key] != value:
                raise MalformedError
            return
        members = {key: value}
        if self._may_wrap(key):
            with suppress(ValueError):
                inner = from_json(value, allow_inf_nan=False) if isinstance(value, str) else value
                members = inner if isinstance(inner, dict) and inner.keys() <= self.declared.keys() else members
        for name, each in members.items():
            self.write_key(name)
            self.write_value(each)

    def try_out(self, characters: int) -> int:
        """Holds back this many more characters, and returns a mark for `undo`."""
        self._tentative_size = self._size + characters
        return len(self._pieces)

    def undo(self, mark: int) -> None:
        if self._sent > mark:
            raise MalformedError
        self._size -= sum(map(len, self._pieces[mark:]))
        del self._pieces[mark:]
        self.keep()

    def keep(self) -> None:
        """Ends `try_out`."""
        self._tentative_size = 0

    def check(self) -> None:
        """After its last argument. A call with slips is trusted only if it has what the tool requires."""
        schema = self.tool.parameters
        is_doubtful = self.has_slips or not self.is_opened
        if is_doubtful and any(is_required(schema, key) and key not in self.keys for key in self.declared):
            raise MalformedError
        if self.needs_schema_check and not self._is_valid(self.value(self._ending), schema):
            raise MalformedError

    def deliver(self) -> None:
        self._pieces.append(self._ending)
        self._send()
        self._emit(Call(self.name, "".join(self._pieces), self._id))

    def deliver_cut(self) -> None:
        """Some clients read empty arguments as `{}`, so at least the opening brace is sent."""
        self._pieces = self._pieces or ["{"]
        self._send()
        self._emit(CallCut())

    @property
    def _ending(self) -> str:
        return "}" if self.keys else "{}"

    def _may_wrap(self, key: str) -> bool:
        return key in WRAPPER_KEYS and not self.keys and bool(self.declared) and key not in self.declared

    def _send(self) -> None:
        if not self._sent:
            self._emit(CallStart(self.name, self._id))
        self._emit(ArgumentsDelta("".join(self._pieces[self._sent :])))
        self._sent = len(self._pieces)
