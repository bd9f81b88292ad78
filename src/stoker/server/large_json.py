"""Encodes a large reply in parts. One call of `to_json` holds the GIL throughout, for 0.2 s at a million logprobs."""

from collections.abc import Iterable, Iterator
from itertools import islice

from pydantic_core import to_json

_BATCH_ITEMS = 256


def encoded_batches(items: Iterable[object]) -> Iterator[bytes]:
    """Yields the items of an array as comma-separated JSON in ASCII, a batch at a time, for `encode_in_parts`."""
    remaining = iter(items)
    while batch := list(islice(remaining, _BATCH_ITEMS)):
        yield to_json(batch, ensure_ascii=True)[1:-1]


def encode_in_parts(value: object, *, ensure_ascii: bool = False) -> bytes:
    """Works like `to_json`, except that an iterator becomes an array, item by item, and bytes are JSON already."""
    return b"".join(_parts(value, ensure_ascii))


def _parts(value: object, ensure_ascii: bool) -> Iterator[bytes]:
    if isinstance(value, dict):
        yield b"{"
        for index, (key, member) in enumerate(value.items()):
            yield (b",%b:" if index else b"%b:") % to_json(key, ensure_ascii=ensure_ascii)
            yield from _parts(member, ensure_ascii)
        yield b"}"
    elif isinstance(value, Iterator):
        yield b"["
        for index, item in enumerate(value):
            yield b"," if index else b""
            yield from _parts(item, ensure_ascii)
        yield b"]"
    else:
        yield value if isinstance(value, bytes) else to_json(value, ensure_ascii=ensure_ascii)
