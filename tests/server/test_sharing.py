"""One client's many choices or unread stream do not hold up other clients. The tests count steps, not time."""

import asyncio
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection, IncompleteRead

import pytest

from stoker import Sampling
from stoker.chat.answer import Answer
from stoker.engine import group
from stoker.engine.core import Engine
from stoker.output import join
from stoker.server import generation, large_json
from stoker.server.apis.completions import ChoiceBuilder
from stoker.server.apis.response_store import ResponseStore
from stoker.server.limits import unread
from tests.server.conftest import serving
from tests.support.context import PATIENCE_S

ROWS = 4
LONG = {"prompt": "Hi", "max_tokens": 400, "ignore_eos": True}
SHORT = {"prompt": "Short", "max_tokens": 4, "ignore_eos": True}
HEAVY = LONG | {"logprobs": 128}
# Where a pause falls changes the rounding. At this temperature that cannot change a token, but a lost position would.
SEEDED = {"temperature": 1000, "seed": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def running(tiny_chat_model):
    with serving(tiny_chat_model, max_running_requests=ROWS, moe_cpu_threads=1) as running:
        yield running


@pytest.fixture(autouse=True)
def short_backlog(running, monkeypatch):
    monkeypatch.setattr(group, "MAX_UNREAD_TOKENS", 32)
    yield
    wait_until(lambda: not running.server.server_state.tasks and not running.llm.status()["kv_tokens_used"])


@pytest.fixture
def steps(monkeypatch):
    """Records every step that the engine runs from now on."""
    steps, launch = [], Engine._launch

    def note_and_launch(engine, step):
        steps.append(dict(zip(engine.scheduler.requests_of(step), step.query_lens, strict=True)))
        return launch(engine, step)

    monkeypatch.setattr(Engine, "_launch", note_and_launch)
    return steps


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def open_stream(running, body):
    """Returns the response, of which only the headers have been read. Closing it closes the connection."""
    connection = HTTPConnection(running.http.base_url.host, running.http.base_url.port)
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.sock.connect((connection.host, connection.port))
    connection.request("POST", "/v1/completions", json.dumps(body | {"stream": True}), {"Connection": "close"})
    return connection.getresponse()


def wait_until_blocked(running):
    """Waits until the server cannot write to a client, and the engine has paused that client's request."""

    def is_blocked():
        is_full = any(each.flow.write_paused for each in list(running.server.server_state.connections))
        requests = list(running.llm._scheduler.running)
        return is_full and requests and all(each.group.is_paused for each in requests)

    wait_until(is_blocked)


def is_on_event_loop():
    return asyncio._get_running_loop() is not None


def test_a_short_request_starts_at_once_beside_a_large_n(running, monkeypatch):
    monkeypatch.setattr(group, "MAX_UNREAD_TOKENS", 10**6)  # a pause would make room too
    steps, launch, submit = [], Engine._launch, running.llm.submit
    is_full, has_arrived = threading.Event(), threading.Event()

    def launch_and_wait(engine, step):
        """The first step that uses every row lasts until the short request has arrived."""
        if is_full.is_set():
            steps.append([request.sampling.max_tokens for request in engine.scheduler.requests_of(step)])
        elif len(step.sequences) == ROWS:
            is_full.set()
            has_arrived.wait(PATIENCE_S)
        return launch(engine, step)

    def submit_and_tell(prompt, sampling, deliver):
        cancel = submit(prompt, sampling, deliver)
        has_arrived.set()
        return cancel

    monkeypatch.setattr(Engine, "_launch", launch_and_wait)
    with open_stream(running, LONG | {"n": 16}):
        assert is_full.wait(PATIENCE_S)
        monkeypatch.setattr(running.llm, "submit", submit_and_tell)
        assert running.http.post("/v1/completions", json=SHORT).json()["usage"]["completion_tokens"] == 4
    assert steps[:4] == [[400, 400, 400, 4]] * 4


def test_a_prompt_is_checked_and_scored_once_for_all_its_choices(running, steps, monkeypatch):
    prompt, calls = list(range(10, 110)), []
    body = {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": 1, "seed": 1}
    tokenize, check = running.llm.tokenize, Sampling.__post_init__
    monkeypatch.setattr(running.llm, "tokenize", lambda prompt: calls.append("prompt") or tokenize(prompt))
    monkeypatch.setattr(Sampling, "__post_init__", lambda sampling: calls.append("sampling") or check(sampling))
    [single] = running.http.post("/v1/completions", json=body).json()["choices"]
    calls_for_one, calls[:], steps[:] = list(calls), [], []
    many = running.http.post("/v1/completions", json=body | {"n": 8}).json()["choices"]
    assert calls == calls_for_one
    assert sum(sum(step.values()) for step in steps) == 100 + 7 * (100 % 32)
    scores = [choice["logprobs"]["top_logprobs"][:100] for choice in (single, *many)]
    assert scores == [scores[0]] * 9 and all(scores[0][1:])


@pytest.mark.parametrize("stream", [False, True])
def test_an_echoed_prompt_is_encoded_once_and_in_batches(running, monkeypatch, stream):
    batches, to_json = [], large_json.to_json
    monkeypatch.setattr(large_json, "to_json", lambda value, **kw: batches.append(value) or to_json(value, **kw))
    body = {"prompt": [9] * 300, "echo": True, "logprobs": 2, "max_tokens": 0, "n": 4, "stream": stream}
    text = running.http.post("/v1/completions", json=body).text
    replies = [json.loads(event.removeprefix("data: ")) for event in text.split("\n\n")[: -2 if stream else 1]]
    tables = [choice["logprobs"] for reply in replies for choice in reply["choices"]]
    assert tables == [tables[0]] * 4 and [len(column) for column in tables[0].values()] == [300] * 4
    assert [len(batch) for batch in batches if isinstance(batch, list)] == [256, 44] * 4  # for each column


def test_an_unread_stream_pauses_frees_its_rows_and_resumes_when_read(running, steps):
    body = HEAVY | SEEDED | {"n": ROWS, "max_tokens": 150}
    with open_stream(running, body) as response:
        wait_until_blocked(running)
        others = [running.llm.stream("Other", Sampling(ignore_eos=True)) for _ in range(ROWS)]
        assert all(next(stream) for stream in others)
        assert running.llm.status()["waiting"] >= 1
        for stream in others:
            stream.close()
        own = [request for step in list(steps) for request in step if request.sampling.logprobs]
        assert len(own) < 300  # of 600. The socket's buffers hold about a hundred
        lines = response.read().decode().split("\n\n")
    assert lines[-2] == "data: [DONE]"
    choices = [json.loads(line.removeprefix("data: "))["choices"][0] for line in lines[:-2]]
    texts = ["".join(each["text"] for each in choices if each["index"] == index) for index in range(ROWS)]
    samplings = [Sampling(max_tokens=150, **SEEDED | {"seed": SEEDED["seed"] + index}) for index in range(ROWS)]
    assert texts == [expected.text for expected in running.llm.generate(["Hi"] * ROWS, samplings)]


def test_an_unread_stream_is_closed_after_the_timeout_in_server_ticks(running, monkeypatch):
    server, count_second = running.server, running.server.count_second
    monkeypatch.setattr(server, "count_second", lambda: None)

    def pass_seconds(seconds):
        async def count():
            for _ in range(seconds):
                count_second()
            return [each.transport.is_closing() for each in server.server_state.connections if each.flow.write_paused]

        return asyncio.run_coroutine_threadsafe(count(), loop).result()

    with open_stream(running, HEAVY) as response:
        wait_until_blocked(running)
        loop = next(iter(server.server_state.tasks)).get_loop()
        assert not any(pass_seconds(unread.UNREAD_SECONDS - 1))
        wait_until(lambda: not server.server_state.tasks or any(pass_seconds(unread.UNREAD_SECONDS + 1)))
        wait_until(lambda: not running.llm.status()["kv_tokens_used"])
        with pytest.raises((IncompleteRead, ConnectionResetError)):
            response.read()


def test_an_unread_python_stream_pauses_and_resumes_with_the_same_answer(running, steps):
    llm, sampling = running.llm, Sampling(max_tokens=50, **SEEDED)
    stream = llm.stream("Hi", sampling)
    pieces = [next(stream)]
    wait_until(lambda: not llm._loop._engine.busy)
    assert len(steps) <= 1 + group.MAX_UNREAD_TOKENS + 1  # one was read, and one was in a pending step
    before = llm.status()["preemptions"]
    expected = llm.generate(["Hi"] * ROWS, sampling)[0]
    assert llm.status()["preemptions"] == before + 1
    assert join([*pieces, *stream]).token_ids == expected.token_ids


def test_closing_a_paused_python_stream_frees_its_pages(running):
    stream = running.llm.stream("Hi", Sampling(ignore_eos=True))
    next(stream)
    wait_until(lambda: not running.llm._loop._engine.busy)
    assert running.llm.status()["kv_tokens_used"]
    stream.close()
    wait_until(lambda: not running.llm.status()["kv_tokens_used"])


def test_a_request_with_one_choice_passes_when_extra_choices_are_at_their_limit(running, monkeypatch):
    monkeypatch.setattr(generation, "MAX_EXTRA_CHOICES", 15)
    with open_stream(running, HEAVY | {"n": 16}):
        assert running.http.post("/v1/completions", json=SHORT | {"n": 2}).status_code == 429
        assert running.http.post("/v1/completions", json=SHORT).status_code == 200
    wait_until(lambda: not running.server.server_state.tasks)
    assert running.http.post("/v1/completions", json=SHORT | {"n": 16}).status_code == 200


def test_the_limit_on_requests_holds_when_they_arrive_at_once(running, monkeypatch):
    monkeypatch.setattr(generation, "MAX_OPEN_REQUESTS", 2)
    gate, submit = threading.Event(), running.llm.submit
    monkeypatch.setattr(running.llm, "submit", lambda *given: gate.wait(PATIENCE_S) and submit(*given))
    with ThreadPoolExecutor(8) as pool:
        replies = [pool.submit(running.http.post, "/v1/completions", json=SHORT) for _ in range(8)]
        wait_until(lambda: sum(reply.done() for reply in replies) >= 6)  # while none has reached the engine
        gate.set()
    assert sorted(reply.result().status_code for reply in replies) == [200] * 2 + [429] * 6


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompts_scores_and_a_stored_response_are_built_off_the_event_loop(running, monkeypatch, stream):
    on_loop, scored = [], SHORT | {"prompt": [5, 6, 7], "max_tokens": 2, "echo": True, "logprobs": 5}
    for class_ in (ChoiceBuilder, ResponseStore):
        monkeypatch.setattr(
            class_, "add", lambda *given, add=class_.add: on_loop.append(is_on_event_loop()) or add(*given)
        )
    running.http.post("/v1/completions", json=scored | {"stream": stream})
    running.http.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 2, "stream": stream})
    assert on_loop == [False] * (2 + stream)


@pytest.mark.slow
def test_long_held_back_text_is_parsed_off_the_event_loop(servers, say, monkeypatch):
    running, add, stretches = servers("qwen-xml"), Answer.add, []
    words = "a b c d " * 10
    monkeypatch.setattr("stoker.chat.answer._MANY_HELD_TOKENS", 16)
    say(running, f"<think>The tag `</think>` ends it. {words}")  # the parser cannot tell yet whether this tag is quoted

    def watched_add(answer, piece):
        known = len(answer._events)
        result = add(answer, piece)
        stretches.append((sum(len(event.text) for event in answer._events[known:]), is_on_event_loop()))
        return result

    monkeypatch.setattr(Answer, "add", watched_add)
    reply = running.client.chat.completions.create(model="tiny", messages=[{"role": "user", "content": "Hi"}])
    assert words.strip() in reply.choices[0].message.content
    characters, was_on_event_loop = max(stretches)
    assert characters >= len(words) - 8 and not was_on_event_loop
