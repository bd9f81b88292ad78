"""Tokenizes a conversation turn by turn, and remembers the turns, since an agent sends them all again."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from itertools import chain, pairwise

from stoker.chat.control import NONCE
from stoker.chat.slices import joined_tokens, slices

_MAX_SIZE = 8_000_000  # characters, or some two million tokens


class PieceCache:
    """Any thread may call it. A tokenizer cuts text at its special tokens before all else, so we may too."""

    def __init__(self, encode: Callable[[str], list[int]], separators: Collection[str]) -> None:
        self._encode = encode
        self._separators = tuple(NONCE + each for each in separators)
        self._known: OrderedDict[str, list[int]] = OrderedDict()  # the least recently used first
        self._size = 0
        self._lock = threading.Lock()

    def encode(self, text: str, context: int) -> list[int]:
        """A text that is given up as too long leaves the cache as it was."""
        new: dict[str, list[int]] = {}
        turns = (text[start:end] for start, end in pairwise(chain([0], self._cuts(text), [len(text)])))
        pieces = (piece for turn in turns for piece in slices(turn, self._encode, context))
        ids = joined_tokens(pieces, lambda piece: self._piece(piece, new), context)
        self._remember(new)
        return ids

    def _cuts(self, text: str) -> Iterator[int]:
        """Where the template wrote a separator. One that a message only spells has no stamp."""
        at = text.find(NONCE)
        while at >= 0:
            if text.startswith(self._separators, at):
                yield at
            at = text.find(NONCE, at + len(NONCE))

    def _piece(self, piece: str, new: dict[str, list[int]]) -> list[int]:
        with self._lock:
            if piece in self._known:
                self._known.move_to_end(piece)
                return self._known[piece]
        if piece not in new:
            new[piece] = self._encode(piece)
        return new[piece]

    def _remember(self, new: dict[str, list[int]]) -> None:
        with self._lock:
            self._size += sum(_size(piece, ids) for piece, ids in new.items() if piece not in self._known)
            self._known.update(new)
            while self._size > _MAX_SIZE:
                self._size -= _size(*self._known.popitem(last=False))


def _size(piece: str, ids: list[int]) -> int:
    """Some text has a token or more for each character."""
    return max(len(piece), 4 * len(ids))
