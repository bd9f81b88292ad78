import multiprocessing
import subprocess
import threading
from multiprocessing.connection import wait

import pytest

from stoker.startup.follower import follow

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["stoker.startup.follower"])


class _Forked:
    """A forked follower, with the part of `Popen`'s interface that `Leader` uses."""

    def __init__(self, module, folder, rank):
        self._process = _SERVER.Process(target=follow, args=(folder, rank))
        self._process.start()
        self.kill, self._lock = self._process.kill, threading.Lock()

    def poll(self):
        with self._lock:  # the status comes through a pipe, and a second reader would find it empty
            return self._process.exitcode

    def wait(self, timeout):
        wait([self._process.sentinel], timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("rank", timeout)
        return self.poll()


@pytest.fixture
def forked(monkeypatch):
    """Forks the followers from a process that has imported torch, which saves seconds for each."""
    monkeypatch.setattr("stoker.parallel.leader._start", _Forked)
