"""Runs the `stoker` command as a real process."""

import signal
import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def started(*arguments, launcher=()):
    """Yields the process, and kills it when the block ends."""
    command = [sys.executable, *map(str, (*launcher, "-m", "stoker", *arguments))]
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # or a background job's child would ignore it
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    signal.signal(signal.SIGINT, usual)
    with process:
        try:
            yield process
        finally:
            process.kill()


def address_of(server):
    """Waits until the server is ready, and returns its base URL."""
    lines = []
    for line in server.stderr:
        if line.startswith("Serving"):
            return line.split()[-1]
        lines.append(line)
    raise AssertionError("".join(lines))
