"""Finds the commands in the README and in docs/, and splits them as a shell would. It runs none of them."""

import re
import shlex
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_ASSIGNMENT = re.compile(r"([A-Z_][A-Z_0-9]*)=(.*)", re.DOTALL)
_PROMPTED = re.compile(r"^(?:\$ |ExecStart=)(.*)", re.MULTILINE)  # in a transcript, and in a systemd unit
_SEPARATORS = {"\n", ";", "|", "&", "&&", "||"}


@dataclass(frozen=True)
class Command:
    program: str  # without its folder
    arguments: list[str]
    has_input: bool  # from a file or a pipe

    def __str__(self):
        return shlex.join([self.program, *self.arguments])


def blocks(page, *languages):
    return [text for language, text in _FENCE.findall(page.read_text()) if language in languages]


def prose(page):
    return _FENCE.sub("", page.read_text())


def inline_code(page):
    """Returns the text in backticks within the page's sentences and tables."""
    return [" ".join(code.split()) for code in re.findall(r"`([^`]+)`", prose(page))]


def llama_server_flags():
    """Returns the flags in the first column of the table that maps llama-server's to ours."""
    table = (ROOT / "docs/switching.md").read_text().partition("| llama-server |")[2].partition("\n\n")[0]
    return set(re.findall(r"`(-[\w-]+)`", " ".join(row.split("|")[1] for row in table.splitlines()[1:])))


def commands(page):
    """Yields the commands in the page's code blocks. A variable that the page has not set expands to its own name."""
    variables = {}
    for language, text in _FENCE.findall(page.read_text()):
        text = text.replace("\\\n", " ")
        script = text if language in ("sh", "bash", "shell") else "\n".join(_PROMPTED.findall(text))
        yield from split(script, variables)


def split(script, variables):
    script = re.sub(r"(^|\s)# .*|\[[A-Z-][^\]\n\"]*\]", "", script)  # comments, and [OPTIONAL ...]
    lexer = shlex.shlex(script, posix=True, punctuation_chars="\n;|&<>")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    is_piped = False
    for is_separator, group in groupby(lexer, lambda word: not word.strip() or word.strip() in _SEPARATORS):
        words = [re.sub(r"\$\{?(\w+)\}?", lambda name: variables.get(name[1], name[1]), word) for word in group]
        if is_separator:
            is_piped = words[-1].strip() == "|"
            continue
        while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
            variables[assignment[1]] = assignment[2]
            del words[0]
        end = next((index for index, word in enumerate(words) if word in ("<", ">", ">>")), len(words))
        if end:
            yield Command(Path(words[0]).name, words[1:end], is_piped or "<" in words)
