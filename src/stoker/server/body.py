"""Reads a request's body, parses it as JSON and validates its fields, within limits on its size."""

import asyncio
import codecs
import string
from collections.abc import Container
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self, TypeVar

from fastapi import Request
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from stoker.chat.cancellation import stop_if_cancelled
from stoker.server.errors import RequestError
from stoker.server.limits.admission import current_reservation
from stoker.server.limits.json_size import MAX_STRUCTURE, MAX_VALUES, check_values

MAX_TEXT_BYTES = 32 * 2**20  # a prompt of a million tokens is under 8 MiB, as text or as ids
MAX_BODY_BYTES = 128 * 2**20  # with Base64: fifty screenshots of 1.4 MiB, and the most text
_BASE64 = (string.ascii_letters + string.digits + "+/-_=\\").encode()  # some encoders of JSON escape each slash
_IMAGE_KEYS = frozenset({"data", "url", "image", "images", "image_url", "file_data"})  # in the three APIs
_PIECE_BYTES = 4096  # a piece of the body counts as Base64 if it has nothing else
# Estimates of the memory that a request takes for each character of its text or its Base64, each key and each value.
CHARACTER_BYTES, BASE64_BYTES, _KEY_BYTES, _VALUE_BYTES = 8, 5, 300, 40

T = TypeVar("T")
# Only the first error is reported, so validation stops there instead of collecting millions.
Items = Annotated[list[T], Field(fail_fast=True)]
# Maps each field that Stoker cannot honour to its neutral values, which are accepted.
Unsupported = dict[str, Container[Any]]


@dataclass(frozen=True)
class AtMost:
    """The set of all numbers up to a bound, for use in `Unsupported`."""

    bound: float

    def __contains__(self, value: object) -> bool:
        return isinstance(value, int | float) and value <= self.bound


class Fields(BaseModel):
    """The base class of every JSON object in a request. Unknown fields are ignored, and null means unset."""

    model_config = ConfigDict(strict=True)

    unsupported: ClassVar[Unsupported] = {}

    @model_validator(mode="before")
    @classmethod
    def _given_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("Input should be a JSON object")
        given = {name: value for name, value in data.items() if value is not None}
        for name, harmless in cls.unsupported.items():
            if name in given and given[name] not in harmless:
                raise RequestError(f"Stoker does not support {name}. Leave it out of the request.", param=name)
        return given

    @classmethod
    async def read(cls, request: Request) -> Self:
        body = await read_body(request)
        return await asyncio.to_thread(lambda: cls.checked(parsed(body)))

    @classmethod
    def checked(cls, data: Any) -> Self:
        """Validates parsed JSON, and raises a `RequestError` that names the first wrong field."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            param = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first["loc"]).lstrip(".")
            reason = first["msg"].removeprefix("Value error, ")
            raise RequestError(f"Invalid {param or 'request body'}: {reason}.", param=param or None) from error


def at_most(limit: int) -> BeforeValidator:
    """Limits the length of a list or an object. Unlike `max_length`, it refuses before any item is validated."""
    return BeforeValidator(lambda given: check_length(given, limit))


def check_length(given: Any, limit: int) -> Any:
    if isinstance(given, list | dict) and len(given) > limit:
        raise ValueError(f"It has {len(given):,} items, which is over the limit of {limit:,}")
    return given


def or_text(part: type[Fields]) -> BeforeValidator:
    """Lets a list of content parts be given as a plain string instead."""
    return BeforeValidator(_text_as_part, json_schema_input_type=str | list[part])  # type: ignore[valid-type]


def _text_as_part(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("Input should be a string or a list of parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def reserve_chunk(chunk: bytes, offset: int) -> int:
    """Reserves memory for the chunk at this offset of a body. Returns how many of its bytes are not Base64."""
    pieces = (chunk[start : start + _PIECE_BYTES] for start in range(0, len(chunk), _PIECE_BYTES))
    text = sum(len(piece) for piece in pieces if piece.translate(None, _BASE64))
    current_reservation().reserve(len(chunk) * (CHARACTER_BYTES if offset < MAX_TEXT_BYTES else BASE64_BYTES))
    return text


def is_too_large(size: int, text: int) -> bool:
    return size > MAX_BODY_BYTES or text > MAX_TEXT_BYTES


async def read_body(request: Request) -> bytes:
    """Reads the body, reserving memory as it comes, and then waits until the request may be prepared."""
    chunks = []
    size = text = colons = commas = 0
    async for chunk in request.stream():
        size, text = size + len(chunk), text + reserve_chunk(chunk, size)
        if is_too_large(size, text):
            raise _too_large()
        chunks.append(chunk)
        colons, commas = colons + chunk.count(b":"), commas + chunk.count(b",")
    await current_reservation().start_preparing(size)
    current_reservation().reserve(min(colons, MAX_STRUCTURE) * _KEY_BYTES + min(commas, MAX_VALUES) * _VALUE_BYTES)
    return b"".join(chunks).removeprefix(codecs.BOM_UTF8)


def parsed(body: bytes) -> Any:
    """Parses the body as JSON whatever its Content-Type, since `curl -d` labels it as a form."""
    check_values(body)
    try:
        # Unlike the standard library's, this parser refuses lone surrogates and bounds the nesting.
        data = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"The request body is not valid JSON: {error}.") from error
    stop_if_cancelled()
    if len(body) > MAX_TEXT_BYTES and _characters_outside_images(data) > MAX_TEXT_BYTES:
        raise _too_large()
    return data


def _characters_outside_images(data: Any) -> int:
    """A long run of letters passes for Base64 while it is read, so only its place shows that it is no image."""
    count, values = 0, [data]
    while values:
        if isinstance(value := values.pop(), str):
            count += len(value)
        elif isinstance(value, list):
            values += value
        elif isinstance(value, dict):
            values += [*value, *(each for key, each in value.items() if key not in _IMAGE_KEYS)]
    return count


def _too_large() -> RequestError:
    limits = f"{MAX_TEXT_BYTES >> 20} MiB, or {MAX_BODY_BYTES >> 20} MiB with images"
    return RequestError(f"The request body is over the limit of {limits}.", status=413)
