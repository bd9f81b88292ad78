"""`stoker launch`, with stand-ins for the clients. tests/clients runs the real ones."""

import inspect
import json
import os
import re
import signal
import socket
import threading
import tomllib
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from stoker.cli.clients import discover
from stoker.cli.launch import DEFAULT_URL, Client
from stoker.cli.serve import serve
from tests.server.conftest import serving

KEY, NAME = "sesame", 'C:\\models\\"🦙" 1.5'


@pytest.fixture(scope="module")
def address(tiny_model):
    with serving(tiny_model, api_key=KEY, name=NAME) as running:
        yield str(running.http.base_url).rstrip("/")


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    """Puts a stand-in for each client on the PATH. It prints its last argument, and exits with status 7."""
    for name in Client:
        (tmp_path / name).write_text('#!/bin/sh\nfor last; do :; done\necho "$last"\nexit 7\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("OPENCODE_CONFIG_CONTENT", "no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "")
    return tmp_path


@pytest.fixture
def launch(stoker, monkeypatch):
    """Runs `stoker launch` in this process. The result has the started client's `arguments` and `environment`."""
    started = {}
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(os, "execve", lambda _, argv, env: started.update(arguments=argv[1:], environment=env))

    def launch(*args):
        result = stoker("launch", *args)
        vars(result).update(started)
        return result

    return launch


@pytest.fixture
def other_server():
    """Starts a server that answers every request with this status and body, once `ready` is set."""

    def start(status, body, ready=None):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                if ready:
                    ready.wait()
                self.send_response(status)
                self.end_headers()
                self.wfile.write(body.encode())

        server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        stack.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    with ExitStack() as stack:
        yield start


def card(context):
    return json.dumps({"data": [{"id": "m", "max_model_len": context}]})


def assert_one_message(result, named):
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.count("Error: ") == 1
    assert named in result.stderr


def test_the_process_becomes_the_client_without_importing_torch(spawn, address, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    monkeypatch.setenv("STOKER_API_KEY", KEY)
    process = spawn("launch", "codex", "--url", address, "--", "exec", "--url")
    output, log = process.communicate(timeout=60)
    imported = re.findall(r"\| +(\S+)", log)
    assert (process.returncode, output) == (7, "--url\n")
    assert "typer" in imported
    assert "torch" not in imported


def test_the_default_url_matches_serves_defaults():
    flags = inspect.signature(serve).parameters
    assert f"http://{flags['host'].default}:{flags['port'].default}" == DEFAULT_URL


@pytest.mark.parametrize("form", ["http://{}", "http://{}/", "http://{}/v1", "http://{}/v1/", "{}", "HTTP://{}"])
def test_the_url_may_be_typed_in_several_forms(launch, address, form):
    result = launch("claude", "--url", form.format(address.removeprefix("http://")), "--api-key", KEY)
    assert result.environment["ANTHROPIC_BASE_URL"] == address


@pytest.mark.parametrize("client", Client)
def test_the_key_is_in_the_environment_only(launch, address, client):
    result = launch(client, "--url", address, "--api-key", KEY, "--", "--help", "two words")
    assert result.arguments[-2:] == ["--help", "two words"]
    assert KEY not in str(result.arguments)
    assert KEY in str(result.environment)


@pytest.mark.parametrize(("context", "output"), [(65536, 16384), (262144, 32000)])
def test_claude_gets_the_limits_and_none_of_the_users_credentials(launch, other_server, monkeypatch, context, output):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "private")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "private")
    result = launch("claude", "--url", other_server(200, card(context)))
    overrides = json.loads(result.arguments[1])
    limits = overrides["env"]
    assert overrides["permissions"]["disableAutoMode"] == "disable"
    assert limits["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == str(context)
    assert limits["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] == str(output)
    assert result.environment["ANTHROPIC_MODEL"] == result.environment["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == "m"
    assert "private" not in result.environment.values()
    assert "Warning" not in result.stderr


def test_codex_gets_an_awkward_model_name_as_valid_toml(launch, address):
    config = tomllib.loads("\n".join(launch("codex", "--url", address, "--api-key", KEY).arguments[1::2]))
    assert (config["model"], config["model_context_window"]) == (NAME, 512)
    assert config["model_providers"][config["model_provider"]]["base_url"] == f"{address}/v1"


def test_opencode_keeps_the_users_inline_settings(launch, address, monkeypatch):
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", '{"permission": "ask", "model": "other/model"}')
    result = launch("opencode", "--url", address, "--api-key", KEY)
    config = json.loads(result.environment["OPENCODE_CONFIG_CONTENT"])
    assert (config["permission"], config["model"]) == ("ask", f"stoker/{NAME}")
    assert config["provider"]["stoker"]["models"][NAME]["limit"] == {"context": 512, "output": 128}

    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", "[")
    assert_one_message(launch("opencode", "--url", address, "--api-key", KEY), "OPENCODE_CONFIG_CONTENT")


def test_a_small_context_gets_a_warning(launch, address):
    result = launch("claude", "--url", address, "--api-key", KEY)
    assert result.exit_code == 0
    assert "--max-model-len" in result.stderr


def test_a_proxy_is_not_used_for_this_machine(launch, address, other_server, monkeypatch):
    monkeypatch.setenv("http_proxy", other_server(502, ""))
    monkeypatch.setenv("NO_PROXY", "intranet")
    monkeypatch.setattr("urllib.request._opener", None)  # the cached opener remembers the old proxies
    environment = launch("claude", "--url", address, "--api-key", KEY).environment
    assert environment["no_proxy"] == environment["NO_PROXY"] == "intranet,127.0.0.1"


def test_launch_waits_for_a_server_that_is_loading(launch, other_server, monkeypatch):
    said = threading.Event()
    monkeypatch.setattr(discover, "_FIRST_TRY_SECONDS", 0.2)
    monkeypatch.setattr(discover.log, "info", lambda _: said.set())
    assert launch("claude", "--url", other_server(200, card(65536), said)).environment["ANTHROPIC_MODEL"] == "m"


def test_a_missing_client_gets_its_install_command(launch, programs):
    (programs / "codex").unlink()
    assert_one_message(launch("codex"), "npm install -g @openai/codex")


def test_a_client_that_cannot_run_gets_its_install_command(spawn, programs, other_server):
    (programs / "opencode").write_text("Not a program.")
    process = spawn("launch", "opencode", "--url", other_server(200, card(65536)))
    assert "npm install -g opencode-ai" in process.communicate(timeout=60)[1]
    assert process.returncode == 1


def test_a_missing_server_gets_the_serve_command(launch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert_one_message(launch("claude", "--url", f"127.0.0.1:{unused.getsockname()[1]}"), "stoker serve MODEL")


@pytest.mark.parametrize(("key", "named"), [("", "needs an API key"), ("wrong", "refused"), ("a\nb", "--api-key")])
def test_a_wrong_api_key_is_explained(launch, address, key, named):
    assert_one_message(launch("claude", "--url", address, "--api-key", key), named)


@pytest.mark.parametrize("url", ["", "ftp://127.0.0.1", "127.0.0.1:port", "http://[::1", "http://me:pw@127.0.0.1"])
def test_a_malformed_url_is_refused(launch, url):
    assert_one_message(launch("claude", "--url", url), "--url must be")


@pytest.mark.parametrize(
    ("status", "body", "named"),
    [
        (200, "<html>", "not a Stoker server"),
        (200, '{"data": [{"id": "m"}]}', "not a Stoker server"),
        (404, "", "Check --url"),
        (403, '{"error": {"message": "Start it with --allowed-host NAME."}}', "--allowed-host"),
    ],
)
def test_an_unexpected_reply_from_the_server_is_explained(launch, other_server, status, body, named):
    assert_one_message(launch("claude", "--url", other_server(status, body)), named)
