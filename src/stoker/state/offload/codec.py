"""An entry's name in a store, and the header before its bytes. docs/context.md gives the format."""

import json
import struct
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import xxhash

from stoker.state.layout import KvSpec, StateLayout
from stoker.state.offload.stores.base import Blob

VERSION = 1
_MAGIC = b"STKV"
_HEADER = struct.Struct("<4sHHQQ16s16sQ")
_FIELDS = "magic number", "version", "kind", "position", "length", "fingerprint", "key", "checksum"
HEADER_BYTES = _HEADER.size


class EntryKind(IntEnum):
    CHUNK = 1
    SNAPSHOT = 2


_STORED_NAMES = {EntryKind.CHUNK: "chunk", EntryKind.SNAPSHOT: "bundle"}


@dataclass(frozen=True)
class EntryInfo:
    """All that is known of an entry before it is read."""

    kind: EntryKind
    tokens: int  # of the prefix that it ends
    key: bytes  # of that prefix's last page
    payload_bytes: int

    @property
    def nbytes(self) -> int:
        return HEADER_BYTES + self.payload_bytes


class BadEntryError(Exception):
    pass


class NewerEntryError(BadEntryError):
    """A later Stoker wrote it, and may still want it."""


def fingerprint(model: object, state_layout: StateLayout, rank: int = 0, ranks: int = 1) -> bytes:
    """`model` is `ModelIdentity.digested()`. Options that change only the state's layout enter through that."""
    layers = [
        ["kv", spec.heads, spec.dim, spec.window, "fp8" if spec.fp8 else "fp16", *[spec.tokens_per_entry] * spec.latent]
        if isinstance(spec, KvSpec)
        else ["slot", spec.floats]
        for spec in state_layout.specs
    ]
    return xxhash.xxh3_128_digest(json.dumps([model, layers, rank, ranks], sort_keys=True).encode())


@dataclass(frozen=True)
class Codec:
    fingerprint: bytes

    def name(self, label: EntryInfo) -> str:
        return f"{self.fingerprint[:8].hex()}-{_STORED_NAMES[label.kind]}-{label.key.hex()}"

    def blank(self, label: EntryInfo) -> tuple[np.ndarray, np.ndarray]:
        """An entry to fill and then seal, and its payload."""
        entry = np.empty(label.nbytes, np.uint8)
        return entry, entry[HEADER_BYTES:]

    def seal(self, label: EntryInfo, entry: np.ndarray) -> Blob:
        _HEADER.pack_into(entry.data, 0, *self._header(label, entry.data[HEADER_BYTES:]))
        return entry.data

    def open(self, label: EntryInfo, blob: Blob) -> np.ndarray:
        """The payload, if `blob` is in every respect the entry that was asked for."""
        if blob[:4] == _MAGIC and (version := int.from_bytes(blob[4:6], "little")) > VERSION:
            raise NewerEntryError(f"has format version {version}, and this Stoker reads up to {VERSION}")
        if len(blob) != label.nbytes:
            raise BadEntryError(f"has {len(blob)} bytes instead of {label.nbytes}")
        payload = blob[HEADER_BYTES:]
        for field, found, expected in zip(
            _FIELDS, _HEADER.unpack_from(blob), self._header(label, payload), strict=True
        ):
            if found != expected:
                raise BadEntryError(f"has the wrong {field}")
        return np.frombuffer(payload, np.uint8)

    def _header(self, label: EntryInfo, payload: Blob) -> tuple[object, ...]:
        hasher = xxhash.xxh3_64()
        hasher.update(payload)  # unlike the one-shot functions of xxhash 3, it lets other threads run
        checksum = hasher.intdigest()
        return _MAGIC, VERSION, label.kind, label.tokens, label.payload_bytes, self.fingerprint, label.key, checksum
