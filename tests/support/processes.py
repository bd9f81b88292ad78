"""The command as a real process."""

import signal
import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def started(*arguments, launcher=()):
    """It ends with the block at the latest."""
    command = [sys.executable, *map(str, (*launcher, "-m", "stoker", *arguments))]
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's children ignore it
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
    lines = []
    for line in server.stderr:
        if line.startswith("Serving"):
            return line.split()[-1]
        lines.append(line)
    raise AssertionError("".join(lines))
