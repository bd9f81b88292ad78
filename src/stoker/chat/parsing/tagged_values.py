"""Reads arguments that are written between tags, as in `<parameter=path>a.txt</parameter>`.

A string is written as raw text and anything else as JSON, so the tool's schema says how to read each value.
"""

from contextlib import suppress
from typing import Any

import regex
from pydantic_core import from_json

from stoker.chat.parsing import json_values
from stoker.chat.parsing.cursor import Cursor, MalformedError, Match, Parsing, any_of
from stoker.chat.parsing.syntax import BLANKS, SENTENCE_MARKS, CallSyntax, ParameterTags
from stoker.chat.parsing.value_ends import ValueEnds, name_of
from stoker.chat.parsing.writer import CallWriter, JsonWriter

_TRIAL_CHARACTERS = 1024  # an array or object that turns out malformed within these is passed on as a string
_CHARACTERS = regex.compile(r"[^<\n]*")
_NEWLINE = any_of("\n")
_JSON_STARTS = {
    kind: regex.compile(f"{BLANKS}(?:{start})")
    for kind, start in {"array": r"\[", "object": r"\{", "null": "null|None", "": r'["\d-]|[tT]rue|[fF]alse'}.items()
}
_LONGEST_TAG = 80
_LAST_TAG = regex.compile(r"(?:<[^<>\n]*>*|/[^<>\s]*>)\s*\Z")
_TAG_PARTS = "para", "meter", "arg_", "_value", "DSML", "function", "invoke", "tool_call"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as some templates wrote them in training


