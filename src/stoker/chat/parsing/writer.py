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

# The keys under which a call's JSON object may hold the arguments.
WRAPPER_KEYS = "arguments", "parameters", "args", "input"


class JsonWriter:
    """Collects JSON in the layout of `json.dumps`."""

    def __init__(self) -> None:
        self._fragments: list[str] = []

    def write(self, fragment: str) -> None:
        self._fragments.append(fragment)

    def write_characters(self, text: str) -> None:
        """Writes text inside a JSON string that has been opened."""
        self.write(json.dumps(text, ensure_ascii=False)[1:-1])

    def write_value(self, value: Any) -> None:
        try:
            self.write(json.dumps(value, ensure_ascii=False, allow_nan=False))
        except ValueError as error:  # a number beyond a float's range
            raise MalformedError from error

    def value(self, ending: str = "") -> Any:
        """Parses the JSON so far, followed by `ending`."""
        try:
            return from_json("".join(self._fragments) + ending)
        except ValueError as error:  # nested more deeply than the library reads
            raise MalformedError from error


class CallWriter(JsonWriter):
    """Writes one call. Its closing brace is sent only by `deliver`, so that no client can run a part of a call."""

    def __init__(
        self,
        name: str,
        tool: Tool | None,
        emit: Callable[[Event], None],
        is_valid: Callable[[Any, Json], bool],
        *,
        streams: bool,
        certain_after: float,
        is_opened: bool,
    ) -> None:
        """The call is certain, and so no quotation, once its arguments are longer than `certain_after` characters.

        From then on it is sent while it is written, if `streams` is set. Otherwise it waits for `deliver`.
        """
        super().__init__()
        self.name = name
        self.tool = tool or Tool(name)
        self.keys: dict[str, None] = {}  # the names of the arguments so far, in order
        self.is_certain = False
        # Inside reasoning or Markdown code, a call may be a quotation however long it is.
        self.is_enclosed = certain_after == inf
        self.is_opened = is_opened  # the call began with an opening tag, as a grammar would have required
        self.has_slips = False  # a tag was missing, or was judged to be part of a value
        self._id = Call(name, "").id
        self._emit, self._streams, self._certain_after = emit, streams, certain_after
        self._is_valid = is_valid
        self._size = self._sent = 0  # the number of characters written, and of fragments sent
        self._trial_end: float = 0  # nothing is sent until the size is beyond this

    @property
    def has_begun(self) -> bool:
        """Whether the client has seen a part of the call."""
        return self._sent > 0

    @property
    def needs_schema_check(self) -> bool:
        """The grammar that enforces a strict tool's schema starts at the opening tag, so it misses a call with none."""
        return self.tool.strict and not self.is_opened

    @property
    def declared(self) -> dict[str, Any]:
        """The schemas of the tool's parameters, by name."""
        return properties(self.tool.parameters)

    def types(self, key: str) -> list[Any]:
        """Returns the JSON types that the tool's schema allows for an argument, or an empty list if it allows any."""
        found = types(self.tool, key)
        return found if "string" in found or None not in found else []

    def write(self, fragment: str) -> None:
        super().write(fragment)
        self._size += len(fragment)
        self.is_certain |= self._size > self._certain_after
        if self._streams and self.is_certain and self._size > self._trial_end:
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
        """Adds a whole argument. An exact repeat is dropped, and a needless `{"arguments": ...}` is unwrapped."""
        if key in self.keys:
            if self.value("}")[key] != value:
                raise MalformedError
            return
        members = {key: value}
        if self._may_wrap(key):
            with suppress(ValueError):
                inner = from_json(value, allow_inf_nan=False) if isinstance(value, str) else value
                members = inner if isinstance(inner, dict) and inner.keys() <= self.declared.keys() else members
        for name, member in members.items():
            self.write_key(name)
            self.write_value(member)

    def begin_trial(self, characters: int) -> int:
        """Holds back this many more characters so that they can be taken back. Returns a mark for `undo_trial`."""
        self._trial_end = self._size + characters
        return len(self._fragments)

    def undo_trial(self, mark: int) -> None:
        """Drops what was written since the mark. That fails if the client has already seen some of it."""
        if self._sent > mark:
            raise MalformedError
        self._size -= sum(map(len, self._fragments[mark:]))
        del self._fragments[mark:]
        self.keep_trial()

    def keep_trial(self) -> None:
        """Ends a trial, and keeps what was written during it."""
        self._trial_end = 0

    def check(self) -> None:
        """Runs after the last argument. A call with slips is trusted only if it has every required argument."""
        schema = self.tool.parameters
        is_doubtful = self.has_slips or not self.is_opened
        if is_doubtful and any(is_required(schema, key) and key not in self.keys for key in self.declared):
            raise MalformedError
        if self.needs_schema_check and not self._is_valid(self.value(self._ending), schema):
            raise MalformedError

    def deliver(self) -> None:
        self._fragments.append(self._ending)
        self._send()
        self._emit(Call(self.name, "".join(self._fragments), self._id))

    def deliver_cut(self) -> None:
        """Ends a call that the token limit cut. At least `{` is sent, as some clients read no arguments as `{}`."""
        self._fragments = self._fragments or ["{"]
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
        self._emit(ArgumentsDelta("".join(self._fragments[self._sent :])))
        self._sent = len(self._fragments)
