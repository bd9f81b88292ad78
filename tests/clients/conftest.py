import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

BUILD = Path(__file__).parents[2] / "build"


@pytest.fixture(scope="session")
def installed():
    """Returns a function that finds a program in build/, and skips the test if it is missing outside CI."""

    def find(path):
        if not (BUILD / path).exists():
            absent = pytest.fail if os.environ.get("CI") else pytest.skip
            absent(f"needs build/{path}, which .ci/run installs")
        return BUILD / path

    return find


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def python(home, project):
    """Runs Python as a new user, whose proxy lets nothing out. A request to it fails the test."""

    def run(*arguments, program=sys.executable, may_fail=False, **variables):
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        proxies = dict.fromkeys(["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], address)
        result = subprocess.run(
            [program, *map(str, arguments)],
            env={"HOME": str(home), "PATH": os.environ["PATH"], **proxies, **variables},
            cwd=project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        with suppress(BlockingIOError), proxy.accept()[0] as caller:
            pytest.fail(f"A request for the outside: {caller.recv(200)}")
        assert may_fail or result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        proxy.setblocking(False)
        yield run
