"""Replicas on a real Ray, as its clients see them."""

import ipaddress
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import anthropic
import httpx
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from stoker.errors import StokerError

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

REPLICA = "x-stoker-replica"
ENDLESS = {"model": "any", "prompt": "Hi", "n": 128, "max_tokens": 500, "extra_body": {"ignore_eos": True}}


def eventually(find, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


@dataclass
class Running:
    process: subprocess.Popen
    log: Path
    url: str = ""

    def logged(self, pattern):
        def matches():
            assert self.process.poll() is None, self.log.read_text()
            return re.findall(pattern, self.log.read_text())

        return eventually(matches)

    def openai(self, path=""):
        return openai.OpenAI(base_url=f"{self.url}{path}/v1", api_key="secret", max_retries=0, timeout=240)

    def get(self, path, **headers):
        return httpx.get(self.url + path, headers={"x-api-key": "secret"} | headers, timeout=60)

    def metric(self, name, **labels):
        """Returns the metric's value for each replica."""
        samples = (
            each for family in text_string_to_metric_families(self.get("/metrics").text) for each in family.samples
        )
        return {
            one.labels["engine"]: one.value
            for one in samples
            if one.name == name and labels.items() <= one.labels.items()
        }

    def pid(self, replica):
        return int(self.logged(rf"Replica {replica} is ready, as process (\d+)")[-1])


@contextmanager
def running(folder, *arguments):
    log, environment = folder / "log", os.environ | {"HOME": str(folder)}  # Ray keeps a file there
    # in a background job, children would ignore SIGINT
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with log.open("w") as file:
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=file, stderr=file, env=environment)
    signal.signal(signal.SIGINT, usual)
    try:
        yield Running(process, log)
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in [process, *psutil.Process(process.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()


@pytest.fixture(scope="module")
def two(tmp_path_factory, tiny_chat_model):
    """A server with two replicas, shared by the module. Tests that kill a replica or the server must come last."""
    pytest.importorskip("mmh3", reason="needs ray[serve]")
    folder = tmp_path_factory.mktemp("replicas")
    flags = "--device", "cpu", "--port", 0, "--api-key", "secret", "--kv-store", folder / "kv", "--kv-min-load", 0
    with running(
        folder, "-m", "stoker", "serve", tiny_chat_model, "--replicas", 2, "--moe-cpu-threads", 1, *flags
    ) as server:
        [server.url] = server.logged(r"Serving .* at (\S+)/v1")
        yield server


def turn(client, messages):
    """Gets an answer, and appends it and a follow-up question. Returns the replica, and its cached token count."""
    raw = client.chat.completions.with_raw_response.create(model="any", messages=messages, max_tokens=4, temperature=0)
    answer = raw.parse()
    messages += [
        {"role": "assistant", "content": answer.choices[0].message.content},
        {"role": "user", "content": "And?"},
    ]
    return raw.headers[REPLICA], answer.usage.prompt_tokens_details.cached_tokens


def opening(topic):
    return [{"role": "user", "content": f"Topic {topic}: " + "tell me more " * 70}]


@pytest.mark.slow
def test_conversations_are_spread_and_each_stays_where_its_prefix_is(two):
    homes = set()
    with two.openai() as client:
        for topic in range(24):
            messages = opening(topic)
            (home, fresh), *later = (turn(client, messages) for _ in range(3))
            assert fresh < 128 and all(replica == home and cached >= 224 for replica, cached in later)
            homes.add(home)
    assert homes == {"0", "1"}
    assert sum(two.metric("vllm:prefix_cache_hits_total").values()) >= 48 * 224
    assert not any(two.metric("stoker:kv_read_bytes_total", tier="disk").values())


@pytest.mark.slow
def test_a_stored_response_is_found_on_whichever_replica_made_it(two):
    with two.openai() as client:
        for topic in range(8):
            first = client.responses.with_raw_response.create(model="any", input=f"Topic {topic}", max_output_tokens=2)
            id_ = first.parse().id
            second = client.responses.with_raw_response.create(
                model="any", input="And?", previous_response_id=id_, max_output_tokens=2
            )
            assert second.headers[REPLICA] == first.headers[REPLICA]
            assert client.responses.retrieve(id_).id == id_
            client.responses.delete(id_)
            with pytest.raises(openai.BadRequestError, match="There is no response"):
                client.responses.create(model="any", input="And?", previous_response_id=id_)


@pytest.mark.slow
def test_streams_access_checks_and_errors_match_a_single_server(two):
    ask = {"model": "any", "messages": opening("streams"), "max_tokens": 8}
    with two.openai() as client, anthropic.Anthropic(base_url=two.url, api_key="secret") as claude:
        whole = client.chat.completions.create(**ask, temperature=0).choices[0].message.content
        pieces = [
            each.choices[0].delta.content for each in client.chat.completions.create(**ask, temperature=0, stream=True)
        ]
        assert len(pieces) > 4 and "".join(filter(None, pieces)) == whole
        with claude.messages.stream(**ask, extra_body={"temperature": 0}) as stream:
            assert stream.get_final_text() == whole
        with pytest.raises(openai.BadRequestError, match="the context holds 512"):
            client.completions.create(model="any", prompt="a b " * 999)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").chat.completions.create(**ask)
        with pytest.raises(openai.PermissionDeniedError, match="--cors-origin"):
            client.chat.completions.create(**ask, extra_headers={"origin": "http://elsewhere.example"})
        with pytest.raises(openai.APIStatusError, match="over the limit"):
            client.completions.create(model="any", prompt="a" * (33 << 20))
    assert httpx.get(f"{two.url}/health").json() == {"status": "ok"}
    assert httpx.get(f"{two.url}/metrics").status_code == 401
    assert "no GPU memory" in httpx.post(f"{two.url}/sleep", headers={"x-api-key": "secret"}).text
    assert two.get("/v1/models", host="elsewhere.example").status_code == 403
    assert [two.get(path).status_code for path in ("/", "/page/figures", "/nothing")] == [200, 200, 404]


@pytest.mark.slow
def test_each_request_is_logged_once_and_listed_whichever_replica_had_it(two):
    labels = []
    with two.openai() as client:
        for topic in range(24):
            replica, _ = turn(client.with_options(base_url=two.url), [{"role": "user", "content": f"Log {topic}"}])
            labels.append(f"#{replica}")
    listed = [row["label"].partition(".")[0] for row in two.get("/page/figures").json()["requests"]]
    assert listed[:8] == labels[::-1][:8] and set(listed) == {"#0", "#1"}
    line = r"(#\d)\.\d+ POST /chat/completions 200 in .* 4 new at"
    eventually(lambda: sorted(two.logged(line)) == sorted(labels))
    assert httpx.get(f"{two.url}/props").status_code == 401 and httpx.get(f"{two.url}/v1/health").is_success
    assert two.get("/props").json()["default_generation_settings"]["n_ctx"] == 512
    assert len(two.logged("GET /props 401")) == 1
    assert not re.search(r"GET /v1/responses|tell me more|POST \S+ 503", two.log.read_text())


def aborted(server):
    return sum(server.metric("vllm:request_success_total", finished_reason="abort").values())


def is_busy(server):
    return any(server.metric("vllm:num_requests_running").values())


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_work_stops_when_the_client_leaves(two, stream):
    before, body = (
        aborted(two),
        b'{"prompt": "Hi", "n": 128, "max_tokens": 500, "stream": %b}' % str(stream).lower().encode(),
    )
    head = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nx-api-key: secret\r\ncontent-length: %d\r\n\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(two.url).port)) as connection:
        connection.sendall(head % len(body) + body)
        eventually(lambda: is_busy(two))
    eventually(lambda: aborted(two) > before + 64 and not is_busy(two), 60)


