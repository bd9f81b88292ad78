"""Answers from a running server, through its Chat Completions."""

import json
from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import closing
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from stoker.chat.attachments import split_at_images
from stoker.chat.conversation import Json, Message
from stoker.chat.defaults import ChatDefaults
from stoker.chat.parsing.events import Reasoning, Text
from stoker.cli.clients.base import ServerInfo
from stoker.cli.terminal.conversation import AnswerStream, Ending
from stoker.errors import StokerError


class ServerContextLengthError(StokerError):
    """The server's `ContextLengthError`, whose numbers reach a client only in words."""


class RemoteModel:
    def __init__(self, server: ServerInfo, sampling: Json, defaults: ChatDefaults) -> None:
        """`sampling` holds keywords of `Sampling`. What it and `defaults` leave open is the server's to decide."""
        self._server = server
        settings = {name: -1 if name == "max_tokens" and value is None else value for name, value in sampling.items()}
        settings |= {
            "enable_thinking": defaults.thinking,
            "reasoning_effort": defaults.reasoning_effort,
            "reasoning_budget_tokens": defaults.reasoning_budget,
            "reasoning_budget_message": defaults.reasoning_budget_message,
            "chat_template_kwargs": defaults.variables or None,
        }
        self._settings = {name: value for name, value in settings.items() if value is not None}

    def __call__(self, messages: Sequence[Message]) -> AnswerStream:
        sent = [
            {"role": each.role, "content": _content(each.text), "reasoning_content": each.reasoning}
            for each in messages
        ]
        reason = None
        with closing(self._chunks({"model": self._server.model, "messages": sent, **self._settings})) as chunks:
            for chunk in chunks:
                for choice in chunk["choices"]:
                    if reasoning := choice["delta"].get("reasoning_content"):
                        yield Reasoning(reasoning)
                    if text := choice["delta"].get("content"):
                        yield Text(text)
                    reason = choice["finish_reason"]
        timings = defaultdict(int, chunk.get("timings") or {})  # a server that gives none has its speed left out
        is_full = (chunk.get("usage") or {}).get("total_tokens", 0) >= self._server.context_tokens
        yield Ending(
            prefill_tokens=timings["prompt_n"],
            prefill_s=timings["prompt_ms"] / 1000,
            decode_tokens=timings["predicted_n"] - 1,
            decode_s=timings["predicted_ms"] / 1000,
            cut=None if reason != "length" else "context" if is_full else "limit",
        )

    def _chunks(self, fields: Json) -> Generator[Json, None, None]:
        """Yields the chunks of a whole answer, or raises. Closing the connection makes the server cancel it."""
        body = json.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}}).encode()
        headers = {"Authorization": f"Bearer {self._server.api_key}", "Content-Type": "application/json"}
        try:
            with urlopen(Request(f"{self._server.url}/v1/chat/completions", body, headers)) as response:
                for line in response:
                    if line.strip() == b"data: [DONE]":
                        return
                    if line.startswith(b"data: "):  # other lines only keep the stream alive
                        chunk = json.loads(line.removeprefix(b"data: "))
                        if "error" in chunk:
                            raise _reported(chunk["error"])
                        yield chunk
            cause = "it closed the connection"
        except HTTPError as error:
            raise _refusal(error) from error
        except (OSError, HTTPException, ValueError) as error:
            cause = str(getattr(error, "reason", error))
        raise StokerError(f"The server at {self._server.url} has stopped answering ({cause}).")


def _content(text: str) -> str | list[Json]:
    """The server joins the parts with line ends again, and finds each image's format in its file."""
    if len(pieces := split_at_images(text)) == 1:
        return text
    return [
        {"type": "image_url", "image_url": {"url": f"data:application/octet-stream;base64,{piece}"}}
        if at % 2
        else {"type": "text", "text": piece.removeprefix("\n")}
        for at, piece in enumerate(pieces)
        if piece.strip()
    ]


def _refusal(error: HTTPError) -> StokerError:
    try:
        with error:
            return _reported(json.load(error)["error"])
    except (OSError, HTTPException, ValueError, LookupError, TypeError):  # a proxy's error is not in the API's shape
        return StokerError(f"{error.url} answered {error.code} {error.reason}.")


def _reported(error: Json) -> StokerError:
    kind = ServerContextLengthError if error.get("code") == "context_length_exceeded" else StokerError
    return kind(error["message"])
