"""Makes the entries of LMCache's file back end private. LMCache itself would create them as the umask allows."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

KEY_PREFIX = "stoker-"  # of our keys, and so of their files' names


class PrivateFiles:
    def __init__(self, connector: Any) -> None:
        """`connector` is LMCache's FSConnector."""
        self._connector = connector
        self._has_written = False

    @contextmanager
    def writing(self, key: Any) -> Iterator[None]:
        """Wraps a put. LMCache writes a draft and renames it, so a private draft made beforehand keeps its mode."""
        path, draft = self._connector._get_file_and_tmp_path(key)
        if not self._has_written:
            self._has_written = True
            for folder in self._connector.base_paths:
                self._protect(folder)
        draft.touch(0o600)
        yield
        with suppress(FileNotFoundError):
            path.chmod(0o600)  # another server may have taken that draft, so that LMCache made a new one

    def _protect(self, folder: Path) -> None:
        """Makes the existing entries private, and the folder too unless it holds anything else."""
        is_shared, drafts = False, self._connector.relative_tmp_dir
        for entry in os.scandir(folder):
            if entry.name.startswith(KEY_PREFIX) and entry.is_file(follow_symlinks=False):
                with suppress(FileNotFoundError, PermissionError):
                    Path(entry.path).chmod(0o600)
            elif Path(entry.name) != drafts:
                is_shared = True
        if not is_shared:
            with suppress(PermissionError):  # it is another user's
                folder.chmod(0o700)
