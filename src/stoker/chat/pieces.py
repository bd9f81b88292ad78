"""Tokenizes a conversation turn by turn, and remembers the turns, since an agent sends them all again."""

import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection
from itertools import pairwise

_MAX_CHARACTERS = 8_000_000  # some two million tokens


class PieceCache:
    """Any thread may call it. A tokenizer cuts text at its special tokens before all else, so we may too."""

    def __init__(self, encode: Callable[[str], list[int]], separators: Collection[str]) -> None:
        self._encode = encode
        self._separator = re.compile("|".join(map(re.escape, separators)) or "(?!)")
        self._known: OrderedDict[str, list[int]] = OrderedDict()  # the least recently used first
        self._characters = 0
        self._lock = threading.Lock()

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for start, end in pairwise([0, *(match.start() for match in self._separator.finditer(text)), len(text)]):
            ids += self._piece(text[start:end])
        return ids

    def _piece(self, piece: str) -> list[int]:
        with self._lock:
            if piece in self._known:
                self._known.move_to_end(piece)
                return self._known[piece]
        ids = self._encode(piece)
        with self._lock:
            self._characters += len(piece) * (piece not in self._known)
            self._known[piece] = ids
            while self._characters > _MAX_CHARACTERS:
                self._characters -= len(self._known.popitem(last=False)[0])
        return ids
