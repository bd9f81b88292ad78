"""Decode speed at batch 1 under a grammar, as a share of free speed, on workload G.

It starts `stoker serve` and sends the cases in rotation. Speeds are the server's own, from /metrics, and leave out the
first token. Flags that are not listed here go to the server; with --moe-collect-stats each case shows its miss rate.

A grammar changes which tokens are chosen, and so which experts miss. To keep the comparison fair, every grammar here
allows nearly every token, and answers are sampled at temperature 1 with a new seed each. All cases then draw their
tokens from the same distribution.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import threading
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

from prometheus_client.parser import text_string_to_metric_families

_WORKLOAD_G = ["--moe-cache-rate", "0.2214", "--no-moe-prefetch", "--num-tokens", "32768"]
_ATTEMPTS = 5  # a random model ends an answer early now and then, and that run is repeated

_SCHEMA = {
    "type": "object",
    "properties": {"text": {"type": "string"}},
    "required": ["text"],
    "additionalProperties": False,
}
_JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "story", "strict": True, "schema": _SCHEMA}}
_TOOL = {"type": "function", "function": {"name": "save", "strict": True, "parameters": _SCHEMA}}
# These are each case's fields in the request.
CASES: dict[str, dict[str, Any]] = {
    "free": {},
    "regex": {"guided_regex": "[A-Za-z ]+"},
    # llguidance reuses a mask while its state stays the same. A count changes the state at every token, so each mask
    # here walks most of the vocabulary, which is the costly case.
    "counted_regex": {"guided_regex": "[A-Za-z ]{1,20000}"},
    "json_schema": {"response_format": _JSON_FORMAT},
    "strict_tool": {"tools": [_TOOL], "tool_choice": "required"},
    "thinking": {"response_format": _JSON_FORMAT, "chat_template_kwargs": {"enable_thinking": True}},
}


class Run(NamedTuple):
    tok_s: float
    miss_rate: float | None


class Client:
    def __init__(self, url: str) -> None:
        self._url = url
        self._http = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self._seeds = count()

    def measure(self, case: str, tokens: int) -> Run:
        """Times one answer that has all of its `tokens`, and that thinks throughout or not at all."""
        for _ in range(_ATTEMPTS):
            before, answer = self._metrics(), self._answer(case, tokens)
            added = {name: value - before.get(name, 0) for name, value in self._metrics().items()}
            only_thought = bool(answer["message"].get("reasoning_content")) and not answer["message"]["content"]
            if added["vllm:generation_tokens_total"] == tokens and only_thought == (case == "thinking"):
                lookups = added.get("stoker:expert_lookups_total")
                return Run(
                    (tokens - 1) / added["vllm:inter_token_latency_seconds_sum"],
                    added["stoker:expert_misses_total"] / lookups if lookups else None,
                )
        sys.exit(f"In case {case}, no answer ran for {tokens} tokens as it should. Is the model workload G?\n{answer}")

    def _answer(self, case: str, tokens: int) -> dict[str, Any]:
        body = {
            "messages": [{"role": "user", "content": "Tell a story."}],
            "chat_template_kwargs": {"enable_thinking": False},
            "max_tokens": tokens,
            "temperature": 1,
            "top_k": -1,
            "top_p": 1,
            "seed": next(self._seeds),
        }
        data, headers = json.dumps(body | CASES[case]).encode(), {"Content-Type": "application/json"}
        with self._http.open(urllib.request.Request(f"{self._url}/v1/chat/completions", data, headers)) as response:
            return json.load(response)["choices"][0]

    def _metrics(self) -> dict[str, float]:
        with self._http.open(f"{self._url}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return {sample.name: sample.value for family in families for sample in family.samples}


@contextmanager
def serving(model: str, flags: list[str]) -> Iterator[str]:
    """Runs `stoker serve` on a free port of this machine, and yields its URL."""
    command = [sys.executable, "-m", "stoker", "serve", model, *flags, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            for line in server.stderr:
                sys.stderr.write(line)
                if found := re.match(r"Serving .* at (http://\S+)/v1", line):
                    threading.Thread(target=server.stderr.read, daemon=True).start()  # a full pipe would stall it
                    yield found[1]
                    return
            sys.exit("The server did not start.")
        finally:
            server.terminate()


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model", help="the file that `python -m benchmarks random-gguf` wrote")
    parser.add_argument("--tokens", type=int, default=384, help="the length of each answer")
    parser.add_argument("--repeats", type=int, default=5, help="timed answers in each case, after an untimed one")
    args, server_flags = parser.parse_known_args(argv)
    if args.tokens < 2 or args.repeats < 1:
        parser.error("--tokens must be 2 or more, and --repeats 1 or more")

    with serving(args.model, [*_WORKLOAD_G, *server_flags]) as url:
        client = Client(url)
        _, *rounds = [{case: client.measure(case, args.tokens) for case in CASES} for _ in range(1 + args.repeats)]
        for case in CASES:
            miss_rates = [rate for runs in rounds if (rate := runs[case].miss_rate) is not None]
            figures = {
                "case": case,
                "tok_s": round(statistics.median(runs[case].tok_s for runs in rounds), 1),
                "of_free": round(statistics.median(runs[case].tok_s / runs["free"].tok_s for runs in rounds), 3),
                "miss_rate": round(statistics.median(miss_rates), 4) if miss_rates else None,
                "runs_tok_s": [round(runs[case].tok_s, 1) for runs in rounds],
            }
            print(json.dumps(figures), flush=True)
