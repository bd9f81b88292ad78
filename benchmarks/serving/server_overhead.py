"""Measures the server's time on a long conversation that it has seen before, up to the start of its prefill.

    python -m benchmarks server-overhead --tokens 100000

The model is Granite's tokenizer and template over one small random layer, so that the first prefill is quick. The
time runs from sending the request to the launch of its first step: HTTP, JSON, the template, tokenizing, and finding
the prefix.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import threading
import time
import urllib.request
from pathlib import Path
from typing import Any
from unittest.mock import patch

from huggingface_hub import hf_hub_download

import stoker
from stoker.engine.model_runner import ModelRunner
from stoker.server.limits.allocator import use_trimmable_heap
from stoker.server.listen import Server, listen, url

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_SMALL = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
_TURN_CHARACTERS, _REPEATS = 2000, 15
_APIS = {"/v1/chat/completions": "messages", "/v1/messages": "messages", "/v1/responses": "input"}


def small_model(folder: Path) -> Path:
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(MODEL, name), folder / name)
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())
    (folder / "config.json").write_text(json.dumps(config | _SMALL | {"intermediate_size": 64}))
    return folder


def conversation(llm: stoker.LLM, tokens: int) -> list[dict[str, str]]:
    """Returns chat turns that quote Stoker's own source."""
    text = "".join(path.read_text() for path in sorted(Path(stoker.__file__).parent.rglob("*.py")))
    messages: list[dict[str, str]] = []
    while tokens > 0 or len(messages) % 2:
        content, text = text[:_TURN_CHARACTERS], text[_TURN_CHARACTERS:]
        messages.append({"role": ("user", "assistant")[len(messages) % 2], "content": content})
        tokens -= len(llm.tokenize(content))
    return messages


def seconds_to_launch(address: str, body: dict[str, Any]) -> float:
    launches, launch, data = [], ModelRunner.forward, json.dumps(body).encode()

    def timed(*arguments: Any) -> Any:
        launches.append(time.perf_counter())
        return launch(*arguments)

    with patch.object(ModelRunner, "forward", timed):
        began = time.perf_counter()
        urllib.request.urlopen(address, data).read()
    return launches[0] - began


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=100_000)
    tokens = parser.parse_args(argv).tokens
    use_trimmable_heap()
    with tempfile.TemporaryDirectory() as folder, listen("127.0.0.1", 0) as listener:
        llm = stoker.LLM(small_model(Path(folder)), device="cpu", random_weights=True, num_tokens=tokens + 16384)
        server, history = Server(llm, "small"), conversation(llm, tokens)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        results = {}
        for path, key in _APIS.items():
            turns = ([*history, {"role": "user", "content": f"Question {n}?"}] for n in range(_REPEATS + 1))
            bodies = ({key: turn, "max_tokens": 1, "max_output_tokens": 1} for turn in turns)
            first, *later = (1000 * seconds_to_launch(url(listener) + path, body) for body in bodies)
            results[path] = {"first_ms": round(first, 1), "later_ms": round(statistics.median(later), 1)}
        print(json.dumps({"tokens": len(llm.tokenize(history)), **results}))
        server.should_exit = True
        thread.join()
