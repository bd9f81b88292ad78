"""The one request that the chat APIs translate to, and the events that they translate back."""

import asyncio
import base64
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from stoker.chat.conversation import Call, Conversation, Demands, Message, Role
from stoker.chat.format import Turn
from stoker.chat.reader import Event
from stoker.engine.output import Output
from stoker.engine.sampling import Sampling
from stoker.server import bridge
from stoker.server.errors import RequestError
from stoker.server.served import Served

_SEAL = "stoker:"


@dataclass(frozen=True)
class Unread:
    """A part that is not text."""

    type: str


@dataclass(frozen=True)
class Ask:
    conversation: Conversation
    sampling: Sampling
    demands: Demands = field(default_factory=Demands)
    n: int = 1


class Answer:
    """Turns one answer's pieces into events."""

    def __init__(self, turn: Turn, demands: Demands) -> None:
        self.calls = 0
        self._reader = turn.reader()
        self._parallel_calls = demands.parallel_calls

    def add(self, piece: Output) -> list[Event]:
        events = []
        for event in self._reader.feed(piece.text, is_last=piece.finish_reason is not None):
            if not isinstance(event, Call) or self._parallel_calls or not self.calls:
                self.calls += isinstance(event, Call)
                events.append(event)
        return events


async def start(served: Served, ask: Ask) -> tuple[bridge.Generation, list[Answer]]:
    arrived = time.perf_counter()
    _refuse_unread(ask.conversation.messages)
    turn = await asyncio.to_thread(served.format.prepare, ask.conversation, ask.demands, served.llm.max_model_len)
    stops = served.format.tokenizer.ids_of(() if ask.sampling.ignore_eos else turn.dialect.stop_markers)
    sampling = replace(
        ask.sampling,
        grammar=turn.grammar,
        keep_special=turn.dialect.markers(turn.setting),
        stop_token_ids=(*ask.sampling.stop_token_ids, *stops),
    )
    generation = await bridge.start(served, [turn.prompt], sampling, ask.n, arrived)
    return generation, [Answer(turn, ask.demands) for _ in range(ask.n)]


def message_of(role: Role, parts: Iterable[str | Unread]) -> Message:
    parts = list(parts)
    unread = next((part.type for part in parts if isinstance(part, Unread)), "")
    note = "[An attachment ({}) is left out here, since this model reads only text.]"
    texts = (part if isinstance(part, str) else note.format(part.type[:40]) for part in parts)
    return Message(role, "\n".join(texts), unread=unread[:40])


def seal(reasoning: str) -> str:
    """Reasoning that a client does not want to see, in a field that it will send back. It is not secret."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def unseal(sealed: str) -> str:
    """Another server's is nothing to us."""
    with suppress(ValueError):
        return base64.b64decode(sealed.removeprefix(_SEAL)).decode() if sealed.startswith(_SEAL) else ""
    return ""


def _refuse_unread(messages: Sequence[Message]) -> None:
    """Only in the newest question. Anywhere else a refusal would end the conversation for good."""
    newest = next((message for message in reversed(messages) if message.role in ("user", "assistant")), None)
    if newest and newest.role == "user" and newest.unread:
        raise RequestError(f"Stoker reads only text, and the last message has a part of type {newest.unread!r}.")
