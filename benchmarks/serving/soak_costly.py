"""The soak's costly clients, whose requests are long, wide, deep or many.

Each action returns if it got the right answer, and raises `Refused` at a 4xx that names a limit. Anything else is a
fault. A refusal is cheap, so an action with a size beyond a limit alternates it with a size within the limit.
"""

import json
import random
import re
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from http.client import HTTPConnection, HTTPResponse
from typing import Any

from benchmarks.serving.soak_clients import Json, send

DESCRIPTORS = 1024  # the soft limit with which the server starts, as is usual on Linux
_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_HELLO = [{"role": "user", "content": "Hello"}]
_LIMIT = re.compile(r"(?=.*\d).*\b(limit|maximum|at most)\b", re.DOTALL)
_ONE_FLOOD = threading.Lock()  # so that the number of connections is the one stated


class Refused(Exception):
    """The server has named the limit that a request is beyond."""


class CostlyClient:
    def __init__(self, port: int, seed: str, stall_seconds: float) -> None:
        self._port, self._rng, self._stall_seconds = port, random.Random(seed), stall_seconds
        self._uses = Counter[tuple[int, int]]()
        self.actions: list[Callable[[], None]] = [
            self.chained_references,
            self.many_connections,
            self.many_scores,
            self.ambiguous_regex,
            self.many_stop_tokens,
            self.long_text,
            self.long_chat,
            self.leave_large_schemas,
            self.many_messages,
            self.large_ignored_field,
            self.many_choices,
            self.unread_stream,
            self.many_tool_results,
        ]

    def chained_references(self) -> None:
        """Forces a tool whose schema is a chain of 1,000 `$ref`s."""
        length = self._alternate(1000, 30)
        links: Json = {
            f"d{at}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{at + 1}"}}} for at in range(length)
        }
        schema = links["d0"] | {"$defs": links | {f"d{length}": {"type": "null"}}, "title": self._unique()}
        body = {
            "messages": _HELLO,
            "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
            "tool_choice": "required",
            "chat_template_kwargs": {"hide_tools": True},
            "max_tokens": 4,
        }
        assert self._request(_CHAT, body)["usage"]["completion_tokens"] == 4

    def many_connections(self) -> None:
        """Opens more connections at once than the usual limit on descriptors allows. Each closes after its reply."""
        refusal, body = None, {"prompt": [1], "max_tokens": 1, "ignore_eos": True}
        with _ONE_FLOOD, ExitStack() as stack:
            waiting = [stack.enter_context(self._open(_COMPLETIONS, body)) for _ in range(DESCRIPTORS + 76)]
            for connection in waiting:
                try:
                    assert json.load(_accepted(connection))["usage"]["completion_tokens"] == 1
                except Refused as error:
                    refusal = error
                connection.close()
        if refusal:
            raise refusal

    def many_scores(self) -> None:
        """Asks for 16 choices, each with 128 alternatives for each of 2,000 prompt tokens."""
        prompt, n = self._rng.choices(range(256), k=2000), self._alternate(16, 4)
        reply = self._request(_COMPLETIONS, {"prompt": prompt, "echo": True, "logprobs": 128, "n": n, "max_tokens": 1})
        assert [len(choice["logprobs"]["top_logprobs"]) for choice in reply["choices"]] == [2001] * n

    def ambiguous_regex(self) -> None:
        regex = "a?" * (self._alternate(50_000, 200) + self._rng.randrange(100))
        reply = self._request(_COMPLETIONS, {"prompt": "Hi", "max_tokens": 4, "structured_outputs": {"regex": regex}})
        assert re.fullmatch("a*", reply["choices"][0]["text"]), reply

    def many_stop_tokens(self) -> None:
        """Sends half a million stop tokens for 128 choices. A bias makes one of them every answer's first token."""
        ids = [at % 256 for at in range(self._alternate(500_000, 4000))]
        reply = self._request(_COMPLETIONS, {"prompt": "Hi", "n": 128, "stop_token_ids": ids, "logit_bias": {"7": 100}})
        assert [choice["finish_reason"] for choice in reply["choices"]] == ["stop"] * 128

    def long_text(self) -> None:
        text = "coal ash " * self._alternate(10**6, 10**5)
        assert self._request("/tokenize", {"prompt": text})["count"] == len(text)

    def long_chat(self) -> None:
        """Starts with text that a real vocabulary spells in few tokens, so that the whole may look short enough."""
        text = "-" * 2_000_000 + "coal ash " * 3_000_000
        self._expect_refusal(_CHAT, {"messages": [{"role": "user", "content": text}]})

    def leave_large_schemas(self) -> None:
        """Six clients ask for 128 choices in a schema of 28 KB, and leave."""
        with ExitStack() as stack:
            for _ in range(6):
                properties = {f"{self._unique()}_{at}": {"type": "string", "maxLength": 20} for at in range(540)}
                schema = {"type": "object", "properties": properties}
                stack.enter_context(self._open(_CHAT, {"messages": _HELLO, "n": 128, "json_schema": schema}))
            time.sleep(self._rng.random())

    def many_messages(self) -> None:
        pair = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        path = self._rng.choice([_CHAT, "/v1/messages", "/v1/responses"])
        messages = pair * self._alternate(100_000, 5000)
        self._expect_refusal(path, {"input" if "responses" in path else "messages": messages, "max_tokens": 1})

    def large_ignored_field(self) -> None:
        body = b'{"prompt": "Hi", "max_tokens": 1, "ignored": [' + b"[]," * self._alternate(10**7, 300_000) + b"[]]}"
        assert self._request(_COMPLETIONS, body)["usage"]["completion_tokens"] == 1

    def many_choices(self) -> None:
        """Asks for enough choices to fill every row of the batch for 250 steps."""
        reply = self._request(_COMPLETIONS, {"prompt": "Hi", "n": 16, "max_tokens": 250, "ignore_eos": True})
        assert reply["usage"]["completion_tokens"] == 16 * 250, reply["usage"]

    def unread_stream(self) -> None:
        """Two streams of megabytes lie unread. Then one client leaves, and the other reads its whole answer."""
        body = {"prompt": "Hi", "logprobs": 128, "stream": True, "ignore_eos": True}
        with (
            self._open(_COMPLETIONS, body | {"n": 6, "max_tokens": 2000}) as leaving,
            self._open(_COMPLETIONS, body | {"n": 2, "max_tokens": 200}) as staying,
        ):
            time.sleep(self._stall_seconds)
            leaving.close()
            *events, last, _ = _accepted(staying).read().split(b"\n\n")
        chunks = [json.loads(event.removeprefix(b"data: ")) for event in events if event.startswith(b"data: ")]
        assert last == b"data: [DONE]", last[:300]
        assert sum(len(choice["logprobs"]["tokens"]) for chunk in chunks for choice in chunk["choices"]) == 400

    def many_tool_results(self) -> None:
        """Sends an agent's history of 1,500 calls. It is only tokenized, since it is beyond the context."""
        messages: list[Json] = [*_HELLO]
        for at in range(1500):
            call = {"id": f"c{at}", "type": "function", "function": {"name": "f", "arguments": "{}"}}
            messages += [{"role": "assistant", "tool_calls": [call]}]
            messages += [{"role": "tool", "tool_call_id": f"c{at}", "content": "Done."}]
        assert self._request("/tokenize", {"messages": messages})["count"] > 1500 * len("Done.")

    def _alternate(self, beyond: int, within: int) -> int:
        self._uses[beyond, within] += 1
        return beyond if self._uses[beyond, within] % 2 else within

    def _unique(self) -> str:
        """Keeps a grammar from being found in a cache."""
        return f"{self._rng.getrandbits(32):08x}"

    def _open(self, path: str, body: Json | bytes) -> closing[HTTPConnection]:
        return closing(send(self._port, path, body))

    def _request(self, path: str, body: Json | bytes) -> Any:
        with self._open(path, body) as connection:
            return json.load(_accepted(connection))

    def _expect_refusal(self, path: str, body: Json) -> None:
        raise AssertionError(f"A prompt beyond the context was answered: {self._request(path, body)}")


def _accepted(connection: HTTPConnection) -> HTTPResponse:
    response = connection.getresponse()
    if response.status == 200:
        return response
    message = json.load(response)["error"]["message"]
    assert 400 <= response.status < 500 and _LIMIT.match(message), (response.status, message)
    raise Refused(f"{response.status}: {message}")
