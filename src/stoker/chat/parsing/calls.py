"""Reads one call in any family's syntax. It accepts the slips that leave no doubt about what the model meant."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import regex

from stoker.chat.conversation import Tool
from stoker.chat.parsing import json_values
from stoker.chat.parsing.cursor import Cursor, CutShortError, MalformedError, Parsing, any_of
from stoker.chat.parsing.syntax import BLANKS, NAME, CallSyntax, patterns
from stoker.chat.parsing.tagged_values import TaggedValues
from stoker.chat.parsing.thoughts import THOUGHT_SYNTAXES
from stoker.chat.parsing.writer import WRAPPER_KEYS, CallWriter
from stoker.chat.tool_schema import properties

_OBJECT = regex.compile(r"\{")
_UNOPENED_OBJECT = regex.compile(rf'\{{{BLANKS}"name"{BLANKS}:')
_LIST = regex.compile(rf"\[{BLANKS}(?=\{{)")
_NEXT_IN_LIST = regex.compile(rf"(?:,{BLANKS})?(?=\{{)")
_NEXT_OBJECT = regex.compile(rf"(?={_UNOPENED_OBJECT.pattern})")
_LIST_END = regex.compile(rf"(?:,{BLANKS})?\]")
_BRACE, _COMMA = any_of("}"), any_of(",")
_THOUGHT_END = regex.compile(f"{BLANKS}(?:{any_of(*(syntax.closing for syntax in THOUGHT_SYNTAXES)).pattern})")
_NEW_LINE_OF_PROSE = regex.compile(rf"[^\S\n]{{0,16}}\n{BLANKS}\p{{L}}")
_FENCE = regex.compile(rf"(?:```(?:json)?|json){BLANKS}(?=[{{\[])")
_FENCE_END = any_of("```")
_WORD = regex.compile(rf"{NAME}(?=[\s<{{(])")
_ARGUMENTS = regex.compile(r"""[{("']""")
_NAME_KEYS, _LABEL_KEYS = ("name", "function", "tool", "tool_name"), ("id", "type", "index")
# What models put around a tool's name: Gemma's `call:`, and the parts of Kimi's ids, as in `functions.read:0`.
_DECORATED_NAMES = patterns(
    r"(?:call)?:(.+)",
    r"functions?[._]?(.+)",
    r"function(.+)",
    r"(?:functions[._]?)?(.+):\d+",
    r"functions[._]?(.+?)_?\d+",
)

# Makes the writer for a call, from the tool's name and whether an opening tag came first.
BeginCall = Callable[[str, bool], CallWriter]


@dataclass(frozen=True)
class FinishedCall:
    call: CallWriter
    is_closed: bool  # the call ended with the last closing tag of its syntax
    continues_list: bool = False  # the cursor is at the next call of a JSON list


class CallReader:
    """Reads the calls of one answer. After `MalformedError` or `CutShortError`, the cursor may be anywhere."""

    def __init__(self, cursor: Cursor, syntax: CallSyntax, tools: Mapping[str, Tool], begin: BeginCall) -> None:
        self._cursor, self._syntax, self._tools, self._begin = cursor, syntax, tools, begin
        self._tagged = syntax.parameters and TaggedValues(cursor, syntax, syntax.parameters)

    def read(self, is_opened: bool, is_in_list: bool) -> Parsing[FinishedCall]:
        """Reads a call from its first tag. `is_opened` says that it follows a call whose opening tag may serve both."""
        cursor = self._cursor
        if (yield from cursor.sees(self._syntax.openers)):
            is_opened = bool((yield from cursor.take_tags(self._syntax.openers)))
            yield from cursor.take_blanks()
        if name := (yield from self._take_name(is_opened)):
            return (yield from self.read_arguments(self._begin_call(name, is_opened)))
        is_fenced = is_opened and bool((yield from cursor.take(_FENCE)))
        is_in_list |= bool((yield from cursor.take(_LIST)))
        if not (yield from cursor.sees(_OBJECT if is_opened else _UNOPENED_OBJECT)):
            raise MalformedError
        call = yield from self._read_object(is_opened)
        return (yield from self._finish_json(call, is_fenced, is_in_list))

    def read_arguments(self, call: CallWriter) -> Parsing[FinishedCall]:
        """Reads the rest of a call, from just after the tool's name."""
        cursor = self._cursor
        yield from cursor.take_tags(self._syntax.separator)
        if self._tagged and (yield from self._tagged.sees_key(call)):
            yield from self._tagged.read_arguments(call)
            call.has_slips |= not (yield from self._sees_closer())
            return (yield from self._finish(call))
        is_fenced = bool((yield from cursor.take_after_blanks(_FENCE)))
        yield from cursor.take_blanks()
        if (yield from cursor.sees(_ARGUMENTS)):
            yield from json_values.read_arguments(cursor, call)
        elif (yield from cursor.sees(self._syntax.closers)):
            call.has_slips |= not self._tagged  # the JSON is missing
        else:
            raise MalformedError
        return (yield from self._finish_json(call, is_fenced))

    def declared_name(self, word: str) -> str | None:
        """Returns the name of the declared tool that `word` means, or None if it fits no tool or several."""
        if word in self._tools:
            return word
        spellings = {word, *(match[1] for form in _DECORATED_NAMES if (match := form.fullmatch(word)))}
        folded = {spelling.casefold() for spelling in spellings}
        names = spellings & self._tools.keys() or {name for name in self._tools if name.casefold() in folded}
        return names.pop() if len(names) == 1 else None

    def _begin_call(self, word: object, is_opened: bool) -> CallWriter:
        """A well-formed call of an unknown tool is passed on, so that the client can tell the model."""
        if not isinstance(word, str):
            raise MalformedError
        name = self.declared_name(word)
        if not (name or (is_opened and word)):
            raise MalformedError
        return self._begin(name or word, is_opened)

    def _take_name(self, is_opened: bool) -> Parsing[str | None]:
        cursor = self._cursor
        if head := (yield from cursor.take(*self._syntax.heads)):
            if head[0].startswith("<"):
                yield from cursor.take_after_blanks(any_of(head[0]))  # the head may be doubled
            return head["name"].strip()
        if not (is_opened and (word := (yield from cursor.sees(_WORD)))):
            return None
        if name := self.declared_name(word[0]):
            cursor.at = word.end()
            return name
        # Without the tag between them, the name runs into the first key.
        starts = [
            name
            for name, tool in self._tools.items()
            if self._tagged and word[0].startswith(name) and word[0][len(name) :] in properties(tool.parameters)
        ]
        if len(starts) != 1:
            raise MalformedError
        cursor.at += len(starts[0])
        return starts[0]

    def _read_object(self, is_opened: bool) -> Parsing[CallWriter]:
        """Reads `{"name": F, "arguments": {...}}`. The arguments can be streamed only if the name comes first."""
        cursor, start = self._cursor, self._cursor.at
        if not (call := (yield from self._take_object_head(is_opened))):
            if not is_opened:
                raise MalformedError
            cursor.at = start
            return self._call_in((yield from json_values.read_whole(cursor)))
        yield from json_values.read_arguments(cursor, call)
        while not (yield from self._sees_closer()):
            if not (yield from json_values.has_member(cursor, "{", is_first=False)):
                return call
            key = yield from json_values.read_key(cursor)
            _add_misplaced(call, {key: (yield from json_values.read_whole(cursor))})
        call.has_slips = True  # the last brace is missing
        return call

    def _take_object_head(self, is_opened: bool) -> Parsing[CallWriter | None]:
        """Begins the call and moves to its arguments, if the object starts with the name and then the arguments."""
        cursor = self._cursor
        cursor.at += 1
        yield from cursor.take_blanks()
        if (yield from json_values.read_key(cursor)) != "name":
            return None
        call = self._begin_call((yield from json_values.read_whole(cursor)), is_opened)
        if not (yield from cursor.take_after_blanks(_COMMA)):
            return None
        yield from cursor.take_blanks()
        key = yield from json_values.read_key(cursor)
        return call if _holds_arguments(key, call) and (yield from cursor.sees(_ARGUMENTS)) else None

    def _call_in(self, members: dict[str, Any]) -> CallWriter:
        """Makes a call from a JSON object that has been read whole."""
        if isinstance(members.get("function"), dict):  # as OpenAI nests it
            members = members["function"]
        call = self._begin_call(members.pop(next((key for key in _NAME_KEYS if key in members), ""), None), True)
        if wrapper := next((key for key in members if _holds_arguments(key, call)), None):
            json_values.add_arguments(call, members.pop(wrapper))
        elif members.keys() - call.declared.keys() - {*_LABEL_KEYS}:
            raise MalformedError  # the other members may be arguments under wrong names
        _add_misplaced(call, members)
        return call

    def _sees_closer(self) -> Parsing[bool]:
        yield from self._cursor.take_blanks()
        return bool((yield from self._cursor.sees(self._syntax.closers)))

    def _finish_json(self, call: CallWriter, is_fenced: bool, is_in_list: bool = False) -> Parsing[FinishedCall]:
        """Reads what follows JSON arguments. JSON shows its own end, so the call is whole even if this part is cut."""
        cursor = self._cursor
        try:
            yield from cursor.take_tags(_BRACE)  # the closing brace may be doubled
            if (yield from cursor.take_after_blanks(_NEXT_IN_LIST if is_in_list else _NEXT_OBJECT)):
                call.check()
                return FinishedCall(call, is_closed=False, continues_list=True)
            ends_list = is_in_list and (yield from cursor.take_after_blanks(_LIST_END))
            if is_fenced:
                yield from cursor.take_after_blanks(_FENCE_END)
            return (yield from self._finish(call, is_over=bool(ends_list) or (yield from self._sees_prose(call))))
        except CutShortError:
            cursor.at = len(cursor.text)
            call.check()
            return FinishedCall(call, is_closed=False)

    def _sees_prose(self, call: CallWriter) -> Parsing[bool]:
        """Whether prose follows the JSON. If a closing tag comes later, a stray quote has ended the JSON too early."""
        cursor, syntax = self._cursor, self._syntax
        if (yield from cursor.sees(_THOUGHT_END)):
            return True
        if call.is_enclosed or not (yield from cursor.sees(_NEW_LINE_OF_PROSE)):
            return False
        yield from cursor.await_end()
        opener, closer = (tags.search(cursor.text, cursor.at) for tags in (syntax.openers, syntax.closers))
        return not closer or bool(opener and opener.start() < closer.start())

    def _finish(self, call: CallWriter, is_over: bool = False) -> Parsing[FinishedCall]:
        """Reads the closing tags. Without any, and unless `is_over`, only another call or the end may follow."""
        cursor, syntax = self._cursor, self._syntax
        closers = yield from cursor.take_tags(syntax.closers, last=syntax.last_closer)
        if not (closers or is_over):
            yield from cursor.take_blanks()
            if (yield from cursor.peek()) and not (yield from cursor.sees(syntax.openers, *syntax.heads)):
                raise MalformedError
        call.check()
        return FinishedCall(call, is_closed=syntax.last_closer in closers)


def _holds_arguments(key: str, call: CallWriter) -> bool:
    """Whether `key` wraps the arguments. With no opening tag, `parameters` more likely belongs to a definition."""
    return key == "arguments" or (key in WRAPPER_KEYS and key not in call.declared and call.is_opened)


def _add_misplaced(call: CallWriter, members: dict[str, Any]) -> None:
    """Adds the tool's parameters that the model put beside the name, and not inside the arguments."""
    json_values.add_arguments(call, {key: value for key, value in members.items() if key in call.declared})
