"""Shows Markdown in a terminal while it is still being written.

A terminal cannot redraw what has scrolled away. So a block, such as a paragraph or a list's item, is printed for good
only once the next has begun. Until then its last lines are shown in a live area, which is never taller than the screen.
"""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import dropwhile, pairwise
from typing import ClassVar

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, Markdown, TableElement
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text
from rich.theme import Theme

# As on the server's page, HTML, links, images, line breaks and indentation stay as the model wrote them. Rich's own
# parser would drop the <int> of List<int>, and would hide a link's address in an escape sequence.
_PARSER = MarkdownIt("js-default").disable(["link", "image", "autolink", "reference", "newline"])
_MAX_NESTING = 16  # in the parser's levels, of which a list takes two. Deeper text would be left no columns
_RULE_COLUMNS = 24
_FRAME_SECONDS = 0.05
_DRAWING_SHARE = 0.05  # of the time. Drawing holds the GIL, which a local engine needs for every step


class MarkdownStream:
    """Writes to standard output. The text that it is given must be free of control characters."""

    def __init__(self) -> None:
        theme = Theme({"markdown.code": "cyan"})  # rich's has a black background
        self._console = Console(theme=theme, markup=False, emoji=False, highlight=False)
        self._unprinted = ""
        self._follows_a_block = False  # so the next one gets a blank line, unless both are items of a tight list
        self._next_frame = 0.0
        self._cleanup = ExitStack()
        stderr = sys.stderr
        self._live = self._cleanup.enter_context(
            Live(console=self._console, auto_refresh=False, transient=True, redirect_stderr=stderr.isatty())
        )
        # The live area would erase the log's lines, unless they go through its stand-in for standard error.
        for handler in logging.getLogger("stoker").handlers:
            if isinstance(handler, logging.StreamHandler) and handler.stream is stderr:
                handler.setStream(sys.stderr)
                self._cleanup.callback(handler.setStream, stderr)

    def add(self, text: str) -> None:
        self._unprinted += text
        if (start := time.monotonic()) >= self._next_frame:
            spent = time.thread_time()
            self._print_finished_blocks()
            self._draw_unfinished_block()
            self._next_frame = start + max(_FRAME_SECONDS, (time.thread_time() - spent) / _DRAWING_SHARE)

    def close(self) -> None:
        with self._cleanup:
            self._unprinted += "\n"
            self._print_finished_blocks()
            self._print(self._unprinted)

    def _print_finished_blocks(self) -> None:
        lines = self._unprinted.split("\n")
        # Only whole lines count, since what a line starts may still change: "#" can become "#1".
        tokens = _PARSER.parse("\n".join(lines[:-1]))
        blocks = (each for each in tokens if each.level == 0 or (each.level == 1 and each.type == "list_item_open"))
        starts = {block.map[0]: block.type for block in blocks if block.map}
        for start, end in pairwise(starts):
            self._unprinted = "\n".join(lines[end:])
            self._print("\n".join(lines[start:end]))
            is_tight = starts[start] == starts[end] == "list_item_open" and bool(lines[end - 1].strip())
            self._follows_a_block = not is_tight

    def _print(self, source: str) -> None:
        self._live.update(Text())
        if lines := self._lines(source):
            self._live.refresh()
            self._console.print(Text("\n").join(lines), soft_wrap=True)  # a copy of long code then has no breaks in it

    def _draw_unfinished_block(self) -> None:
        width, height = self._console.size
        lines = self._lines(self._unprinted, last=height)[-height:]
        rows = [row for line in lines for row in line.wrap(self._console, width, tab_size=8)]
        self._live.update(Text("\n").join(rows[-max(1, height - 2) :]), refresh=True)

    def _lines(self, source: str, last: int = 0) -> list[Text]:
        """Renders a block. With `last`, only that many lines at the end of its code are needed."""
        tokens = _PARSER.parse(source)
        if any(token.level > _MAX_NESTING for token in tokens):
            lines = list(Text(source.rstrip()).split())
        elif [token.type for token in tokens] == ["fence"]:
            code = "\n".join(tokens[0].content.split("\n")[-last:])
            lines = _code_lines(code, tokens[0].info.strip().partition(" ")[0])
        else:
            markdown = _Markdown("")
            markdown.parsed = tokens
            rendered = self._console.render_lines(markdown, pad=False)
            lines = _trimmed([Text.assemble(*((part.text, part.style or "") for part in line)) for line in rendered])
        return [Text(), *lines] if lines and self._follows_a_block else lines


def _trimmed(lines: list[Text]) -> list[Text]:
    """Drops the spaces with which rich fills each line, and its blank lines around a block."""
    for line in lines:
        line.rstrip()
    for _ in range(2):
        lines = list(dropwhile(lambda line: not line, reversed(lines)))
    return lines


def _code_lines(code: str, language: str) -> list[Text]:
    """Returns highlighted code between two rules. It has no margin or background, which would be copied with it."""
    # This theme has none of the bright colours, so it can be read on any background.
    highlighted = Syntax("", language or "text", theme="ansi_light").highlight(code.rstrip("\n"))
    title = f"── {language} " if language else ""
    return [Text(title.ljust(_RULE_COLUMNS, "─"), "dim"), *highlighted.split(), Text("─" * _RULE_COLUMNS, "dim")]


class _Code(CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield from _code_lines(self.text.plain, "" if self.lexer_name == "text" else self.lexer_name)


class _Table(TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Table]:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            for column in table.columns:
                column.overflow = "fold"  # rich would cut a long word, such as a path, short
            yield table


class _Markdown(Markdown):
    elements: ClassVar = Markdown.elements | {"fence": _Code, "code_block": _Code, "table_open": _Table}