@pytest.mark.slow
def test_an_unread_stream_pauses_and_resumes_when_read(two):
    def made():
        return sum(two.metric("vllm:generation_tokens_total").values())

    def has_stopped():
        counts.append(made())
        return counts[-1] > before and len(set(counts[-5:])) == 1

    before, counts = made(), [None] * 5
    body = {"messages": opening("maps"), "n": 8, "max_tokens": 150, "ignore_eos": True, "stream": True}
    body |= {"logprobs": True, "top_logprobs": 128}  # about 8 KB for each token
    url, headers = f"{two.url}/v1/chat/completions", {"x-api-key": "secret"}
    with httpx.stream("POST", url, json=body, headers=headers, timeout=240) as stream:
        eventually(has_stopped)
        assert counts[-1] - before < 1000
        assert stream.read().endswith(b"data: [DONE]\n\n")
    assert made() - before == 8 * 150


@pytest.mark.slow
def test_requests_with_one_prefix_overflow_to_the_other_replica(two):
    with two.openai() as client, ExitStack() as stack:
        streams = [stack.enter_context(client.completions.create(**ENDLESS, stream=True)) for _ in range(10)]
        replicas = [stream.response.headers[REPLICA] for stream in streams]
    assert len(set(replicas[:8])) == 1 and len(set(replicas)) == 2
    eventually(lambda: not is_busy(two))


