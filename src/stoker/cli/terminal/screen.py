"""Prints answers to standard output, and everything else to standard error.

A pipe or a file gets the model's text exactly. A terminal gets Markdown, and no character that could control it.
"""

import re
import shutil
import sys
import textwrap
from typing import TextIO

import typer

from stoker.chat.parsing.events import Reasoning, Text
from stoker.cli.terminal.markdown import MarkdownStream

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the newline
_PICTURES = 0x2400  # Unicode's pictures of the first 32 control characters, such as ␛


class Screen:
    """Prints one answer with its reasoning dimmed, and keeps the text of both."""

    def __init__(self) -> None:
        self.text = self.reasoning = ""
        self._markdown: MarkdownStream | None = None
        self._is_reasoning = self._has_open_line = False

    def show(self, event: Reasoning | Text) -> None:
        if isinstance(event, Reasoning):
            self._end_markdown()
            self.reasoning, self._is_reasoning = self.reasoning + event.text, True
            typer.secho(_printable(event.text, sys.stderr), err=True, dim=True, nl=False)
            return
        self._end_reasoning()
        self.text += event.text
        if sys.stdout.isatty():
            self._markdown = self._markdown or MarkdownStream()
            self._markdown.add(_printable(event.text, sys.stdout))
        else:
            print(event.text, end="", flush=True)
            self._has_open_line = True

    def close(self) -> None:
        self._end_reasoning()
        self._end_markdown()
        if self._has_open_line:
            print(flush=True)

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            note("\n")

    def _end_markdown(self) -> None:
        if markdown := self._markdown:
            self._markdown = None
            markdown.close()


def note(text: str) -> None:
    if sys.stderr.isatty():
        width = shutil.get_terminal_size().columns
        text = "\n".join(textwrap.fill(line, width, break_on_hyphens=False) for line in text.split("\n"))
    typer.secho(_printable(text, sys.stderr), err=True, dim=True)


def _printable(text: str, stream: TextIO) -> str:
    """For a terminal, drops carriage returns, as in Windows line ends, and makes other control characters visible."""
    if not stream.isatty():
        return text
    return _CONTROL.sub(lambda found: chr(_PICTURES + ord(found[0])) if found[0] < " " else "�", text.replace("\r", ""))
