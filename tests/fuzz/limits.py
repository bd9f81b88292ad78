"""Limits a fuzz case's CPU time and memory, since a small input that needs much of either is a bug."""

import resource
import signal
from contextlib import contextmanager

import psutil

CASE_SECONDS = 5  # of CPU time, which other programs do not use up
CASE_BYTES = 512 << 20  # of address space, beyond what is in use


class Hang(BaseException):
    """A case has run out of time. It is no `Exception`, so that the code under test cannot catch it."""


def _give_up(*_):
    raise Hang


@contextmanager
def limited():
    """Runs a block under the limits. A MemoryError comes out as itself, even if the code under test wrapped it."""
    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGPROF, _give_up)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + CASE_BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, CASE_SECONDS)
    try:
        yield
    except Exception as error:
        if isinstance(error.__context__, MemoryError):
            raise error.__context__ from None
        raise
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)
