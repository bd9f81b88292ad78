"""Chooses the allocator of a process that will serve. It imports nothing heavy, since it runs before torch loads."""

import ctypes
import os
import sys

_M_ARENA_MAX = -8  # from glibc's malloc.h


def use_trimmable_heap() -> None:
    """Puts all objects in one glibc arena, from which `release_heap` can return every free page. Call it first of all.

    Python's own allocator frees an arena of 1 MiB only when it is empty, so a few long-lived objects would keep all the
    memory of a burst of requests. Python reads `PYTHONMALLOC` only at start-up, so unless that variable is set, this
    replaces the process with the same command under `PYTHONMALLOC=malloc`.

    glibc would also give each thread its own arena, with up to 64 MiB free at its top that cannot be trimmed.
    """
    if not os.environ.get("PYTHONMALLOC"):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONMALLOC": "malloc"})
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