@pytest.mark.slow
def test_every_process_listens_only_on_loopback_and_none_reports_usage(two):
    processes = psutil.Process(two.process.pid).children(recursive=True)
    listening = {each.laddr.ip for one in processes for each in one.net_connections() if each.status == "LISTEN"}
    assert two.pid(0) in {one.pid for one in processes}
    assert listening and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)
    assert not any("dashboard.py" in " ".join(one.cmdline()) for one in processes)


@pytest.mark.slow
def test_another_replica_takes_over_from_one_that_is_killed(two):
    messages, named = opening("a kill"), {"x-session-id": "mine"}
    with two.openai().with_options(default_headers=named) as client, ThreadPoolExecutor(1) as thread:
        written = lambda: two.metric("stoker:kv_written_bytes_total", tier="disk")  # noqa: E731
        stored = client.responses.create(model="any", input="Hi", max_output_tokens=2)
        before = written()
        home, _ = turn(client, messages)
        eventually(lambda: written()[home] > before[home])
        with client.completions.create(**ENDLESS, stream=True) as stream:
            next(stream)
            # This request shares the batch with the stream, so it must be long enough to be seen in the queue.
            queued = thread.submit(client.completions.create, **ENDLESS | {"n": 8, "max_tokens": 400})
            eventually(lambda: two.metric("vllm:num_requests_waiting")[home] > 120)
            os.kill(killed := two.pid(home), signal.SIGKILL)
            with pytest.raises(openai.APIError, match="has stopped"):
                list(stream)
        heir, cached = turn(client, messages)
        assert heir != home and cached >= 128
        assert queued.result().usage.completion_tokens == 8 * 400
        assert httpx.get(f"{two.url}/health").status_code == 200
        with pytest.raises(openai.BadRequestError, match="There is no response"):
            client.responses.create(model="any", input="And?", previous_response_id=stored.id)
    eventually(lambda: two.pid(home) != killed and len(written()) == 2)


@pytest.mark.slow
def test_sigterm_lets_a_stream_end_and_leaves_no_process(two):
    processes = psutil.Process(two.process.pid).children(recursive=True)
    with two.openai() as client, client.completions.create(**ENDLESS | {"n": 1}, stream=True) as stream:
        two.process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
    assert two.process.wait(120) == 143
    eventually(lambda: have_ended(processes), 60)


def have_ended(processes):
    with suppress(psutil.NoSuchProcess):
        return not any(one.is_running() and one.status() != "zombie" for one in processes)


