"""Helpers that several benchmarks share."""

import argparse
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

Figures = dict[str, Any]  # printed as one line of JSON


def case_parser(description: str | None, summaries: Mapping[str, str], *folders: str) -> argparse.ArgumentParser:
    """Returns the parser of a benchmark that takes some `folders`, and then the names of the cases to run."""
    listing = "\n".join(f"  {name:14}{summary}" for name, summary in summaries.items())
    parser = argparse.ArgumentParser(
        description=description, epilog=f"cases:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in folders:
        parser.add_argument(name, type=Path)
    parser.add_argument("cases", nargs="+", choices=summaries, metavar="CASE")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=positive, help="the most CPU threads to use")
    parser.add_argument("--shrink", type=positive, default=1, help="divides the token counts, to try a case out")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def print_case(name: str, lines: Iterable[Figures]) -> None:
    for figures in lines:
        print(json.dumps({"case": name, **figures}), flush=True)


@contextmanager
def empty_folder_as(variable: str) -> Iterator[Path]:
    """Points an environment variable at a temporary folder, so that nothing from an earlier run is found there."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        patch.dict(os.environ, {variable: folder}),
    ):
        yield Path(folder)


def drop_from_file_cache(paths: Iterable[Path]) -> None:
    """Makes the next read of these files go to the disk."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())  # the system keeps pages that it has not written yet
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
