"""benchmarks/soak.py in short, and whether its books notice a loss. And the quick jobs of benchmarks/growth.py."""

import importlib
import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

from stoker import LLM, Sampling
from tests.support.context import ask

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
# These need an idle machine and a long run.
TIMED = {"it is busy while idle", "memory grew"}


def _corrupt_a_slot(engine):
    cache = engine.backend.cache
    cache._slot(int(cache.tables.slot_of.max()))[0] += 1


LOSSES = {
    "pages": lambda engine: engine.scheduler.pages.acquire((), 1),
    "rows": lambda engine: engine.scheduler.rows.acquire((), 1),
    "window pages": lambda engine: engine.model_runner.pool.windows._free.pop(),
    "expert slots": _corrupt_a_slot,
    "staging buffers": lambda engine: engine.scheduler.offloading.connector._up._staging._free.get(),
    "save credits": lambda engine: engine.scheduler.offloading.connector.save_limit.take(),
    "backlog credits": lambda engine: engine.scheduler.offloading.connector.tiers._backlog.take(),
}


def run(script, *arguments):
    command = [sys.executable, BENCHMARKS / script, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=1200)
    assert result.stdout and "Traceback" not in result.stderr, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_the_books_notice_each_kind_of_loss(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    accounts, tiny_chat = map(importlib.import_module, ["soak_accounts", "tiny_chat"])
    options = {"moe_backend": "offload", "moe_cache_size": 4, "kv_host_memory": "8MiB", "moe_cpu_threads": 1}
    with LLM(tiny_chat.save_model(tmp_path, "gpt_oss", 512), device="cpu", random_weights=True, **options) as llm:
        new = accounts.stock(llm)
        ask(llm, list(range(200)), Sampling(max_tokens=4))
        while llm._loop.call(lambda engine: engine.busy):  # a step after a loss would stop the engine
            pass
        expected = []
        for kind, lose in LOSSES.items():
            assert accounts.discrepancies(llm, new) == expected
            lose(llm._loop._engine)
            expected.append(f"{kind}: 1 lost, 0 too many")
        assert accounts.discrepancies(llm, new) == expected
        assert list(new) == list(LOSSES)


def test_the_memory_of_a_child_process_counts_unless_it_is_the_soak_s_own(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    resident_mib = importlib.import_module("soak_watch").resident_mib
    counted = {}
    for name in ("child.py", "soak_load.py"):
        (script := tmp_path / name).write_text("held = b'x' * (64 << 20); print(flush=True); input()")
        with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            parent = Mock(memory_info=lambda: Mock(rss=0), children=lambda recursive: [psutil.Process(child.pid)])
            counted[name] = resident_mib(parent)
            child.communicate(b"\n")
    assert counted["child.py"] > 64 and counted["soak_load.py"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(("family", "costly_clients"), [("qwen3_next", 2), ("gpt_oss", 0)])
def test_a_short_soak(family, costly_clients, device):
    arguments = "--minutes", "0.1", "--family", family, "--costly-clients", str(costly_clients), "--device", device
    [report] = run("soak.py", *arguments)
    assert set(report["problems"]) <= TIMED, report
    assert len(report["ordinary"]["acts"]) == 9
    assert len(report["costly"]["acts"]) == (13 if costly_clients else 0)


@pytest.mark.slow
def test_the_growth_benchmark_runs():
    jobs = ["saved_prompt", "forced_tools", "entries_in_ram"]
    results = run("growth.py", *jobs)
    assert [each["job"] for each in results] == jobs
    assert all(each["tenfold"]["mib"] > 0 for each in results)
