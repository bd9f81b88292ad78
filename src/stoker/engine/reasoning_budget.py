"""Enforces a reasoning budget, by masking the tokens that would let the reasoning go on once it is spent.

A request has such a mask only for the few tokens that close its reasoning. Until then and afterwards, it is sampled as
if it had no budget. A grammar goes on seeing every token, so what follows the reasoning is still held to it.
"""

import copy
import re
from collections.abc import Collection, Sequence
from concurrent.futures import Future

from stoker.engine.constraint import Constraint
from stoker.sampling import ReasoningBudget

_TAIL_CHARACTERS = 64  # more than any marker has
_CUT = "\0"  # stands for the text before the tail, so that a pattern for the answer's start matches nowhere else
_MAX_CHARACTER_TOKENS = 4  # a character has at most this many bytes, and so tokens


class ForcedTokens:
    """A constraint on one token, which must be one of `allowed`. A grammar that permits none of them has its way."""

    def __init__(self, allowed: Collection[int], vocab_size: int, grammar: Constraint | None) -> None:
        self._allowed, self._grammar = allowed, grammar
        self.mask: Future[bytes] = Future()
        if grammar:
            grammar.mask.add_done_callback(lambda done: self._narrow(b"" if done.cancelled() else done.result()))
        else:
            self._narrow(b"\xff" * -(-vocab_size // 8))

    @property
    def error(self) -> str | None:
        return self._grammar.error if self._grammar else None

    @property
    def is_ready(self) -> bool:
        return self.mask.done() and not self.error

    def advance(self, token: int) -> None:
        if self._grammar:
            self._grammar.advance(token)

    def _narrow(self, permitted: bytes) -> None:
        mask = bytearray(len(permitted))
        for token in self._allowed if permitted else ():  # a grammar that has failed gives an empty mask
            mask[token >> 3] |= permitted[token >> 3] & 1 << (token & 7)
        self.mask.set_result(bytes(mask) if mask.count(0) < len(mask) else permitted)


class ReasoningCounter:
    """Follows one answer, counts the tokens of its reasoning, and gives the constraint on each next token."""

    def __init__(self, budget: ReasoningBudget, vocab_size: int, grammar: Constraint | None) -> None:
        self._budget, self._vocab_size, self._grammar = budget, vocab_size, grammar
        self._opener = re.compile(budget.opener)
        self._is_reasoning = budget.is_reasoning
        self._left = budget.tokens
        self._tail = ""  # the end of the text since the last marker
        self._forced_at: int | None = 0 if self._is_reasoning and not self._left else None  # an index into `closing`

    def constraint(self) -> Constraint | ForcedTokens | None:
        if self._forced_at is None:
            return self._grammar
        return ForcedTokens(self._budget.closing[self._forced_at], self._vocab_size, self._grammar)

    def add(self, token: int, text: str, is_inside_character: bool) -> None:
        self._left -= self._is_reasoning
        self._follow_markers(text)
        closing, at = self._budget.closing, self._forced_at
        if at is not None and token in closing[at]:
            self._forced_at = at + 1 if at + 1 < len(closing) else None
        else:  # if a forced token did not come, closing starts again
            may_cut = not is_inside_character or self._left <= -_MAX_CHARACTER_TOKENS
            self._forced_at = 0 if self._is_reasoning and self._left <= 0 and may_cut else None

    def count_unforced(self, texts: Sequence[str]) -> int:
        """Returns how many of these next tokens could come with none of them forced, nor the token after them."""
        ahead = copy.copy(self)
        for count, text in enumerate(texts if self._forced_at is None else ()):
            ahead.add(-1, text, is_inside_character=False)
            if ahead._forced_at is not None:
                return count
        return len(texts) if self._forced_at is None else 0

    def _follow_markers(self, text: str) -> None:
        tail = self._tail + text
        if any(closer in tail for closer in self._budget.closers) if self._is_reasoning else self._opener.search(tail):
            self._is_reasoning, self._tail = not self._is_reasoning, _CUT
        else:
            self._tail = tail if len(tail) <= _TAIL_CHARACTERS else _CUT + tail[-_TAIL_CHARACTERS:]
