import functools
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import anthropic
import httpx
import openai
import pytest

from stoker import LLM
from stoker.server.access import Access
from stoker.server.listen import Server, listen, url
from tests.support.scripted import script


@dataclass
class RunningServer:
    llm: LLM
    server: Server
    client: openai.OpenAI
    http: httpx.Client  # for what the openai package will not send
    claude: anthropic.Anthropic


@contextmanager
def serving(model, api_key=None, name="tiny", hosts=(), origins=(), dialect="auto", defaults=None, **options):
    with listen("127.0.0.1", 0) as listener, LLM(model, device="cpu", **options) as llm:
        address = url(listener)
        server = Server(llm, name, Access.of(api_key, hosts, origins), dialect, defaults)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with (
                openai.OpenAI(
                    base_url=f"{address}/v1", api_key=api_key or "none", max_retries=0, timeout=120
                ) as client,
                httpx.Client(base_url=address, timeout=120) as http,
                anthropic.Anthropic(base_url=address, api_key=api_key or "none", max_retries=0, timeout=120) as claude,
            ):
                yield RunningServer(llm, server, client, http, claude)
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def running(tiny_chat_model):
    with serving(tiny_chat_model) as running:
        yield running


@pytest.fixture(scope="module")
def servers(chat_models):
    """Returns a function from a dialect to its server, which is started once."""
    with ExitStack() as stack:
        yield functools.cache(lambda dialect: stack.enter_context(serving(chat_models(dialect))))


@pytest.fixture
def say(monkeypatch):
    """Scripts a server's model to give these answers in order. Returns a list that fills with the prompts it reads."""

    def say(running, *answers):
        prompts = []
        script(monkeypatch, running.llm, lambda prompt: prompts.append(prompt) or answers[len(prompts) - 1])
        return prompts

    return say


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
