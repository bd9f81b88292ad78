"""The soak's ordinary clients. Each action sends a request, and raises unless it gets an answer or the proper error."""

import json
import random
import re
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPResponse
from typing import Any

from benchmarks.serving.soak_answers import IMAGE_TOKENS, TOLERANCE, KnownAnswer, image_part

Json = dict[str, Any]

CONTEXT = 2048
TIMEOUT_SECONDS = 300
_WORDS = ["coal", "grate", "boiler", "steam", "shovel", "ash", "Łódź", "炉", "fire", "valve", "the", "and"]
_CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Łódź"]}}, "required": ["city"]}
_TOOL = {"name": "weather", "parameters": _CITY | {"additionalProperties": False}, "strict": True}
_LAST_EVENTS = {
    "/v1/chat/completions": rb"data: \[DONE\]",
    "/v1/messages": rb"event: message_stop\n.*",
    "/v1/responses": rb"event: response\.(completed|incomplete)\n.*",
}


class SharedTexts:
    """The prefixes, turns and questions that all clients use. They are few, so the server's caches fill early."""

    def __init__(self, seed: int, answers: Sequence[KnownAnswer]) -> None:
        rng, self.answers = random.Random(seed), answers
        self.has_images = any(len(answer.messages[0]["content"]) > 1 for answer in answers)
        self.prefixes = [rng.choices(range(256), k=1500) for _ in range(24)]
        self.turns = [" ".join(rng.choices(_WORDS, k=rng.randrange(2, 36))) for _ in range(200)]


