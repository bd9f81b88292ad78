"""A client that leaves cancels its request, and an engine that stops ends its streams with an error."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import openai
import pytest

from stoker import EngineError, Output

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # openai says so of Completions

PATIENCE_S = 60  # reached only by a test that fails


class SilentEngine:
    """Drops every piece between the engine and the server, so that a request stays open however fast it runs."""

    def __init__(self, llm, monkeypatch):
        self.started, self.cancelled = threading.Semaphore(0), threading.Semaphore(0)
        self.deliver = None
        self._submit = llm.submit
        monkeypatch.setattr(llm, "submit", self.submit)

    def submit(self, prompt, sampling, deliver):
        cancel = self._submit(prompt, sampling, lambda piece: None)
        self.deliver = deliver
        self.started.release()
        return lambda: (cancel(), self.cancelled.release())


@pytest.mark.parametrize("stream", [False, True])
def test_client_that_leaves_cancels_every_choice(http, llm, monkeypatch, stream):
    engine = SilentEngine(llm, monkeypatch)
    connection = HTTPConnection(http.base_url.host, http.base_url.port)
    connection.request("POST", "/v1/completions", json.dumps({"prompt": "Hi", "n": 2, "stream": stream}))
    assert all(engine.started.acquire(timeout=PATIENCE_S) for _ in range(2))
    assert not engine.cancelled.acquire(blocking=False)
    connection.close()
    assert all(engine.cancelled.acquire(timeout=PATIENCE_S) for _ in range(2))


def test_backlog_is_not_written_to_a_client_that_has_left(running, monkeypatch, caplog):
    engine, resume = SilentEngine(running.llm, monkeypatch), threading.Event()
    connection = HTTPConnection(running.http.base_url.host, running.http.base_url.port)
    connection.request("POST", "/v1/completions", json.dumps({"prompt": "Hi", "stream": True}))
    response = connection.getresponse()
    next(iter(running.server.server_state.tasks)).get_loop().call_soon_threadsafe(resume.wait)
    for _ in range(50):
        engine.deliver(Output(text="word ", token_ids=[1]))
    response.close()
    connection.close()
    resume.set()
    assert engine.cancelled.acquire(timeout=PATIENCE_S)
    # asyncio warns of the fifth write to a lost connection, and of each one after.
    assert [record.message for record in caplog.records if record.levelname != "INFO"] == []


def test_engine_failure_ends_a_stream_with_an_error(client, llm, monkeypatch):
    engine = SilentEngine(llm, monkeypatch)
    stream = client.completions.create(model="tiny", prompt="Hi", stream=True)
    engine.deliver(EngineError("The device is gone."))
    with pytest.raises(openai.APIError, match="The device is gone"):
        list(stream)


def test_shutdown_ends_an_open_stream_with_an_error(serve, tiny_chat_model):
    running = serve(tiny_chat_model)
    fields = {"n": 128, "max_tokens": 500, "extra_body": {"ignore_eos": True}}
    stream = running.client.completions.create(model="tiny", prompt="Hi", stream=True, **fields)
    running.server.should_exit = True
    with pytest.raises(openai.APIError) as raised:
        list(stream)
    assert raised.value.type == "server_error"


def test_concurrent_clients_each_get_their_own_answer(client):
    def ask(length):
        reply = client.completions.create(
            model="tiny", prompt=f"{length}:", max_tokens=length, temperature=0, echo=True
        )
        return reply.choices[0].text.partition(":")[0], reply.usage.completion_tokens

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(1, 13))) == [(str(length), length) for length in range(1, 13)]
