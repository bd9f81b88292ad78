import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
from typer.testing import CliRunner

from stoker.cli.app import app


@pytest.fixture
def stoker():
    """Runs the command in this process. An exception that would print a traceback fails the test."""
    return lambda *args, input=None: CliRunner().invoke(app, list(map(str, args)), input=input, catch_exceptions=False)


@pytest.fixture
def spawn():
    """Starts the command as a real process, which is killed when the test ends."""

    def start(*args, stdin=subprocess.PIPE):
        command = [sys.executable, "-m", "stoker", *map(str, args)]
        # in a background job, children would ignore SIGINT
        usual = signal.signal(signal.SIGINT, signal.default_int_handler)
        process = subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        signal.signal(signal.SIGINT, usual)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        yield start
