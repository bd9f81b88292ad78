"""Finds the message at which a conversation's prompt stops matching its previous turn.

The engine knows only how many tokens it could reuse. To say where the rest begins, and why, the server keeps a
fingerprint of each recent conversation: hashes of its messages, and of the blocks of its last prompt and answer. It
keeps no text, and compares only conversations that have the same `cache_salt`.
"""

import hashlib
import json
import threading
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stoker.chat.attachments import split_at_images
from stoker.chat.conversation import Conversation, Message
from stoker.chat.tokenizer import Tokenizer

MAX_CONVERSATIONS = 64
_BLOCK_TOKENS = 32
_MAX_FAILED_SEARCHES = 32  # each reads the rest of the prompt
_MULTIPLIERS = np.random.default_rng().integers(2**64, size=_BLOCK_TOKENS, dtype=np.uint64)


@dataclass(eq=False)
class _Fingerprint:
    salt: bytes
    tools: int
    contents: Sequence[int]  # a hash of each message, without its reasoning
    thoughts: Sequence[int]  # a hash of each message's reasoning
    blocks: bytes  # a 32-bit hash of each block of tokens. The event loop extends it while other threads read it

    def matching_blocks(self, other: "_Fingerprint") -> int:
        ours, theirs = (np.frombuffer(each.blocks, np.uint32) for each in (self, other))
        length = min(len(ours), len(theirs))
        return int(np.append(ours[:length] == theirs[:length], False).argmin())


class Turn:
    """A request's turn in its conversation. `remark` says where its prefix stopped matching, if it did."""

    def __init__(self, remark: str, fingerprint: _Fingerprint, last_block: list[int], markers: np.ndarray) -> None:
        self.remark = remark
        self._fingerprint, self._last_block, self._markers = fingerprint, last_block, markers

    def add_answer(self, token_ids: Sequence[int]) -> None:
        """Extends the fingerprint, since the next turn can reuse the answer too."""
        self._last_block += token_ids

    def end(self) -> None:
        starts, blocks = _blocks(self._last_block, self._markers)
        self._fingerprint.blocks += blocks
        del self._last_block[: starts[-1]]


class Prefixes:
    """The fingerprints of the latest conversations. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._markers = tokenizer, np.array(sorted(tokenizer.marker_ids), np.uint64)
        self._known: deque[_Fingerprint] = deque(maxlen=MAX_CONVERSATIONS)  # the newest first
        self._lock = threading.Lock()

    def add(self, conversation: Conversation, prompt: list[int], salt: str) -> Turn:
        """Compares a prompt with its conversation's previous turn, and remembers it. This may take milliseconds."""
        starts, blocks = _blocks(prompt, self._markers)
        new = _Fingerprint(
            hashlib.sha256(salt.encode(errors="surrogatepass")).digest(),
            hash(json.dumps([tool.for_template() for tool in conversation.tools if not tool.deferred])),
            array("q", map(_content_hash, conversation.messages)),
            array("q", (hash(message.reasoning.strip()) for message in conversation.messages)),
            blocks,
        )
        remark, previous = "", self._previous_turn(conversation.messages, new)
        if previous and (matched := new.matching_blocks(previous)) < min(len(blocks), len(previous.blocks)) // 4:
            remark = self._remark(conversation.messages, prompt, int(starts[matched]), previous, new)
        with self._lock:
            if previous and previous in self._known and new.contents[: len(previous.contents)] == previous.contents:
                self._known.remove(previous)  # so that a long session does not push the other conversations out
            self._known.appendleft(new)
        return Turn(remark, new, prompt[starts[-1] :], self._markers)

    def _previous_turn(self, messages: Sequence[Message], new: _Fingerprint) -> _Fingerprint | None:
        """Returns the best match among those that share a message. A new chat may share its system prompt with any."""
        has_history = any(message.role == "assistant" for message in messages)
        pairs = zip(messages, new.contents, strict=True)
        contents = {content for message, content in pairs if has_history or message.role != "system"}
        with self._lock:
            candidates = [known for known in self._known if known.salt == new.salt]
        shared = {known: count for known in candidates if (count := len(contents.intersection(known.contents)))}
        return max(shared, key=lambda known: (new.matching_blocks(known), shared[known]), default=None)

    def _remark(
        self, messages: Sequence[Message], prompt: list[int], position: int, previous: _Fingerprint, new: _Fingerprint
    ) -> str:
        """Names the message that holds the token at `position`, and says who made it differ."""
        pairs = list(zip(previous.contents, new.contents, strict=False))
        unchanged = next((index for index, (old, now) in enumerate(pairs) if old != now), len(pairs))
        index = self._message_at(messages[:unchanged], prompt, position)
        if new.tools != previous.tools and all(message.role == "system" for message in messages[:index]):
            return f"prefix stopped matching at the tools, token {position}: the client changed them"
        if index == len(messages):  # only the opening of the answer differs
            return ""
        if index == len(previous.contents):
            is_answer = messages[index].role == "assistant"
            cause = "it differs from the answer as generated" if is_answer else "the last answer was not sent back"
        elif index == unchanged:
            cause = "the client changed it"
        elif new.thoughts[index] != previous.thoughts[index]:
            cause = "the client changed its reasoning"
        else:
            cause = "the template wrote it differently"
        where = f"message {index + 1} of {len(messages)} ({messages[index].role})"
        return f"prefix stopped matching at {where}, token {position}: {cause}"

    def _message_at(self, messages: Sequence[Message], prompt: list[int], position: int) -> int:
        """Returns how many of the messages end before the token at `position`.

        Only the template knows where it put each message, so their texts are searched for in the prompt, in order.
        Reasoning is not, since templates leave it out, and it comes before its message's text and calls anyway.
        """
        matched = self._tokenizer.decode(prompt[:position])
        text, end, failures = matched + self._tokenizer.decode(prompt[position:]), 0, 0
        for index, message in enumerate(messages):
            answer = message.text.rpartition("</think>")[2]  # some clients send reasoning back in the text
            for part in (*map(str.strip, split_at_images(answer)[::2]), *(call.name for call in message.calls)):
                if (start := text.find(part, end)) >= 0:
                    end = start + len(part)
                elif (failures := failures + 1) > _MAX_FAILED_SEARCHES:
                    return len(messages)
            if end > len(matched):
                return index
        return len(messages)


def _content_hash(message: Message) -> int:
    return hash((message.role, message.text.strip(), *((call.name, call.arguments) for call in message.calls)))


def _blocks(token_ids: Sequence[int], markers: np.ndarray) -> tuple[np.ndarray, bytes]:
    """Returns where each block starts, and the hashes of all blocks but the last, which later tokens may extend.

    A block starts at each of the template's markers, so that it lies within one message, and then every 32 tokens.
    """
    tokens, positions = np.array(token_ids, np.uint64), np.arange(len(token_ids))
    last_marker = np.maximum.accumulate(np.where(np.isin(tokens, markers), positions, 0))
    offsets = (positions - last_marker) % _BLOCK_TOKENS
    starts = np.flatnonzero(offsets == 0)
    sums = np.add.reduceat((tokens + 1) * _MULTIPLIERS[offsets], starts)
    return starts, (sums[:-1] >> 32).astype(np.uint32).tobytes()
