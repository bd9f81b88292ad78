import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import httpx
import openai
import pytest

from stoker import LLM
from stoker.server.listen import Server, listen, url


@dataclass
class Running:
    llm: LLM
    server: Server
    client: openai.OpenAI
    http: httpx.Client  # for what the openai package will not send


@contextmanager
def serving(model, api_key=None, name="tiny", **options):
    with listen("127.0.0.1", 0) as listener, LLM(model, device="cpu", **options) as llm:
        address = url(listener)
        server = Server(llm, name, api_key)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with (
                openai.OpenAI(
                    base_url=f"{address}/v1", api_key=api_key or "none", max_retries=0, timeout=120
                ) as client,
                httpx.Client(base_url=address, timeout=120) as http,
            ):
                yield Running(llm, server, client, http)
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def running(tiny_chat_model):
    with serving(tiny_chat_model) as running:
        yield running


@pytest.fixture
def serve():
    """Starts servers for a test that needs other settings, or that stops them."""
    with ExitStack() as stack:
        yield lambda model, **settings: stack.enter_context(serving(model, **settings))


@pytest.fixture
def client(running):
    return running.client


@pytest.fixture
def http(running):
    return running.http


@pytest.fixture
def llm(running):
    return running.llm
