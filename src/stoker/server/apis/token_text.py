"""Spells single tokens as text, for reports of log-probabilities."""

from collections.abc import Sequence

from stoker.llm import LLM

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"  # what part of a character decodes to
_MAX_PENDING_TOKENS = 16  # a run this long that never ends on a whole character is not text


class TokenText:
    """Gives the text that a token has in the middle of a sequence, and caches it."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._known: dict[int, str] = {}

    def text(self, token_id: int) -> str:
        if token_id not in self._known:
            self._known[token_id] = self.decode([token_id])
        return self._known[token_id]

    def utf8(self, token_id: int) -> list[int] | None:
        """Returns the token's bytes, or None if it holds only part of a character."""
        text = self.text(token_id)
        return None if _REPLACEMENT in text else list(text.encode())

    def decode(self, token_ids: Sequence[int]) -> str:
        # SentencePiece drops the space at the start of a text, so read the second of two copies.
        return self._llm.detokenize([*token_ids, *token_ids])[len(self._llm.detokenize(token_ids)) :]


class TextOffsets:
    """Counts the characters of a text token by token. Tokens that share a character share an offset."""

    def __init__(self, token_text: TokenText, start: int = 0) -> None:
        self.end = start
        self._token_text = token_text
        self._pending: list[int] = []

    def advance(self, token_id: int) -> int:
        """Adds a token, and returns the offset at which it starts."""
        start = self.end
        self._pending.append(token_id)
        text = self._token_text.decode(self._pending) if len(self._pending) > 1 else self._token_text.text(token_id)
        if not text.endswith(_REPLACEMENT) or len(self._pending) == _MAX_PENDING_TOKENS:
            self.end += len(text)
            self._pending.clear()
        return start
