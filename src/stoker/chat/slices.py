"""Tokenizes a long text in slices, so that memory stays small and a text beyond the context is not read to its end.

A tokenizer takes some 200 bytes for each character of the text that it is given at once.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from stoker.chat.cancellation import stop_if_cancelled
from stoker.errors import ContextLengthError, StokerError

Encode = Callable[[str], list[int]]

SLICE_CHARACTERS = 32_768
MAX_UNBROKEN_CHARACTERS = 1_000_000
# Counting goes on this far past the context, since clients read from the error how much they must drop.
_SPARE_TOKENS = 32_768
_WORD_END = re.compile(r"[^\W_](?=[\W_])")
_TRIED_CUTS = 8  # how many word ends are tried as the end of each slice
_CHECKED_CHARACTERS = 256  # on each side of a cut


def slices(text: str, encode: Encode, context: int) -> Iterator[str]:
    """Splits the text into slices whose tokens, put together, are those of the whole text."""
    start = unbroken_tokens = 0
    for at in range(SLICE_CHARACTERS, len(text) - SLICE_CHARACTERS, SLICE_CHARACTERS):
        if cut := _cut_after(at, text, encode):
            yield text[start:cut]
            start, unbroken_tokens = cut, 0
            continue
        # This stretch must be tokenized whole, so first its tokens are counted roughly.
        unbroken_tokens += len(encode(text[at : at + SLICE_CHARACTERS]))
        _check_count(unbroken_tokens, context)
        if at - start > MAX_UNBROKEN_CHARACTERS:
            raise StokerError(
                f"The prompt runs on without a break between words for over {MAX_UNBROKEN_CHARACTERS:,} characters, "
                "which is the limit."
            )
    yield text[start:]


def joined_tokens(parts: Iterable[str], encode: Encode, context: int) -> list[int]:
    """Returns the tokens of all parts, or raises as soon as they are well beyond the context."""
    ids: list[int] = []
    for part in parts:
        _check_count(len(ids), context)
        ids += encode(part)
    return ids


def _check_count(tokens: int, context: int) -> None:
    stop_if_cancelled()
    if tokens > context + _SPARE_TOKENS:
        raise ContextLengthError(tokens, context, at_least=True)


def _cut_after(start: int, text: str, encode: Encode) -> int | None:
    """Finds the end of a word at which a cut changes no token. Tokenizers differ in this, so each cut is tested."""
    for word in islice(_WORD_END.finditer(text, start, start + SLICE_CHARACTERS), _TRIED_CUTS):
        at = word.end()
        before, after = text[max(0, at - _CHECKED_CHARACTERS) : at], text[at : at + _CHECKED_CHARACTERS]
        if encode(before) + encode(after) == encode(before + after):
            return at
    return None
