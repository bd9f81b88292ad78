"""A clone made without git-lfs has a few lines of text in place of each large file."""

from pathlib import Path

from stoker.errors import StokerError

_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path) -> None:
    """For a file that could not be parsed, since a parser's own complaint would not lead to this cause."""
    if path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(_POINTER):
        raise StokerError(f"{path} is a git-lfs pointer, not the file itself. Run `git lfs pull` there.") from None
