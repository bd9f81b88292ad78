"""llama-server and Stoker serve the same file, and report the same figures under the same names."""

import json
import subprocess
import time
from contextlib import suppress

import httpx
import pytest

from tests.server.conftest import serving
from tests.support.models.gguf_files import byte_level_vocabulary, convert

pytestmark = pytest.mark.slow

CHAT = {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Tell me more. " * 9}]}


@pytest.fixture(scope="module")
def both(llama_cpp, tiny_chat_model, tmp_path_factory):
    """Clients of Stoker and of llama-server."""
    folder, contents = tmp_path_factory.mktemp("both"), convert(tiny_chat_model)
    contents.values |= byte_level_vocabulary(tiny_chat_model, "refact")
    [model] = contents.write(folder / "tiny.gguf")
    flags = "-m", model, "--host", folder / "s.sock", "-c", "512", "-np", "1", "-t", "1", "--no-warmup", "--offline"
    with (
        subprocess.Popen([llama_cpp.server, *flags]) as process,
        httpx.Client(
            transport=httpx.HTTPTransport(uds=str(flags[3])), base_url="http://localhost", timeout=240
        ) as http,
    ):
        try:
            deadline = time.monotonic() + 240
            while not is_ready(http):
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            with serving(model, max_running_requests=1) as running:
                yield running.http, http
        finally:
            process.kill()


def is_ready(http):
    with suppress(httpx.ConnectError):
        return http.get("/v1/health").is_success


def test_progress_and_timings_have_the_same_names_and_counts(both):
    def read(http):
        body = CHAT | {"stream": True, "return_progress": True, "max_tokens": 4, "logit_bias": {"0": -100}}
        lines = http.post("/chat/completions", json=body | {"temperature": 0}).raise_for_status().text.splitlines()
        chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        progress, timings = (
            [each["prompt_progress"] for each in chunks if "prompt_progress" in each],
            chunks[-1]["timings"],
        )
        counts = [timings[name] for name in ("cache_n", "prompt_n", "predicted_n")]
        return timings.keys(), counts, progress[0] | {"time_ms": 0}, progress[-1] | {"time_ms": 0}

    ours, theirs = map(read, both)
    assert ours == theirs


def test_apply_template_and_props_agree(both):
    ours, theirs = (http.post("/apply-template", json=CHAT).json() for http in both)
    assert ours == theirs and "Be brief." in ours["prompt"]
    ours, theirs = (http.get("/props").json() for http in both)
    del ours["chat_defaults"]
    assert names(ours) <= names(theirs)
    for name in ("total_slots", "model_path", "bos_token", "eos_token"):
        assert ours[name] == theirs[name]
    assert ours["default_generation_settings"]["n_ctx"] == theirs["default_generation_settings"]["n_ctx"]


def names(value, path=()):
    """Returns the path to every member of nested objects."""
    members = value.items() if isinstance(value, dict) else ()
    return {path}.union(*(names(member, (*path, name)) for name, member in members))
