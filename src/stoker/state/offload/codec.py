"""Names stored entries, and writes and checks their headers. docs/formats.md gives the format."""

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
    MTP_CHUNK = 3
    MTP_SNAPSHOT = 4

    @property
    def is_mtp(self) -> bool:
        """Whether it holds an MTP head's state. That affects only drafts, so a prefix is complete without it."""
        return self in (EntryKind.MTP_CHUNK, EntryKind.MTP_SNAPSHOT)


_STORED_NAMES = {
    EntryKind.CHUNK: "chunk",
    EntryKind.SNAPSHOT: "bundle",
    EntryKind.MTP_CHUNK: "mtpchunk",
    EntryKind.MTP_SNAPSHOT: "mtpsnapshot",
}


@dataclass(frozen=True)
class EntryInfo:
    """Everything that is known about an entry before it is read."""

    kind: EntryKind
    tokens: int  # the length of the prefix that the entry ends
    key: bytes  # the hash of that prefix's last page
    payload_bytes: int

    @property
    def nbytes(self) -> int:
        return HEADER_BYTES + self.payload_bytes


class BadEntryError(Exception):
    """A stored entry is damaged, or is not the one that was asked for."""


class NewerEntryError(BadEntryError):
    """A later Stoker wrote the entry and may still want it, so it must not be deleted."""


def fingerprint(model: object, state_layout: StateLayout, rank: int = 0, ranks: int = 1) -> bytes:
    """Hashes everything that saved bytes depend on besides the tokens. `model` is `ModelIdentity.digested()`.

    An option that only changes the state's layout enters through `state_layout`. The strings below are part of the
    stored format, in which "slot" stands for recurrent state.
    """
    layers = [
        ["kv", spec.heads, spec.dim, spec.window, "fp8" if spec.fp8 else "fp16", *[spec.tokens_per_entry] * spec.latent]
        if isinstance(spec, KvSpec)
        else ["slot", spec.floats]
        for spec in state_layout.specs
    ]
    return xxhash.xxh3_128_digest(json.dumps([model, layers, rank, ranks], sort_keys=True).encode())


@dataclass(frozen=True)
class Codec:
    fingerprint: bytes  # of the model without its MTP head
    mtp_fingerprint: bytes = b""

    def name(self, info: EntryInfo) -> str:
        return f"{self._fingerprint_of(info)[:8].hex()}-{_STORED_NAMES[info.kind]}-{info.key.hex()}"

    def blank(self, info: EntryInfo) -> tuple[np.ndarray, np.ndarray]:
        """Allocates an entry, and returns it with a view of its payload. Fill the payload, and then call `seal`."""
        entry = np.empty(info.nbytes, np.uint8)
        return entry, entry[HEADER_BYTES:]

    def seal(self, info: EntryInfo, entry: np.ndarray) -> Blob:
        """Writes the header, with the payload's checksum."""
        _HEADER.pack_into(entry.data, 0, *self._header(info, entry.data[HEADER_BYTES:]))
        return entry.data

    def open(self, info: EntryInfo, blob: Blob) -> np.ndarray:
        """Returns the payload, or raises `BadEntryError` unless every field of the header is as expected."""
        if blob[:4] == _MAGIC and (version := int.from_bytes(blob[4:6], "little")) > VERSION:
            raise NewerEntryError(f"has format version {version}, and this Stoker reads up to {VERSION}")
        if len(blob) != info.nbytes:
            raise BadEntryError(f"has {len(blob)} bytes instead of {info.nbytes}")
        payload = blob[HEADER_BYTES:]
        for field, found, expected in zip(_FIELDS, _HEADER.unpack_from(blob), self._header(info, payload), strict=True):
            if found != expected:
                raise BadEntryError(f"has the wrong {field}")
        return np.frombuffer(payload, np.uint8)

    def _header(self, info: EntryInfo, payload: Blob) -> tuple[object, ...]:
        hasher = xxhash.xxh3_64()
        hasher.update(payload)  # unlike the one-shot functions of xxhash 3, it lets other threads run
        checksum = hasher.intdigest()
        return (
            _MAGIC,
            VERSION,
            info.kind,
            info.tokens,
            info.payload_bytes,
            self._fingerprint_of(info),
            info.key,
            checksum,
        )

    def _fingerprint_of(self, info: EntryInfo) -> bytes:
        return self.mtp_fingerprint if info.kind.is_mtp else self.fingerprint
