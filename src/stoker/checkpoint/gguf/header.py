"""Parses the metadata and the tensor table at the start of one GGUF file.

The `gguf` package's reader makes several NumPy views for each string, which for a large vocabulary takes longer than
the rest of start-up. It also trusts every count, whereas this parser checks a count before reading that many items.
"""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from stoker.checkpoint.file_version import FileVersion
from stoker.checkpoint.gguf.tensor_type import BLOCK_SIZES, TYPES_BY_ID, TensorType, describe_unknown
from stoker.checkpoint.hub import read_start
from stoker.checkpoint.lfs import refuse_lfs_pointer
from stoker.checkpoint.reads import FileLocation
from stoker.errors import StokerError
from stoker.formats.base import round_up

# These two limits are several times what a vocabulary of 262,144 tokens needs.
_MAX_HEADER_BYTES = 128 << 20
_MAX_COUNT = 1 << 21
_MAX_DIMENSIONS = 4
_CHUNK_BYTES = 4 << 20  # a large vocabulary then takes about three requests to the hub
_STRUCT_CODES: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


@dataclass(frozen=True)
class StoredTensor:
    file: FileVersion
    name: str
    type: TensorType
    shape: tuple[int, ...]  # in PyTorch's order; the file lists the columns first
    offset: int  # from the start of the file

    @property
    def row_bytes(self) -> int:
        block_weights, block_bytes = BLOCK_SIZES[self.type]
        return self.shape[-1] // block_weights * block_bytes

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape[:-1]) * self.row_bytes

    def location(self, row: int) -> FileLocation:
        return self.file, self.offset + row * self.row_bytes, self.name


@dataclass(frozen=True)
class Header:
    values: dict[str, Any]
    tensors: list[StoredTensor]
    version: FileVersion


def read_header(path: Path) -> Header:
    """Parses a file's header, and checks that the file holds every tensor that the header lists."""
    return read_start(path, lambda file, version: _Parser(file, version).header(), _CHUNK_BYTES)


class _Parser:
    def __init__(self, file: BinaryIO, version: FileVersion) -> None:
        self._version, self._path = version, Path(version.path)
        self._file = file
        self._file_bytes = version.size
        self._bytes_left = min(self._file_bytes, _MAX_HEADER_BYTES)
        self._last_name = "its header"  # tells an error message how far parsing got

    def header(self) -> Header:
        if (magic := self._bytes(4)) != b"GGUF":
            refuse_lfs_pointer(self._path)
            cause = "it is a web page, saved in place of the file" if magic[:1] == b"<" else f"it begins with {magic!r}"
            raise StokerError(f"{self._path} is not a GGUF file: {cause}.")
        if (version := self._number("I")) not in (2, 3):
            raise StokerError(f"{self._path} is GGUF version {version}; we read versions 2 and 3, little-endian.")
        tensor_count, value_count = self._count(), self._count()
        values = dict(self._key_and_value() for _ in range(value_count))
        entries = [self._tensor_entry() for _ in range(tensor_count)]
        alignment = values.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise self._damaged("general.alignment is not a size")
        start = round_up(self._file.tell(), alignment)
        tensors = [StoredTensor(self._version, name, type_, shape, start + at) for name, type_, shape, at in entries]
        self._check_extents(tensors, start, alignment)
        return Header(values, tensors, self._version)

    def _key_and_value(self) -> tuple[str, Any]:
        key = self._name()
        kind = self._number("I")
        if kind == GGUFValueType.ARRAY:
            return key, self._values(self._number("I"), self._count())
        return key, self._values(kind, 1)[0]

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self._string() for _ in range(count)]
        if kind not in _STRUCT_CODES:
            raise self._damaged(f"{self._last_name} has the value type {kind}")
        layout = struct.Struct(f"<{count}{_STRUCT_CODES[kind]}")
        return list(layout.unpack(self._bytes(layout.size)))

    def _tensor_entry(self) -> tuple[str, TensorType, tuple[int, ...], int]:
        name = self._name()
        if not 1 <= (dimensions := self._number("I")) <= _MAX_DIMENSIONS:
            raise self._damaged(f"{name} has {dimensions} dimensions")
        shape = tuple(reversed(self._values(GGUFValueType.UINT64, dimensions)))
        if (type_id := self._number("I")) not in TYPES_BY_ID:
            raise StokerError(f"{self._path}: {name} has {describe_unknown(type_id)}")
        type_ = TYPES_BY_ID[type_id]
        if shape[-1] % BLOCK_SIZES[type_][0]:
            raise self._damaged(f"the rows of {name} are not whole {type_.name} blocks")
        return name, type_, shape, self._number("Q")

    def _check_extents(self, tensors: list[StoredTensor], start: int, alignment: int) -> None:
        """Checks that tensors lie end to end. A damaged offset, shape or type shows as a gap or an overlap."""
        previous = "the header"
        for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
            if tensor.offset != start:
                raise StokerError(
                    f"{self._path}: {tensor.name} does not start where {previous} ends. Either the file is damaged, "
                    "or it is from a fork of llama.cpp in which that type has another size."
                )
            if tensor.end > self._file_bytes:
                raise self._damaged(f"{tensor.name} ends at byte {tensor.end} of {self._file_bytes}")
            previous, start = f"the {tensor.type.name} tensor {tensor.name}", round_up(tensor.end, alignment)

    def _name(self) -> str:
        name = self._string()
        if not name or len(name) > 256 or not name.isprintable():
            raise self._damaged(f"there is no name after {self._last_name}")
        self._last_name = name
        return name

    def _string(self) -> str:
        return self._bytes(self._number("Q")).decode(errors="replace")

    def _count(self) -> int:
        if (count := self._number("Q")) > _MAX_COUNT:
            raise self._damaged(f"{self._last_name} claims {count} entries")
        return count

    def _number(self, code: str) -> int:
        return int.from_bytes(self._bytes(struct.calcsize(code)), "little")

    def _bytes(self, count: int) -> bytes:
        self._bytes_left -= count
        if self._bytes_left < 0:
            raise self._damaged(f"it cannot be read past {self._last_name}")
        return self._file.read(count)

    def _damaged(self, reason: str) -> StokerError:
        return StokerError(f"{self._path} is truncated or damaged: {reason}. Download it again.")
