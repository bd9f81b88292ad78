"""The real servers that --kv-store can use, which .ci/run installs."""

import os
import socket
import subprocess
import time
from pathlib import Path

import pytest

BUILD = Path(__file__).parents[2] / "build"
PATIENCE_S = 60  # reached only by a test that fails


def installed(program):
    """Returns the program's path. If it is missing, the test is skipped, or fails in CI."""
    if not (BUILD / program).exists():
        absent = pytest.fail if os.environ.get("CI") else pytest.skip
        absent(f"needs {BUILD / program}: .ci/run installs it")
    return BUILD / program


class ValkeyServer:
    """A Valkey server on loopback. It keeps its port across `stop` and `start`, and loses its data."""

    def __init__(self, folder):
        self._program, self._folder = installed("valkey/bin/valkey-server"), folder
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"valkey://127.0.0.1:{self.port}"
        self.start()

    def start(self, *options):
        log, deadline = self._folder / "log", time.monotonic() + PATIENCE_S
        command = [self._program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", "", *options]
        with log.open("w") as file:
            self._process = subprocess.Popen(command, cwd=self._folder, stdout=file, stderr=file)
        while "Ready to accept connections" not in log.read_text():  # a port that answers could be another server's
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                pytest.fail(log.read_text())
            time.sleep(0.005)

    def stop(self):
        self._process.kill()
        self._process.wait()
