import os
import signal
import sys

import numpy as np
import openai
import pytest

from stoker.server.listen import listen

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # openai marks Completions so


@pytest.mark.parametrize("host", ["127.0.0.1", " 127.0.0.1\r", "[127.0.0.1]"])
def test_port_in_use_is_reported_before_the_model_is_looked_for(stoker, host):
    with listen("127.0.0.1", 0) as holder:
        result = stoker("serve", "/no/such/folder", "--host", host, "--port", holder.getsockname()[1])
    assert result.exit_code == 1
    assert "is in use" in result.stderr


def test_serves_until_ctrl_c_even_with_a_stream_open(spawn, tiny_chat_model, monkeypatch):
    monkeypatch.setenv("STOKER_API_KEY", "wrong")  # the flag wins
    flags = ["--device", "cpu", "--port", 0, "--api-key", "secret", "--served-model-name", " mine\r"]
    process = spawn("serve", tiny_chat_model, *flags)
    address = next(line for line in process.stderr if line.startswith("Serving mine")).split()[-1]
    with openai.OpenAI(base_url=address, api_key="secret", max_retries=0) as client:
        assert [model.id for model in client.models.list()] == ["mine"]
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        with client.completions.create(model="mine", prompt="Hi", n=128, max_tokens=500, stream=True):
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=60) == 130
    refused, cut = process.stderr.read().splitlines()
    assert "GET /v1/models 401" in refused
    assert "#1 POST /v1/completions 200" in cut and "finish error" in cut and "has been closed" in cut


def test_the_environments_key_the_log_level_and_the_defaults_reach_the_server(spawn, tiny_chat_model, monkeypatch):
    monkeypatch.setenv("STOKER_API_KEY", "secret\r")
    flags = "--log-level", "WARNING", "--temp", 0.25, "--reasoning-budget", "2k", "--reasoning-preserve"
    process = spawn("serve", tiny_chat_model, "--device", "cpu", "--port", 0, "--served-model-name", "mine", *flags)
    address = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
    with openai.OpenAI(base_url=address, api_key="secret", max_retries=0) as client:
        assert [model.id for model in client.models.list()] == ["mine"]
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        client.completions.create(model="mine", prompt="Hi", max_tokens=1)
        props = client.get(address.replace("/v1", "/props"), cast_to=object)
    assert props["default_generation_settings"]["params"]["temperature"] == 0.25
    assert props["chat_defaults"]["reasoning_budget"] == 2048
    assert props["chat_defaults"]["chat_template_kwargs"]["preserve_thinking"]
    process.terminate()
    [only_line] = process.stderr.read().splitlines()
    assert "GET /v1/models 401" in only_line


@pytest.mark.slow
def test_a_config_file_sets_the_template_and_the_defaults_for_requests(spawn, tiny_chat_model, tmp_path):
    (tmp_path / "mine.jinja").write_text("{{ greeting }} {{ strftime_now('%Y') }} {{ messages[0].content }}")
    (tmp_path / "mine.toml").write_text(
        f'model = "{tiny_chat_model}"\ntemp = 0\nn-predict = 3\nchat-template-file = "mine.jinja"\n'
        'chat-template-date = 1999-12-31\n[chat-template-kwargs]\ngreeting = "Ahoy"'
    )
    process = spawn("serve", "--device", "cpu", "--port", 0, "--config", tmp_path / "mine.toml")
    address = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
    with openai.OpenAI(base_url=address, api_key="none", max_retries=0) as client:
        chat = client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hi"}])
        plain = client.completions.create(model="any", prompt="Ahoy 1999 Hi", temperature=0, max_tokens=3)
        assert chat.choices[0].message.content == plain.choices[0].text
        assert chat.usage.total_tokens == plain.usage.total_tokens
        assert client.completions.create(model="any", prompt="Hi", max_tokens=5).usage.completion_tokens == 5


@pytest.mark.parametrize("key", ["", " \r"])
def test_an_empty_key_in_the_environment_is_refused(stoker, monkeypatch, key):
    monkeypatch.setenv("STOKER_API_KEY", key)
    assert "STOKER_API_KEY is empty" in stoker("serve", "no-such-model", "--port", 0).stderr


@pytest.mark.parametrize(("flags", "named"), [(["--dialect", "qwen"], "qwen-xml"), (["--cors-origin", "a"], "scheme")])
def test_a_wrong_flag_is_refused_before_the_model_is_located(stoker, flags, named):
    assert named in stoker("serve", "no-such-model", *flags).stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_server_reports_its_last_window_and_leaves_its_trace(spawn, tiny_chat_model, tmp_path, stop):
    flags = ["--moe-cache-size", 4, "--moe-collect-stats", "--moe-record-trace", tmp_path / "run.npz"]
    process = spawn("serve", tiny_chat_model, "--device", "cpu", "--port", 0, *flags)
    address = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
    with openai.OpenAI(base_url=address, api_key="none", max_retries=0) as client:
        steps = client.completions.create(model="any", prompt="Hi there", max_tokens=9).usage.completion_tokens - 1
    process.send_signal(stop)
    assert f"MoE cache ({steps} decode steps)" in process.stderr.read()
    assert np.load(tmp_path / "run.npz")["experts"].shape == (steps, 3, 2)


def test_only_replicas_need_ray(stoker, monkeypatch):
    for name in ("ray", "ray.serve"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "stoker.cli.serve", raising=False)
    monkeypatch.delattr("stoker.cli.serve", raising=False)  # so that the package gets its own module back too
    monkeypatch.setattr(os, "environ", os.environ.copy())
    assert "--replicas" in stoker("serve", "--help").stdout
    assert "no folder" in stoker("serve", "no-such-model", "--port", 0).stderr
    assert ".[ray]" in stoker("serve", "no-such-model", "--port", 0, "--replicas", 2).stderr
