"""Recognises the few lines of text that a clone made without git-lfs has in place of each large file."""

from pathlib import Path

from stoker.errors import StokerError

_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path) -> None:
    """Raises if the file is such a pointer. Call it when parsing fails, whose own error would hide this cause."""
    if path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(_POINTER):
        raise StokerError(f"{path} is a git-lfs pointer, not the file itself. Run `git lfs pull` there.") from None
