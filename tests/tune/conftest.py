import json

import pytest
from typer.testing import CliRunner

from stoker.cli.app import app


@pytest.fixture(autouse=True)
def _own_folders(cache_folder, monkeypatch):
    for name in ("STOKER_TUNED_CONFIG_FOLDER", "VLLM_TUNED_CONFIG_FOLDER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("stoker.hardware.timing._CPU_SWEEP_BYTES", range(1 << 16, 1 << 16))


@pytest.fixture
def tune():
    """Runs `stoker tune` on the CPU, in this process. An exception that would print a traceback fails the test."""

    def run(*words):
        return CliRunner().invoke(app, ["tune", "--device", "cpu", *map(str, words)], catch_exceptions=False)

    return run


@pytest.fixture
def tuned(tune):
    """Runs `stoker tune --json`, and returns the report of its only shape."""

    def run(*words):
        result = tune(*words, "--json")
        assert result.exit_code == 0, result.stderr
        [report] = json.loads(result.stdout)["shapes"]
        return report

    return run


@pytest.fixture
def interpreted_worker(monkeypatch):
    """Makes workers on the CPU search NVIDIA's tiles, with Triton's interpreter and one timing for each."""
    gpu = pytest.importorskip("stoker.kernels.gpu")
    monkeypatch.setattr("stoker.tune.worker.kernels_for", lambda device, threads: gpu.GpuKernels(device))
    monkeypatch.setattr("stoker.tune.worker._DRAWS", 1)
    monkeypatch.setattr("stoker.tune.evaluator._ROUNDS_IF_LONG", 1)
    monkeypatch.setattr("stoker.tune.compiler.TileCompiler", lambda *_: None)
    monkeypatch.setattr("stoker.hardware.device.Device.vendor", "nvidia")
    monkeypatch.setattr(gpu.ahead, "shared_bytes", lambda device: 16 << 10)
    monkeypatch.setattr(gpu.ahead, "current_target", lambda: None)
