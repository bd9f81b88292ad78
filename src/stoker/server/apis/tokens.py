"""Single tokens as text, for reports of log-probabilities."""

from collections.abc import Sequence

from stoker.llm import LLM

_BROKEN = "\N{REPLACEMENT CHARACTER}"  # what part of a character decodes to
_MAX_OPEN_TOKENS = 16  # a run this long that never ends on a whole character is not text


class Spelling:
    """How tokens read in the middle of a text."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._known: dict[int, str] = {}

    def text(self, token_id: int) -> str:
        if token_id not in self._known:
            self._known[token_id] = self.run([token_id])
        return self._known[token_id]

    def utf8(self, token_id: int) -> list[int] | None:
        """The token's bytes, or None if it holds part of a character."""
        text = self.text(token_id)
        return None if _BROKEN in text else list(text.encode())

    def run(self, token_ids: Sequence[int]) -> str:
        # SentencePiece drops the space at the start of a text, so read the second of two copies.
        return self._llm.detokenize([*token_ids, *token_ids])[len(self._llm.detokenize(token_ids)) :]


class Offsets:
    """Follows a text token by token, counting characters. Tokens that share a character share an offset."""

    def __init__(self, spelling: Spelling, start: int = 0) -> None:
        self.end = start
        self._spelling = spelling
        self._open: list[int] = []

    def advance(self, token_id: int) -> int:
        """Where this token starts."""
        start = self.end
        self._open.append(token_id)
        text = self._spelling.run(self._open) if len(self._open) > 1 else self._spelling.text(token_id)
        if not text.endswith(_BROKEN) or len(self._open) == _MAX_OPEN_TOKENS:
            self.end += len(text)
            self._open.clear()
        return start
