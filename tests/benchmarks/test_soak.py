"""Runs a short soak and the quick jobs of the growth benchmark, and checks that the soak's audit notices a leak."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

from benchmarks.serving.soak_answers import TOLERANCE, image_part, known_answers
from benchmarks.serving.soak_watch import resident_mib
from benchmarks.serving.tiny_chat import has_tower_and_head, save_model
from stoker import LLM, Sampling
from tests.support.context import ask
from tests.support.engine_audit import discrepancies, inventory

ROOT = Path(__file__).parents[2]
# These problems mean something only in a long run on an idle machine.
NEED_A_LONG_RUN = {"it is busy while idle", "memory grew"}


def _corrupt_a_slot(engine):
    cache = engine.backend.cache
    cache.slot(int(cache.tables.slot_of.max()))[0] += 1


LEAKS = {
    "pages": lambda engine: engine.scheduler.pages.acquire((), 1),
    "rows": lambda engine: engine.scheduler.rows.acquire((), 1),
    "window pages": lambda engine: engine.model_runner.pool.windows._free.pop(),
    "expert slots": _corrupt_a_slot,
    "staging buffers": lambda engine: engine.scheduler.offloading.connector._load_mover._staging._free.get(),
    "save credits": lambda engine: engine.scheduler.offloading.connector.save_limit.take(),
    "backlog credits": lambda engine: engine.scheduler.offloading.connector.tiers._backlog.take(),
}


def run(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    environment = os.environ | {"PYTHONMALLOC": "malloc"}  # or it would restart itself, and import torch again
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=1200)
    assert result.stdout and "Traceback" not in result.stderr, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_the_audit_notices_each_kind_of_leak(tmp_path):
    options = {"moe_backend": "offload", "moe_cache_size": 4, "kv_host_memory": "8MiB", "moe_cpu_threads": 1}
    with LLM(save_model(tmp_path, "gpt_oss", 512), device="cpu", random_weights=True, **options) as llm:
        new = inventory(llm)
        ask(llm, list(range(200)), Sampling(max_tokens=4))
        while llm._loop.call(lambda engine: engine.busy):  # a step after a leak would stop the engine
            pass
        expected = []
        for kind, leak in LEAKS.items():
            assert discrepancies(llm, new) == expected
            leak(llm._loop._engine)
            expected.append(f"{kind}: 1 lost, 0 too many")
        assert discrepancies(llm, new) == expected
        assert list(new) == list(LEAKS)


def test_a_known_answer_is_wrong_with_another_image_or_another_first_page(tmp_path):
    with LLM(save_model(tmp_path, "qwen3_5_moe", 1024), device="cpu", random_weights=True, moe_cpu_threads=1) as llm:
        for known in known_answers(llm, 0, with_images=True)[1:12:2]:
            image, text = known.messages[0]["content"]
            other_text = text | {"text": "0123" * 16 + text["text"][64:]}
            errors = []
            for content in [image, text], [image_part(random.Random(0)), text], [image, other_text]:
                sampling = Sampling(regex=known.text, max_tokens=len(known.text), logprobs=0)
                output = llm.chat([{"role": "user", "content": content}], sampling)
                errors.append(known.error([each.logprob for each in output.logprobs]))
            assert errors[0] < TOLERANCE < min(errors[1:])


def test_child_processes_count_as_server_memory_except_the_soaks_clients(tmp_path):
    (script := tmp_path / "child.py").write_text("held = b'x' * (64 << 20); print(flush=True); input()")
    counted = {}
    for name in ("stoker.child", "benchmarks.serving.soak_load"):
        command = [sys.executable, script, name]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            parent = Mock(memory_info=lambda: Mock(rss=0), children=lambda recursive: [psutil.Process(child.pid)])
            counted[name] = resident_mib(parent)
            child.communicate(b"\n")
    assert counted["stoker.child"] > 64 and counted["benchmarks.serving.soak_load"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(("family", "costly_clients"), [("qwen3_5_moe", 2), ("gpt_oss", 0)])
def test_a_short_soak_finds_no_problem(family, costly_clients, device):
    arguments = "--minutes", "0.1", "--family", family, "--costly-clients", str(costly_clients), "--device", device
    [report] = run("soak", *arguments)
    assert set(report["problems"]) <= NEED_A_LONG_RUN, report
    assert len(report["ordinary"]["actions"]) == 11 + has_tower_and_head(family)
    assert len(report["costly"]["actions"]) == (13 if costly_clients else 0)


@pytest.mark.slow
def test_the_growth_benchmark_runs():
    jobs = ["saved_prompt", "forced_tools", "entries_on_disk"]
    results = run("growth", *jobs)
    assert [result["job"] for result in results] == jobs
    assert all(result["tenfold"]["mib"] > 0 for result in results)
