import json
import re
import subprocess
import sys

import numpy as np
import pytest

from stoker.experts.simulator import Simulator, belady, miss_rate
from stoker.options import Options
from tests.support.traces import random_trace

TRACE = random_trace(150, layers=5, experts=20, top_k=3, batches=[1, 4])


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("trace.npz", experts=TRACE.experts, step=TRACE.step, num_experts=20)
    return tmp_path / "trace.npz"


def point(slots):
    missed = {
        "default": Simulator(5, 20, slots, Options().moe_cache_policy).run(TRACE),
        "lru": Simulator(5, 20, slots, "lru").run(TRACE),
        "belady": belady(TRACE, slots),
    }
    rates = {rule: miss_rate(TRACE, routes, len(TRACE) // 4) for rule, routes in missed.items()}
    return {"slots": slots, "cache_rate": slots / 100, "miss_rate": rates}


@pytest.mark.parametrize(
    ("flags", "slots", "sizes"),
    [
        ("--moe-cache-rate 0.3", 30, [30]),
        ("--moe-cache-size 7", 7, [7]),
        ("--moe-cache-size 10000000000000", 100, [100]),
        ("", 25, [5, 10, 15, 25, 50, 75]),
        ("--moe-cache-size 30 --plot curve.pdf", 30, [5, 10, 15, 25, 30, 50, 75]),
    ],
)
def test_json_has_the_miss_rates_after_the_first_quarter(stoker, path, monkeypatch, flags, slots, sizes):
    shape = {"tokens": len(TRACE), "layers": 5, "top_k": 3, "num_experts": 20}
    expected = point(slots) | shape | {"curve": [point(size) for size in sizes]}
    monkeypatch.setattr("stoker.experts.trace._PIECE_ROUTES", 500)
    assert json.loads(stoker("simulate", path, "--json", *flags.split()).stdout) == expected


def test_table_has_a_row_per_size(stoker, path):
    rows = re.findall(r"(\d+) │ +(\S+)% │ +(\S+)% │ +(\S+)% │ +(\S+)%", stoker("simulate", path).stdout)
    assert len(rows) == 6
    assert rows[3] == ("25", "25.0", *(f"{100 * rate:.1f}" for rate in point(25)["miss_rate"].values()))


def test_a_terminal_sees_progress(stoker, path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert re.search("Simulating.*100%", stoker("simulate", path).stderr)


def test_plot_names_each_rule_and_the_size_asked_for(stoker, path):
    stoker("simulate", path, "--plot", "curve.svg", "--moe-cache-size", 30)
    picture = path.with_name("curve.svg").read_text()
    assert [label for label in ("trace.npz", "frequency", "LRU", "Belady", "30 slots") if label not in picture] == []


@pytest.mark.parametrize("name", ["curve.png", "curve.svg", "curve.pdf"])
def test_a_plot_replaces_only_a_plot(stoker, path, name):
    assert [stoker("simulate", path, "--plot", name).exit_code for _ in range(2)] == [0, 0]
    path.with_name(name).write_text("my thesis")
    result = stoker("simulate", path, "--plot", name)
    assert (result.exit_code, result.stdout) == (1, "") and "would be lost" in result.stderr
    assert path.with_name(name).read_text() == "my thesis"


def test_plot_without_matplotlib_says_what_to_install(stoker, path, monkeypatch):
    monkeypatch.delitem(sys.modules, "stoker.cli.miss_plot", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    result = stoker("simulate", path, "--plot", "curve.png")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "pip install matplotlib" in result.stderr


@pytest.mark.parametrize(
    ("args", "named"),
    [
        ("missing.npz", "missing.npz cannot be read as a trace: No such file"),
        (".", "Is a directory"),
        ("trace.npz --moe-cache-rate 25", "--moe-cache-rate must be a share"),
        ("trace.npz --moe-cache-rate 0.001", "--moe-cache-size 3 or more"),
        ("trace.npz --moe-cache-size 2", "--moe-cache-size 3 or more"),
        ("trace.npz --moe-cache-size 9 --moe-cache-rate 0.5", "only one"),
        ("trace.npz --plot trace.npz", ".png, .svg or .pdf"),
        ("trace.npz --plot missing/curve.png", "Cannot write the plot to missing/curve.png"),
    ],
)
def test_a_mistake_gets_one_message(stoker, path, args, named):
    result = stoker("simulate", *args.split())
    assert (result.exit_code, result.stderr.count("Error: ")) == (1, 1)
    assert named in result.stderr


def test_simulate_imports_neither_transformers_nor_matplotlib(path):
    command = [sys.executable, "-X", "importtime", "-m", "stoker", "simulate", path]
    imported = re.findall(r"\| +(\w+)", subprocess.run(command, capture_output=True, text=True, check=True).stderr)
    assert {"numpy", "transformers", "matplotlib"} & set(imported) == {"numpy"}
