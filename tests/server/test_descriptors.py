"""A server with more clients than file descriptors refuses some or lets them wait, and keeps running."""

import json
import resource
import select
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from stoker.server.limits import descriptors
from tests.support.context import PATIENCE_S
from tests.support.processes import address_of

BODY = json.dumps({"prompt": [1, 2, 3], "max_tokens": 1})
HEADERS = {"Content-Type": "application/json"}
# The real command with 1,024 descriptors and experts on disk. It runs no step until its input is closed.
STOKER = """
import os, resource, sys
from dataclasses import replace
from stoker.cli import main
from stoker.startup import final_plan
from stoker.planning.ram_cache import ram_classes
from stoker.engine.model_runner import ModelRunner

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
plan, launch = final_plan.agreed_plan, ModelRunner.forward
final_plan.agreed_plan = lambda *given: replace(plan(*given), ram_classes=ram_classes(given[2], 5))
ModelRunner.forward = lambda *given: (sys.stdin.read(), launch(*given))[1]
os.environ["PYTHONMALLOC"] = "pymalloc"  # or main would restart the process, and import torch again
main()
"""


def connect(stack, address):
    return stack.enter_context(closing(HTTPConnection(urlsplit(str(address)).netloc, timeout=PATIENCE_S)))


@pytest.mark.slow
def test_1100_clients_with_1024_descriptors_are_answered_or_refused(tiny_model):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    flags = ["--device", "cpu", "--port", "0", "--moe-backend", "cpu", "--moe-cpu-threads", "1"]
    command = [sys.executable, "-c", STOKER, "serve", tiny_model, *flags, "--max-running-requests", "64"]
    with ExitStack() as stack:
        process = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        )
        stack.callback(process.kill)
        address, answered = address_of(process), select.poll()
        clients = [connect(stack, address) for _ in range(1100)]
        for client in clients:
            client.request("POST", "/v1/completions", BODY, HEADERS)
            answered.register(client.sock, select.POLLIN)
        assert answered.poll(PATIENCE_S * 1000)
        (health := connect(stack, address)).request("GET", "/health")
        assert health.getresponse().status == 200
        process.stdin.close()
        replies = [(response.status, response.read()) for response in (client.getresponse() for client in clients)]
        statuses = Counter(status for status, _ in replies)
        assert statuses.keys() == {200, 429} and statuses[200] > 800
        assert all(b"file descriptors" in body for status, body in replies if status == 429)
        assert process.poll() is None


def test_a_client_beyond_the_limit_waits_for_a_connection_to_close(serve, tiny_model, monkeypatch):
    monkeypatch.setattr(descriptors, "connection_limit", lambda: 2)
    running = serve(tiny_model, moe_cpu_threads=1)
    with ExitStack() as stack:
        *idle, last = (connect(stack, running.http.base_url) for _ in range(3))
        for client in idle:
            client.connect()
        last.request("GET", "/health")
        (answered := select.poll()).register(last.sock, select.POLLIN)
        assert not answered.poll(200)
        idle[0].close()
        assert last.getresponse().status == 200
