"""Derives a key that stays the same across a conversation's turns, so that they go to the same replica."""

import codecs
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import xxhash
from pydantic_core import from_json, to_json

from stoker.server.errors import RequestError
from stoker.server.limits.json_size import check_values

_PROMPT_START = 1024  # characters or token ids. A shorter prompt changes its key as it grows, but is soon computed


@dataclass(frozen=True)
class Affinity:
    key: str = ""  # an empty key lets any replica answer
    previous_response: str = ""

    @classmethod
    def of(cls, body: bytes, session: str = "") -> "Affinity":
        """Reads a body, and leaves a wrong one for a replica to refuse. `session` is the `x-session-id` header."""
        try:
            check_values(body)
            fields = from_json(body.removeprefix(codecs.BOM_UTF8))
        except (ValueError, RequestError):
            return cls()
        if not isinstance(fields, dict):
            return cls()
        identity, previous = (
            session or fields.get("prompt_cache_key") or _conversation_start(fields),
            fields.get("previous_response_id"),
        )
        return cls(
            xxhash.xxh3_64_hexdigest(to_json(identity)) if identity else "",
            previous if isinstance(previous, str) else "",
        )


def _conversation_start(fields: dict[str, Any]) -> Any:
    """Returns the text before the first answer, without the field `system`, where Claude Code numbers its requests."""
    if isinstance(prompt := fields.get("prompt"), str | list):
        return prompt[:_PROMPT_START]
    messages = fields.get("messages") or fields.get("input")
    if not isinstance(messages, list):
        return _texts(messages)
    return [text for message in takewhile(_is_prompt_message, messages) for text in _texts(message.get("content"))]


def _is_prompt_message(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") in ("system", "developer", "user")


def _texts(content: Any) -> list[Any]:
    """Returns only the text, since clients move `cache_control` between turns, and wrap a string in a part for it."""
    if isinstance(content, list):
        return [part.get("text") for part in content if isinstance(part, dict)]
    return [content] if content else []
