"""Streams completions from a server on this machine, and prints one JSON object of timings."""

import argparse
import http.client
import json
import random
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise

PROMPT_TOKENS = 128
_STREAM_TOKENS = 16384  # more than they get to make
_UNDER_WAY_TOKENS = 8


@dataclass(frozen=True)
class Client:
    port: int
    vocabulary: int

    def stream(self, prompt_tokens: int, tokens: int) -> Iterator[float]:
        """When each token of the answer to a random prompt arrives."""
        prompt = random.choices(range(self.vocabulary), k=prompt_tokens)
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                for line in response:
                    if b'"choices"' in line:
                        yield time.perf_counter()
                    elif line.strip() not in (b"", b"data: [DONE]") and not line.startswith(b":"):
                        raise RuntimeError(f"The server answered {response.status}: {line.decode()}")

    def first_token(self, prompt_tokens: int) -> tuple[float, float]:
        """When it was asked for, and when it came."""
        asked = time.perf_counter()
        [came] = self.stream(prompt_tokens, 1)
        return asked, came


def alone(client: Client, tokens: int) -> dict[str, object]:
    stamps = list(client.stream(PROMPT_TOKENS, tokens))[max(1, tokens // 4) - 1 :]
    return {"tok_s": (len(stamps) - 1) / (stamps[-1] - stamps[0])}


def crowded(client: Client, long_tokens: int, streams: int, every_seconds: float) -> dict[str, object]:
    """While one long prompt goes in, `streams` others decode, and short prompts are sent one after another."""
    stamps: list[list[float]] = [[] for _ in range(streams)]
    over = threading.Event()

    def follow(seen: list[float]) -> None:
        for stamp in client.stream(PROMPT_TOKENS, _STREAM_TOKENS):
            seen.append(stamp)
            if over.is_set():
                return
        raise RuntimeError("A stream ended before the long prompt did.")

    with ThreadPoolExecutor(streams + 1) as pool:
        try:
            following = [pool.submit(follow, seen) for seen in stamps]
            while min(map(len, stamps)) < _UNDER_WAY_TOKENS and not any(map(Future.done, following)):
                time.sleep(0.01)
            long, shorts = pool.submit(client.first_token, long_tokens), []
            while not wait([long], every_seconds).done:
                shorts.append(client.first_token(PROMPT_TOKENS))
        finally:
            over.set()
    for each in following:
        each.result()
    sent, answered = long.result()
    pauses = [later - earlier for seen in stamps for earlier, later in pairwise(seen) if later > sent]
    return {
        "long_tokens": long_tokens,
        "long_ttft_s": round(answered - sent, 2),
        "streams": streams,
        "longest_pause_s": round(max(pauses), 3),
        "short_ttft_s": [round(came - asked, 2) for asked, came in shorts],
        "overtaking": sum(came < answered for _, came in shorts),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("vocabulary", type=int)
    parser.add_argument("scene", choices=("alone", "crowded"))
    parser.add_argument("tokens", type=int, help="of the answer if alone, and otherwise of the long prompt")
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--every", type=float, default=2.0, help="seconds between short prompts")
    args = parser.parse_args()
    client = Client(args.port, args.vocabulary)
    is_alone = args.scene == "alone"
    print(
        json.dumps(alone(client, args.tokens) if is_alone else crowded(client, args.tokens, args.streams, args.every))
    )


if __name__ == "__main__":
    main()
