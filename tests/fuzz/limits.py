"""More time or memory than small input justifies is a finding."""

import resource
import signal
from contextlib import contextmanager

import psutil

CASE_SECONDS = 5  # of CPU time, which other programs do not use up
CASE_BYTES = 512 << 20  # of address space, beyond what is in use


class Hang(BaseException):
    """No reader's `except` catches it."""


def _give_up(*_):
    raise Hang


@contextmanager
def limited():
    """A MemoryError comes out as itself, even if a reader has put it in its own words."""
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