class TaggedValues:
    """Reads the tagged arguments of one answer's calls."""

    def __init__(self, cursor: Cursor, syntax: CallSyntax, tags: ParameterTags) -> None:
        self._cursor, self._syntax, self._tags = cursor, syntax, tags
        self._ends = ValueEnds(cursor, syntax, tags)
        self.sees_key = self._ends.sees_key
        # The text after a stray closing tag in each of this call's strings. It may be a value whose key tag is missing.
        self._keyless: list[str] = []

    def read_arguments(self, call: CallWriter) -> Parsing[None]:
        """Reads all of a call's arguments, and stops before its closing tags."""
        self._keyless = []
        while key := (yield from self.sees_key(call)):
            self._cursor.at = key.end()
            yield from self._read_argument(call, key)
        for name in call.declared.keys() - call.keys.keys():
            if any(name in text[:_LONGEST_TAG] or _may_end_in(text, call.types(name)) for text in self._keyless):
                raise MalformedError

    def _read_argument(self, call: CallWriter, key: Match) -> Parsing[None]:
        name, last_tag = name_of(key), key[0][key[0].rfind("<") :]
        repeated = regex.compile(rf"\n?{regex.escape(last_tag)}" + r"(?=[\n<])" * self._tags.pads_values)
        while (yield from self._cursor.take(repeated)):
            call.has_slips = True
        says_string = {"true": True, "false": False}.get(str(key.groupdict().get("string")).lower())
        allowed = [kind for kind in call.types(name) if kind != "string" or says_string is not False]
        if call.needs_whole_value(name):
            return call.add(name, (yield from self._read_whole(call, allowed, says_string)))
        call.write_key(name)
        if (yield from self._is_string(allowed, says_string)):
            yield from self._read_string(call, call)
        elif not allowed or "string" in allowed or not (yield from self._try_json(call)):
            call.write_value((yield from self._read_whole(call, allowed, says_string)))

    def _is_string(self, allowed: list[Any], says_string: bool | None) -> Parsing[bool]:
        """Whether the schema and the start of the value already show that the value is a string."""
        if says_string is False or (allowed and "string" not in allowed):
            return False
        rivals = [start for kind, start in _JSON_STARTS.items() if not allowed or kind in allowed]
        return says_string or not (yield from self._cursor.sees(*rivals))

    def _try_json(self, call: CallWriter) -> Parsing[bool]:
        """Tries to stream the value as an array or an object, since one may hold a whole file. Returns its success."""
        cursor, start = self._cursor, self._cursor.at
        if not (yield from cursor.sees(_JSON_STARTS["array"], _JSON_STARTS["object"])):
            return False
        mark = call.begin_trial(_TRIAL_CHARACTERS)
        with suppress(MalformedError):
            yield from cursor.take_blanks()
            yield from json_values.read_value(cursor, call)
            is_over = (yield from cursor.take_tags(self._tags.end)) or (yield from self.sees_key(call))
            end = cursor.at
            if is_over or (yield from cursor.take_tags(self._syntax.closers)):
                cursor.at = end
                call.keep_trial()
                return True
        call.undo_trial(mark)
        cursor.at = start
        return False

    def _read_whole(self, call: CallWriter, allowed: list[Any], says_string: bool | None) -> Parsing[Any]:
        """Reads a value and converts it to an allowed type. One that fits none stays text, for the tool to refuse."""
        yield from self._read_string(call, whole := JsonWriter())
        text = whole.value()
        if allowed and "string" not in allowed and self._tags.end.search(text):
            raise MalformedError  # a damaged tag has joined the value to what follows
        with suppress(ValueError):
            value = from_json(_PYTHON_WORDS.get(text.strip(), text), allow_inf_nan=False)
            is_container = isinstance(value, list | dict | None) and json_values.fits(value, allowed)
            if not says_string and ("string" not in allowed or is_container):
                return json_values.coerced(value, allowed)
        return json_values.coerced(text, allowed)

    def _read_string(self, call: CallWriter, out: JsonWriter) -> Parsing[None]:
        """Reads a raw string, and moves past its closing tag or to where that tag should have been."""
        cursor, tags = self._cursor, self._tags
        is_padded = tags.pads_values and bool((yield from cursor.take(_NEWLINE)))
        needs_line = is_padded if tags.pads_values else tags.starts_line
        start = cursor.at
        stray_end = 0  # the offset after the last closing tag that stood in place and yet did not end the value
        open_tags = 0  # the number of opening tags that the value has quoted and not yet closed
        newline = ""  # held back, since it may be the template's padding
        out.write('"')
        while True:
            at, character = cursor.at, (yield from cursor.peek())
            if not character:
                raise MalformedError
            if character != "<":
                out.write_characters(newline)
                if not (newline := "\n" if (yield from cursor.take(_NEWLINE)) else ""):
                    yield from cursor.take_run(_CHARACTERS, out.write_characters)
                continue
            is_in_place = not open_tags and (not is_padded or cursor.previous == "\n")
            if end := (yield from cursor.take(tags.end)):
                if is_in_place and (yield from cursor.take_tags(tags.end)):
                    call.has_slips = True  # the tag is doubled. With a line between, it may end an empty value
                    self._keyless += [""] * (cursor.text.count("\n", at, cursor.at) > is_padded)
                if (yield from self._ends.closes_value(call, open_tags > 0, is_in_place)):
                    out.write_characters("" if tags.pads_values else newline)
                    break
                cursor.at, open_tags, call.has_slips = end.end(), max(open_tags - 1, 0), True
                if is_in_place and (yield from cursor.peek()) == ("\n" if tags.starts_line else "<"):
                    stray_end = cursor.at
            elif (yield from self._ends.lacks_end(call, needs_line)):
                text = cursor.text[start:at]
                if stray_end or _ends_in_misspelt_tag(text, call) or (out is call and is_padded and _has_gap(text)):
                    raise MalformedError
                out.write_characters("" if tags.starts_line else newline)
                call.has_slips = True
                break
            elif head_end := (yield from self._end_of_head(call)):
                if call.is_enclosed or cursor.previous not in SENTENCE_MARKS:
                    out.write_characters(newline)
                    newline = ""
                    yield from self._copy_quoted_call(out)
                    continue
                cursor.at = head_end  # a sentence may quote only the start of a call
            else:
                open_tags += bool((yield from cursor.sees(tags.start)))
                cursor.at += 1
            out.write_characters(newline + cursor.text[at : cursor.at])
            newline = ""
        out.write('"')
        self._keyless += [cursor.text[stray_end:at]] if stray_end else []

    def _end_of_head(self, call: CallWriter) -> Parsing[int]:
        """If another call starts at the cursor, returns the offset at which its name ends. Otherwise returns 0."""
        cursor, syntax, start = self._cursor, self._syntax, self._cursor.at
        yield from cursor.take(syntax.openers)
        head, end = (yield from cursor.take_after_blanks(*syntax.heads)), cursor.at
        is_call = head and ((yield from self.sees_key(call)) or (yield from cursor.take_after_blanks(syntax.closers)))
        cursor.at = start
        return end if is_call else 0

    def _copy_quoted_call(self, out: JsonWriter) -> Parsing[None]:
        """Copies a call that a value quotes. No tag has a meaning until that call has ended."""
        cursor = self._cursor
        while not (closer := (yield from cursor.sees(self._syntax.closers))):
            if not (character := (yield from cursor.peek())):
                raise MalformedError
            cursor.at += 1
            out.write_characters(character)
            yield from cursor.take_run(_CHARACTERS, out.write_characters)
        yield from cursor.take_tags(self._syntax.closers)
        out.write_characters(cursor.text[closer.start() : cursor.at])


def _may_end_in(text: str, allowed: list[Any]) -> bool:
    """Whether the text is a value of one of these types, perhaps after a line with the remains of a tag."""
    return json_values.could_be(text, allowed) or json_values.could_be(text.strip().partition("\n")[2], allowed)


def _has_gap(text: str) -> bool:
    """Whether a blank line may be where the missing tag stood. A text of several lines may end in one newline."""
    return text.endswith("\n\n\n") or (text.endswith("\n\n") and text.count("\n") == 2)


def _ends_in_misspelt_tag(text: str, call: CallWriter) -> bool:
    """Whether a value with no closing tag ends in what may be one, such as `</parameter1>` or `</path>`."""
    tag = _LAST_TAG.search(text[-_LONGEST_TAG:])
    return bool(tag and any(word in tag[0] for word in (*_TAG_PARTS, call.name, *call.keys)))
