import json

import pytest

from benchmarks.__main__ import main


@pytest.fixture
def run_benchmark(capsys):
    """Runs `python -m benchmarks` in this process, and returns the lines that it printed, parsed if they are JSON."""

    def run(*words):
        main([str(word) for word in words])
        return [json.loads(line) if line.startswith("{") else line for line in capsys.readouterr().out.splitlines()]

    return run
