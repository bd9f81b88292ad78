"""Reads gpt-oss's answers: a run of messages, each a header with a channel and perhaps a recipient, and a body."""

from dataclasses import dataclass
from math import inf

import regex

from stoker.chat.parsing.calls import CallReader, FinishedCall
from stoker.chat.parsing.cursor import CutShortError, MalformedError, Parsing, any_of
from stoker.chat.parsing.events import Reasoning, Text
from stoker.chat.parsing.parser import Parser, ParserConfig
from stoker.chat.parsing.syntax import BLANKS, NAME, NOTHING, CallSyntax

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"

_ENDS, _MESSAGE = any_of(END, CALL, RETURN), any_of(MESSAGE)
_MARKER = any_of(START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)
_CHANNELS = "(?P<channel>analysis|commentary|final)"
_UNMARKED_START = regex.compile(rf"{BLANKS}(?:to=|(?:assistant|{_CHANNELS}){BLANKS}(?:<\||to=))")
_HEADER_PARTS = [  # which may come in any order
    regex.compile(BLANKS + part)
    for part in (
        r"<\|start\|>assistant",
        rf"<\|channel\|>{BLANKS}{_CHANNELS}",
        rf"{_CHANNELS}(?={BLANKS}(?:<\||to=))",
        r"<\|(?:start|channel|constrain)\|>",
        rf"to=(?P<recipient>{NAME})(?=[\s<{{])",
        rf"json(?={BLANKS}\{{)",
        r"assistant(?=\s?(?:<\||to=))",
    )
]
# Stray words between the parts of a header.
_NOISE = regex.compile(BLANKS + r"[^<{\s][^<{\n]{0,80}?(?=<\|(?:message|channel|constrain)\|>|to=)")
_ARGUMENTS = regex.compile(rf"""{BLANKS}(?:[{{"'`<]|json)""")
_RAW = regex.compile(r"[^<]*")
# A call has no closers, since the end marker is read as the start of the next header.
SYNTAX = CallSyntax(openers=_MARKER, closers=NOTHING, last_closer=END)


@dataclass
class _Header:
    follows_end: bool  # the previous message was closed, or this is the first
    channel: str = ""
    recipient: str = ""
    has_parts: bool = False
    has_body: bool = False  # the header ended with the message marker


class HarmonyParser(Parser):
    def __init__(self, config: ParserConfig) -> None:
        super().__init__(config, None, SYNTAX)
        self._channel = "final" if config.is_continued else ""
        self._expects_header = not config.is_continued

    def _read_markup(self) -> Parsing[bool]:
        """Reads a header, and the call that follows it if it names a recipient. A quoted header stays prose."""
        cursor, collector, start = self._cursor, self._collector, self._cursor.at
        is_expected, self._expects_header = self._expects_header, False
        if not (yield from cursor.sees(_MARKER, *[_UNMARKED_START] * is_expected)):
            return False
        is_in_sentence = self._is_in_sentence()
        is_in_code = cursor.previous == "`" or (self._channel == "final" and collector.is_in_code)
        header = yield from self._read_header(is_expected)
        is_last = cursor.at == len(cursor.text) and cursor.has_ended
        is_real = header.follows_end and (is_last or (header.has_body and not (is_in_code and collector.kind is Text)))
        is_real |= (
            collector.kind is Reasoning and header.channel == "final" and cursor.text.startswith(f" {START}", start - 1)
        )
        is_lone = collector.kind is Text and not (header.has_parts or header.has_body or is_expected)
        is_quoted = (is_in_sentence or is_in_code or is_lone) and not is_real
        if header.recipient and self._calls:
            self._certain_after = inf if is_quoted or not header.follows_end else 0
            if not self._certain_after:
                collector.switch(Reasoning if header.channel == "analysis" else Text, trims=False)
            markup = cursor.text[start : cursor.at]
            if read := (yield from self._attempt_call(self._read_call(self._calls, header), markup)):
                self._expects_header = isinstance(read, FinishedCall)
                return True
        if is_quoted or (header.recipient and not header.follows_end):
            collector.write(cursor.text[start : cursor.at])
        elif header.channel or header.follows_end:
            self._channel = header.channel
            collector.switch(Reasoning if header.channel == "analysis" else Text, trims=False)
        return True

    def _read_header(self, is_expected: bool) -> Parsing[_Header]:
        cursor = self._cursor
        header = _Header(follows_end=is_expected)
        try:
            header.follows_end |= bool((yield from cursor.take_tags(_ENDS)))
            while part := (yield from cursor.take(*_HEADER_PARTS, *[_NOISE] * header.has_parts)):
                header.has_parts = True
                found = part.groupdict()
                header.channel = found.get("channel") or header.channel
                if (recipient := found.get("recipient")) and not recipient.startswith("assistant"):
                    header.recipient = recipient
            if (yield from cursor.take_after_blanks(_MESSAGE)):
                header.has_body = True
                yield from cursor.take(_MESSAGE)  # the marker may be doubled
        except CutShortError:
            cursor.at = len(cursor.text)
        return header

    def _read_call(self, calls: CallReader, header: _Header) -> Parsing[FinishedCall]:
        """Reads a call's body. If the header lacks a marker, the tool's name has run into the word that follows it."""
        word, cursor = header.recipient.removeprefix("functions."), self._cursor
        name = calls.declared_name(word) or calls.declared_name(regex.sub("(?:commentary|json)$", "", word)) or word
        call = self._begin(name, True)
        if not (yield from cursor.peek()) or (yield from cursor.sees(_ENDS)):
            if not header.has_body:
                raise MalformedError
            call.has_slips = True
            call.check()
            return FinishedCall(call, is_closed=True)
        if (yield from cursor.sees(_ARGUMENTS)) or [*call.declared] != ["input"]:
            return (yield from calls.read_arguments(call))
        # A custom tool takes one string, such as a patch, and often gets it with no JSON around it.
        call.write_key(*call.declared)
        call.write('"')
        while (yield from cursor.peek()) and not (yield from cursor.sees(_ENDS)):
            if (yield from cursor.sees(_MARKER)):
                raise MalformedError
            call.write_characters(cursor.text[cursor.at])
            cursor.at += 1
            yield from cursor.take_run(_RAW, call.write_characters)
        call.write('"')
        return FinishedCall(call, is_closed=True)