class Client:
    def __init__(self, port: int, shared: SharedTexts, seed: str) -> None:
        self._port, self._shared, self._rng = port, shared, random.Random(seed)
        self.actions: dict[Callable[[], None], int] = {
            self.complete: 30,
            self.overfill_kv_pool: 2,
            self.chat: 20,
            self.constrain: 8,
            self.check_answer: 12,
            self.score: 4,
            self.leave: 16,
            self.read_slowly: 4,
            self.send_bad_request: 14,
            self.watch: 4,
        } | ({self.show_new_image: 3} if shared.has_images else {})

    def pick(self) -> Callable[[], None]:
        return self._rng.choices(list(self.actions), list(self.actions.values()))[0]

    def complete(self) -> None:
        body = self._completion()
        usage = json.loads(self._request("/v1/completions", body))["usage"]
        expected = len(body["prompt"]), body["n"] * body["max_tokens"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == expected, usage

    def overfill_kv_pool(self) -> None:
        """Sends prompts that fit the KV pool together, with answers that do not, to force preemption."""
        prompts = [self._rng.choices(range(256), k=380) for _ in range(8)]
        reply = json.loads(self._request("/v1/completions", {"prompt": prompts, "max_tokens": 70, "ignore_eos": True}))
        assert reply["usage"]["completion_tokens"] == 8 * 70, reply["usage"]

    def chat(self) -> None:
        path, most = self._rng.choice(list(_LAST_EVENTS)), self._length(100)
        body = {"input" if "responses" in path else "messages": self._messages(), "stream": True}
        events = self._request(path, body | {"max_tokens": most, "max_output_tokens": most})
        assert re.fullmatch(_LAST_EVENTS[path], last := events.split(b"\n\n")[-2]), last

    def constrain(self) -> None:
        body = {"messages": self._messages(), "max_tokens": 200, "parallel_tool_calls": False}
        if calls := self._rng.random() < 0.5:
            body |= {"tools": [{"function": _TOOL}], "tool_choice": "required"}
        else:
            body |= {"structured_outputs": {"regex": "[0-9]{12}"}}
        message = json.loads(self._request("/v1/chat/completions", body))["choices"][0]["message"]
        text = message["tool_calls"][0]["function"]["arguments"] if calls else message["content"]
        assert re.fullmatch('{"city": "(Oslo|Łódź)"}' if calls else "[0-9]{12}", text), message

    def check_answer(self) -> None:
        known = self._rng.choice(self._shared.answers)
        body = {"messages": known.messages, "max_tokens": len(known.text), "logprobs": True}
        reply = self._request("/v1/chat/completions", body | {"structured_outputs": {"regex": known.text}})
        [choice] = json.loads(reply)["choices"]
        assert choice["message"]["content"] == known.text, choice["message"]
        error = known.error([token["logprob"] for token in choice["logprobs"]["content"]])
        assert error < TOLERANCE, f"the answer {known.text} is wrong by {error:.2f} nats"

    def show_new_image(self) -> None:
        body = {"messages": [{"role": "user", "content": [image_part(self._rng)]}], "max_tokens": 8, "ignore_eos": True}
        usage = json.loads(self._request("/v1/chat/completions", body))["usage"]
        assert usage["prompt_tokens"] > IMAGE_TOKENS and usage["completion_tokens"] == 8, usage

    def put_to_sleep(self) -> None:
        """The server refuses while it has requests, and those of clients that have just left may take a moment."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not json.loads(self._request("/is_sleeping", None))["is_sleeping"]:
            with closing(send(self._port, "/sleep", b"{}")) as connection:
                reply = connection.getresponse().read()
            assert time.monotonic() < deadline and re.search(b"is_sleeping|it has requests", reply), reply
            time.sleep(0.1)

    def score(self) -> None:
        prompt = self._prompt()[:600]
        reply = json.loads(
            self._request("/v1/completions", {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 1})
        )
        _, *scores = reply["choices"][0]["logprobs"]["token_logprobs"]
        assert len(scores) == len(prompt) - 1 and all(-9999 < score <= 0 for score in scores)

    def leave(self) -> None:
        """Disconnects halfway through the body, in the queue, or after a part of the answer."""
        body, when = json.dumps(self._completion() | {"stream": self._rng.random() < 0.7}).encode(), self._rng.random()
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode()
        with socket.create_connection(("127.0.0.1", self._port), TIMEOUT_SECONDS) as connection:
            connection.sendall(head + (body[: len(body) // 2] if when < 0.1 else body))
            if when < 0.5:
                time.sleep(self._rng.random())
            else:
                seen = b""
                while b"choices" not in seen:
                    seen += (more := connection.recv(256))
                    assert more, seen

    def read_slowly(self) -> None:
        """Pauses while reading an answer that is far larger than the sockets' buffers."""
        body = self._completion() | {"n": 1, "max_tokens": 60, "logprobs": 100, "stream": True}
        with self._send("/v1/completions", body) as response:
            events = response.read(2000)
            for _ in range(4):
                time.sleep(self._rng.random())
                events += response.read(2000)
            events += response.read()
        assert events.count(b"text_completion") == 60 and events.endswith(b"[DONE]\n\n"), events[-200:]

    def send_bad_request(self) -> None:
        good = {"messages": self._messages(), "max_tokens": 5}
        mistakes: list[tuple[str, Json | bytes, int]] = [
            ("/v1/chat/completions", json.dumps(good).encode()[:-9], 400),
            ("/v1/chat/completions", b"\xff\xfe{\0}\0", 400),
            ("/v1/chat/completions", good | {"temperature": -1}, 400),
            ("/v1/chat/completions", good | {"structured_outputs": {"regex": "(["}}, 400),
            ("/v1/chat/completions", good | {"logit_bias": {"99999999": 1}}, 400),
            ("/v1/messages", good | {"messages": [{"role": "robot"}]}, 400),
            ("/v1/responses", {"input": "Hi", "previous_response_id": "gone"}, 400),
            ("/v1/completions", {"prompt": [5] * CONTEXT}, 400),
            ("/v1/completions", {"prompt": [[5], [-1]]}, 400),
            ("/v1/embeddings", good, 404),
        ]
        assert json.loads(self._request(*self._rng.choice(mistakes)))["error"]["message"]

    def watch(self) -> None:
        assert self._request(self._rng.choice(["/health", "/metrics", "/page/figures"]), None)

    def _length(self, most: int) -> int:
        return round(most ** self._rng.random())

    def _prompt(self) -> list[int]:
        shared = self._rng.choice([0, self._length(1500), self._rng.randrange(1500), 1500])
        return self._rng.choice(self._shared.prefixes)[:shared] + self._rng.choices(range(256), k=self._length(200))

    def _completion(self) -> Json:
        extras: list[Json] = [{"temperature": 0}, {"top_p": 0.9}, {"frequency_penalty": 0.5}, {"logprobs": 2}]
        body = {"prompt": self._prompt(), "max_tokens": self._length(300), "n": self._rng.choice([1, 1, 1, 3])}
        return body | self._rng.choice(extras) | {"ignore_eos": True, "seed": self._rng.getrandbits(32)}

    def _messages(self) -> list[Json]:
        first, count = 7 * self._rng.randrange(28), self._rng.choice([1, 3, 5])
        texts = [*self._shared.turns[first : first + count - 1], self._rng.choice(self._shared.turns)]
        return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]

    def _request(self, path: str, body: Json | bytes | None, status: int = 200) -> bytes:
        with self._send(path, body, status) as response:
            return response.read()

    @contextmanager
    def _send(self, path: str, body: Json | bytes | None, status: int = 200) -> Iterator[HTTPResponse]:
        with closing(send(self._port, path, body)) as connection:
            response = connection.getresponse()
            assert response.status == status, (path, response.status, response.read())
            yield response


def send(port: int, path: str, body: Json | bytes | None) -> HTTPConnection:
    """Sends a request on a new connection, whose buffer is small so that the server feels a slow reader."""
    connection = HTTPConnection("127.0.0.1", port)
    connection.sock = socket.socket()
    connection.sock.settimeout(TIMEOUT_SECONDS)
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
    connection.sock.connect(("127.0.0.1", port))
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request("POST" if data else "GET", path, data)
    return connection
