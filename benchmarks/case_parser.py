"""The command line of a benchmark that has named cases."""

import argparse
from collections.abc import Mapping
from pathlib import Path


class CaseParser(argparse.ArgumentParser):
    def __init__(self, description: str | None, cases: Mapping[str, tuple[int, str]], *folders: str) -> None:
        """`cases` has each one's seconds and summary. The `folders` are the arguments before the cases."""
        width = max(map(len, cases)) + 2
        listing = "\n".join(f"  {name:{width}}{text}" for name, (_, text) in cases.items())
        super().__init__(
            description=description, epilog=f"cases:\n{listing}", formatter_class=argparse.RawDescriptionHelpFormatter
        )
        self._cases = cases
        for name in folders:
            self.add_argument(name, type=Path)
        self.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
        self.add_argument("--device", default="auto")
        self.add_argument("--patience", type=float, default=1.0, help="multiplies each case's time limit")
        self.add_argument("--shrink", type=int, default=1, help="divides the numbers of tokens, to try the script out")

    def parse(self) -> argparse.Namespace:
        arguments = self.parse_intermixed_args()
        if unknown := [name for name in arguments.cases if name not in self._cases]:
            self.error(f"there is no case {unknown[0]!r}; choose from {', '.join(self._cases)}")
        return arguments
