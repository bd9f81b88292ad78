"""Tokenizes a conversation turn by turn, and caches the turns, since an agent sends them all again in each request."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from itertools import chain, pairwise

from stoker.chat.control import NONCE
from stoker.chat.slices import joined_tokens, slices

_MAX_SIZE = 8_000_000  # characters, or some two million tokens


class TurnCache:
    """A thread-safe LRU cache of tokens, by turn or by slice of a long turn.

    A tokenizer splits text at its added tokens before anything else, so splitting at `separators` changes no token.
    """

    def __init__(self, encode: Callable[[str], list[int]], separators: Collection[str]) -> None:
        self._encode = encode
        self._separators = tuple(NONCE + separator for separator in separators)
        self._cached: OrderedDict[str, list[int]] = OrderedDict()  # the least recently used first
        self._size = 0
        self._lock = threading.Lock()

    def encode(self, text: str, context: int) -> list[int]:
        """Tokenizes a rendered prompt. One that is refused as too long leaves the cache as it was."""
        new: dict[str, list[int]] = {}
        turns = (text[start:end] for start, end in pairwise(chain([0], self._cuts(text), [len(text)])))
        text_slices = (text_slice for turn in turns for text_slice in slices(turn, self._encode, context))
        ids = joined_tokens(text_slices, lambda text_slice: self._slice_ids(text_slice, new), context)
        self._remember(new)
        return ids

    def _cuts(self, text: str) -> Iterator[int]:
        """Yields each offset at which the template wrote a separator. One that a message only spells has no nonce."""
        at = text.find(NONCE)
        while at >= 0:
            if text.startswith(self._separators, at):
                yield at
            at = text.find(NONCE, at + len(NONCE))

    def _slice_ids(self, text_slice: str, new: dict[str, list[int]]) -> list[int]:
        with self._lock:
            if text_slice in self._cached:
                self._cached.move_to_end(text_slice)
                return self._cached[text_slice]
        if text_slice not in new:
            new[text_slice] = self._encode(text_slice)
        return new[text_slice]

    def _remember(self, new: dict[str, list[int]]) -> None:
        with self._lock:
            self._size += sum(_size(text, ids) for text, ids in new.items() if text not in self._cached)
            self._cached.update(new)
            while self._size > _MAX_SIZE:
                self._size -= _size(*self._cached.popitem(last=False))


def _size(text_slice: str, ids: list[int]) -> int:
    """Returns an entry's size in characters. Its tokens count too, since some text has several for each character."""
    return max(len(text_slice), 4 * len(ids))
