"""Identifies the version of a weight file whose header was read.

Files are opened again for each read: for minutes while a model loads, and for as long as it is served if some weights
stay on disk. Every read checks that it still got this version, so that two models are never mixed, and so that the
digest that names saved context describes the bytes that were loaded.
"""

import os
from typing import NamedTuple, Self


class FileVersion(NamedTuple):
    """A path and its `stat`. A file that is still on the hub has no inode or times. It prints as its path."""

    path: str
    inode: int = 0
    size: int = 0
    mtime_ns: int = 0
    ctime_ns: int = 0
    attributes: tuple[int, ...] = ()  # links, mode and owner: changing one updates the ctime but not the contents

    @classmethod
    def of(cls, path: str, status: os.stat_result) -> Self:
        attributes = status.st_nlink, status.st_mode, status.st_uid, status.st_gid
        return cls(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, attributes)

    def is_open_as(self, descriptor: int) -> bool:
        """Whether the open file is still this version. Call it after reading.

        The ctime catches a writer that restores the mtime, as `cp -p` can.
        """
        now = self.of(self.path, os.fstat(descriptor))
        looks_same = (now.inode, now.size, now.mtime_ns) == (self.inode, self.size, self.mtime_ns)
        return looks_same and (now.ctime_ns == self.ctime_ns or now.attributes != self.attributes)

    def describe_change(self) -> str:
        return f"{self.path} has been changed or replaced since it was opened. It must stay as it is while in use."

    def __str__(self) -> str:
        return self.path
