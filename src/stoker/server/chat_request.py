"""`ChatRequest`, to which all three chat APIs translate, and helpers for building its messages."""

import base64
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from stoker.chat.conversation import Conversation, Message, Role
from stoker.chat.grammar.spec import AnswerConstraints
from stoker.sampling import Sampling

_REASONING_PREFIX = "stoker:"
# Claude Code's system prompt starts with this line, which differs between conversations and so would defeat the prefix
# cache. Proxies carry it into the other APIs too.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)


@dataclass(frozen=True)
class ChatRequest:
    conversation: Conversation
    sampling: Sampling
    constraints: AnswerConstraints = field(default_factory=AnswerConstraints)
    n: int = 1


def message_of(role: Role, texts: Iterable[str], separator: str = "\n") -> Message:
    if role == "system":
        texts = filter(None, (_BILLING_LINE.sub("", text) for text in texts))
    return Message(role, separator.join(texts))


def with_instructions(messages: Sequence[Message], *instructions: str) -> list[Message]:
    """Appends instructions to the system prompt, where they stay in the cached prefix from turn to turn."""
    if not any(instructions):
        return list(messages)
    has_system = bool(messages) and messages[0].role == "system"
    texts = filter(None, [messages[0].text if has_system else "", *instructions])
    return [Message("system", "\n\n".join(texts)), *messages[has_system:]]


def without_reasoning_before(index: int, messages: Sequence[Message]) -> list[Message]:
    return [*(replace(message, reasoning="") for message in messages[:index]), *messages[index:]]


def encode_reasoning(reasoning: str) -> str:
    """Packs reasoning that a client wants hidden into a field that it will send back. It is not secret."""
    return _REASONING_PREFIX + base64.b64encode(reasoning.encode()).decode()


def decode_reasoning(encoded: str) -> str:
    """Undoes `encode_reasoning`. It returns an empty string for a value that another server made."""
    with suppress(ValueError):
        return (
            base64.b64decode(encoded.removeprefix(_REASONING_PREFIX)).decode()
            if encoded.startswith(_REASONING_PREFIX)
            else ""
        )
    return ""
