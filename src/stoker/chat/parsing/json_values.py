"""Reads JSON as models write it, and writes it again as real JSON while it arrives.

Besides JSON, it accepts single quotes, Gemma's quote token, keys without quotes, Python's constants and keyword
arguments, trailing commas, and line breaks inside strings.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import regex
from pydantic_core import from_json

from stoker.chat.parsing.cursor import Cursor, MalformedError, Parsing, any_of
from stoker.chat.parsing.syntax import BLANKS
from stoker.chat.parsing.writer import CallWriter, JsonWriter

MAX_DEPTH = 100
GEMMA_QUOTE, GEMMA_END_CALL = '<|"|>', "<tool_call|>"

_QUOTES = any_of('"', "'", GEMMA_QUOTE)
_GEMMA_QUOTE = any_of(GEMMA_QUOTE)
_GEMMA_CALL_END = any_of("}" + GEMMA_END_CALL)
_AFTER_STRING = regex.compile(rf"{BLANKS}[,:=)\]}}]")
_OTHER_QUOTE = regex.compile(r"""["']$|\|""")  # another kind of quote, which may stand for Gemma's missing one
_NEXT_KEY = regex.compile(r",\s*[^\s,:]+:")
_CHARACTERS = {'"': regex.compile(r'[^"\\]*'), "'": regex.compile(r"[^'\\]*"), GEMMA_QUOTE: regex.compile(r"[^<}]*")}
_ESCAPES = (
    regex.compile(r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[0-9a-fA-F]{4}"),  # a surrogate pair is one character
    regex.compile(r"""\\u[0-9a-fA-F]{4}|\\["'\\/bfnrt]"""),
)
_BARE_KEY = regex.compile(r"""[^,:={}\[\]()<>"'\n]*""")
_BARE_VALUE = regex.compile(r"""[^,{}\[\]()<>"'\n]*""")
_UP_TO_A_TAG = regex.compile(r"[^<]*")
_COLON, _COMMA = any_of(":", "="), any_of(",")
_CLOSERS = {"{": any_of("}"), "[": any_of("]"), "(": any_of(")")}
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_TYPE_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def read_arguments(cursor: Cursor, call: CallWriter) -> Parsing[None]:
    """Reads a call's arguments: an object, keyword arguments in parentheses, or a string that holds an object."""
    if (yield from cursor.sees(_QUOTES)):
        return add_arguments(call, (yield from read_whole(cursor)))
    if (bracket := (yield from cursor.peek())) not in ("{", "("):
        raise MalformedError
    cursor.at += 1
    is_first = True
    while (yield from has_member(cursor, bracket, is_first)):
        is_first, is_gemma_style = False, bracket == "{" and not (yield from cursor.sees(_QUOTES))
        key = yield from read_key(cursor)
        allowed, quote = call.types(key), (yield from cursor.sees(_QUOTES))
        if call.needs_whole_value(key) or (quote and allowed and "string" not in allowed):
            call.add(key, coerced((yield from read_whole(cursor)), allowed))
            continue
        call.write_key(key)
        if is_gemma_style and "string" in allowed and not quote and (yield from cursor.peek()) not in "[{":
            call.write_value((yield from _read_unquoted_string(cursor)))
        else:
            yield from read_value(cursor, call)


def add_arguments(call: CallWriter, arguments: Any) -> None:
    """Adds arguments that have been read whole: an object, a string that holds one, or null."""
    if isinstance(arguments, str):
        arguments = loads(arguments) if arguments.strip() else None
    if not isinstance(arguments, dict | None):
        raise MalformedError
    for key, value in (arguments or {}).items():
        call.add(key, coerced(value, call.types(key)))


def has_member(cursor: Cursor, bracket: str, is_first: bool) -> Parsing[bool]:
    """Moves to the next member of an object or array, or else past the closing bracket."""
    is_separated = is_first or (yield from cursor.take_after_blanks(_COMMA))
    if (yield from cursor.take_after_blanks(_CLOSERS[bracket])):
        return False
    if not is_separated:
        raise MalformedError
    yield from cursor.take_blanks()
    return True


def read_key(cursor: Cursor) -> Parsing[str]:
    """Moves past a key and its colon, to the value."""
    if (yield from cursor.sees(_QUOTES)):
        key = yield from read_whole(cursor)
    elif not (key := (yield from cursor.take_run(_BARE_KEY)).strip()):
        raise MalformedError
    if not (yield from cursor.take_after_blanks(_COLON)):
        raise MalformedError
    yield from cursor.take_blanks()
    return key


def read_whole(cursor: Cursor) -> Parsing[Any]:
    """Reads one value and returns it, without streaming it."""
    yield from read_value(cursor, whole := JsonWriter())
    return whole.value()


def read_value(cursor: Cursor, out: JsonWriter, depth: int = 0) -> Parsing[None]:
    """Reads one value, and writes it to `out` as it arrives."""
    if quote := (yield from cursor.take(_QUOTES)):
        out.write('"')
        if quote[0] == GEMMA_QUOTE:
            yield from _read_gemma_string(cursor, out.write_characters, may_end_call=depth == 0)
        else:
            yield from _read_escaped_string(cursor, out.write_characters, quote[0])
        out.write('"')
    elif (bracket := (yield from cursor.peek())) in ("{", "["):
        if depth == MAX_DEPTH:
            raise MalformedError
        cursor.at += 1
        out.write(bracket)
        is_first = True
        while (yield from has_member(cursor, bracket, is_first)):
            out.write("" if is_first else ", ")
            if bracket == "{":
                out.write_value((yield from read_key(cursor)))
                out.write(": ")
            yield from read_value(cursor, out, depth + 1)
            is_first = False
        out.write("}" if bracket == "{" else "]")
    else:
        word = yield from cursor.take_run(_BARE_VALUE)
        yield from cursor.peek()  # which raises if the token limit may have taken a number's last digits
        out.write_value(_scalar(word))


def loads(text: str) -> Any:
    """Parses a complete text, with the same leniency."""
    cursor, whole = Cursor(), JsonWriter()
    cursor.text, cursor.has_ended = text.strip(), True
    next(read_value(cursor, whole), None)
    if cursor.at < len(cursor.text):
        raise MalformedError
    return whole.value()


def fits(value: Any, allowed: list[Any]) -> bool:
    """Whether the value has one of these JSON types. An empty list allows any."""
    name = _TYPE_NAMES.get(type(value), "string")
    is_whole = name == "integer" or (name == "number" and value.is_integer())
    return not allowed or name in allowed or (is_whole and ("integer" in allowed or "number" in allowed))


def could_be(text: str, allowed: list[Any]) -> bool:
    """Whether raw text could be a value of one of these types. Of an array or object, only the bracket is checked."""
    return {"[": "array", "{": "object"}.get(text.lstrip()[:1], "") in allowed or fits(coerced(text, allowed), allowed)


def coerced(value: Any, allowed: list[Any]) -> Any:
    """Parses a string where the schema wants another type. A value that still does not fit is left for the tool."""
    if isinstance(value, str) and not fits(value, allowed):
        with suppress(MalformedError):
            return unquoted if fits(unquoted := loads(value), allowed) else value
    return value


def _scalar(word: str) -> Any:
    try:
        return _WORDS[known] if (known := word.strip().lower()) in _WORDS else from_json(word, allow_inf_nan=False)
    except ValueError as error:
        raise MalformedError from error


def _read_escaped_string(cursor: Cursor, write: Callable[[str], None], quote: str) -> Parsing[None]:
    r"""Reads a string after its opening quote. A backslash that escapes nothing, as in `\d`, stands for itself.

    A string that also has a real escape, such as `\n`, is ambiguous, since that backslash could be literal too.
    """
    has_escapes = has_backslashes = False
    while True:
        yield from cursor.take_run(_CHARACTERS[quote], write)
        if not (character := (yield from cursor.peek())):
            raise MalformedError
        if escape := (yield from cursor.take(*_ESCAPES)):
            write("'" if escape[0] == "\\'" else _scalar(f'"{escape[0]}"'))
            has_escapes |= escape[0][1] not in "'\""
        else:
            cursor.at += 1
            if character == quote:
                return
            write(character)
            has_backslashes = True
        if has_escapes and has_backslashes:
            raise MalformedError


def _read_gemma_string(cursor: Cursor, write: Callable[[str], None], may_end_call: bool) -> Parsing[None]:
    """Reads a raw string after Gemma's quote. Either quote may be doubled, and a call's last quote may be missing."""
    start = cursor.at
    if (yield from cursor.take(_GEMMA_QUOTE)) and (yield from cursor.sees(_AFTER_STRING)):
        return
    while True:
        yield from cursor.take_run(_CHARACTERS[GEMMA_QUOTE], write)
        end = cursor.at
        if (yield from cursor.take(_GEMMA_QUOTE)):
            # After `b:`, two quotes are more likely an empty string that follows one whose closing quote is missing.
            if not cursor.text[start:end].rstrip().endswith((":", ",", "[")):
                yield from cursor.take(_GEMMA_QUOTE)
            return
        if may_end_call and (yield from cursor.take(_GEMMA_CALL_END)):
            yield from cursor.take_blanks()
            is_last, cursor.at = not (yield from cursor.peek()), end
            if is_last and not (
                _NEXT_KEY.search(cursor.text, start, end) or _OTHER_QUOTE.search(cursor.text[end - 3 : end])
            ):
                return
        if not (character := (yield from cursor.peek())):
            raise MalformedError
        cursor.at += 1
        write(character)


def _read_unquoted_string(cursor: Cursor) -> Parsing[str | None]:
    """Reads a string for which Gemma has left out the first quote, or both quotes if the string is short."""
    start, text = cursor.at, (yield from cursor.take_run(_UP_TO_A_TAG))
    # In `a:x,b:y<|"|>` the quote could close either string, so that fails below.
    if not _NEXT_KEY.search(text) and (yield from cursor.take(_GEMMA_QUOTE)):
        return text
    cursor.at = start
    word = (yield from cursor.take_run(_BARE_VALUE)).strip()
    if not word or (yield from cursor.peek()) not in (",", "}") or (yield from _has_unopened_quote(cursor)):
        raise MalformedError
    return None if word in ("null", "None") else word


def _has_unopened_quote(cursor: Cursor) -> Parsing[bool]:
    """Whether the next quote closes a string, which may then have begun before the cursor."""
    start, text = cursor.at, (yield from cursor.take_run(_UP_TO_A_TAG))
    is_quote, cursor.at = (yield from cursor.sees(_GEMMA_QUOTE)), start
    return bool(is_quote) and not text.rstrip().endswith((":", "[", ","))