@pytest.mark.slow
def test_a_replica_that_loses_a_rank_is_replaced_and_ctrl_c_ends_a_stream(tmp_path, tiny_chat_model):
    pytest.importorskip("mmh3", reason="needs ray[serve]")
    flags = "--replicas", 1, "--tp-size", 2, "--device", "cpu", "--port", 0, "--moe-cpu-threads", 2
    with running(tmp_path, "-m", "stoker", "serve", tiny_chat_model, *flags) as server:
        [server.url] = server.logged(r"Serving .* at (\S+)/v1")
        [rank] = psutil.Process(first := server.pid(0)).children()
        rank.kill()
        eventually(lambda: server.get("/health").status_code == 503)
        eventually(lambda: server.pid(0) != first and server.get("/health").status_code == 200)
        processes = psutil.Process(server.process.pid).children(recursive=True)
        with server.openai() as client, client.completions.create(**ENDLESS, stream=True) as stream:
            next(stream)
            server.process.send_signal(signal.SIGINT)
            with pytest.raises(openai.APIError, match="has stopped"):
                list(stream)
        assert server.process.wait(120) == 130
        eventually(lambda: have_ended(processes), 60)


CLUSTER = """
import sys
from stoker.hardware.local_ray import import_ray, local_ray
serve = import_ray("", "ray.serve")
from ray.serve.scripts import cli
with local_ray(""):
    serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[1])})
    cli(sys.argv[2:])
"""


@pytest.mark.slow
def test_serve_run_deploys_the_builder_on_a_running_cluster(tmp_path, tiny_chat_model):
    pytest.importorskip("mmh3", reason="needs ray[serve]")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = (
        f"model={tiny_chat_model}",
        "device=cpu",
        "moe_cpu_threads=1",
        "api_key=secret",
        "served_model_name=mine",
    )
    command = "run", "--route-prefix", "/llm", "stoker.server.replicas.application:build", *arguments
    with running(tmp_path, "-c", CLUSTER, port, *command) as server:
        server.logged("Application 'default' is ready")
        server.url = f"http://127.0.0.1:{port}/llm"
        with server.openai() as client:
            assert [model.id for model in client.models.list()] == ["mine"]
            first = client.responses.create(model="any", input="Hi", max_output_tokens=2)
            client.responses.create(model="any", input="And?", previous_response_id=first.id, max_output_tokens=2)
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="wrong").completions.create(**ENDLESS)
            with client.completions.create(**ENDLESS, stream=True) as stream:
                next(stream)
        eventually(lambda: aborted(server) > 64 and not is_busy(server), 60)


@pytest.mark.slow
def test_a_replicas_start_up_error_is_the_commands_error(tmp_path, tiny_chat_model):
    pytest.importorskip("mmh3", reason="needs ray[serve]")
    flags = "--replicas", 1, "--device", "cpu", "--port", 0, "--host-memory", "2MiB"
    with running(tmp_path, "-m", "stoker", "serve", tiny_chat_model, *flags) as server:
        assert server.process.wait(240) == 1
    assert "--host-memory" in server.log.read_text().rpartition("\nError: ")[2]
    assert "Traceback" not in server.log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"replicas": "0"}, "replicas"),
        ({"api_key": " "}, "api_key"),
        ({"api-key": None}, "api_key"),
        ({"num_tokens": "many"}, "num-tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"reasoning": False, "chat_template_kwargs": {"a": 1}, "reasoning_budget": -9}, "reasoning-budget"),
        ({"kv_stor": "x"}, "kv_store"),
        ({"moe_record_trace": "a.npz"}, "overwrite"),
    ],
)
def test_the_builder_refuses_a_wrong_argument(arguments, named):
    pytest.importorskip("mmh3", reason="needs ray[serve]")
    from stoker.server.replicas.application import build

    with pytest.raises(StokerError, match=named):
        build({"model": "any"} | arguments)
