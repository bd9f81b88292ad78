"""Identifies a model by its contents, wherever it is stored. Saved context is looked up by this identity.

Whatever changes the keys and values that a prompt leaves behind belongs here: an option that overrides RoPE, dense
weights that are quantised as they load, or the files of a vision tower. Add it with `with_input`, and only for the
models that it affects, since any change to the others' JSON would lose the context that users have saved.
"""

import hashlib
import json
import logging
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import xxhash

from stoker.checkpoint.file_version import FileVersion
from stoker.errors import StokerError
from stoker.hardware.host import cache_folder, write_atomically

log = logging.getLogger("stoker")

_READERS = 4
_DIGITS = 32
_CLOCK_TICK_NS = 2 * 10**9  # the coarsest file system's resolution; two writes within it may get the same times


@dataclass(frozen=True)
class ModelIdentity:
    """Holds what the model was built from, so that nothing is read again from a file that may have changed since."""

    inputs: Mapping[str, object]  # JSON, such as the config as it was read
    files: Sequence[FileVersion] = ()  # the weight files; none for random weights

    def with_input(self, name: str, value: object) -> Self:
        """Returns the identity with one more input. An empty value means the usual case, and changes nothing."""
        return replace(self, inputs={**self.inputs, name: value}) if value else self

    def is_same_as(self, other: "ModelIdentity") -> bool:
        """Whether two processes on one machine have opened the same model. No weights are read."""
        return json.dumps([self.inputs, self.files]) == json.dumps([other.inputs, other.files])

    def digested(self) -> dict[str, object]:
        """Returns the inputs together with a digest of every byte of the weights."""
        with ThreadPoolExecutor(_READERS) as pool:
            return dict(self.with_input("files", sorted(pool.map(_file_digest, self.files))).inputs)


def _file_digest(version: FileVersion) -> str:
    """Returns the file's digest. It is cached on disk, so each version of a file is read only once."""
    path = Path(version.path)
    stamp = json.dumps([str(path.resolve()), version.inode, version.size, version.mtime_ns, version.ctime_ns])
    cached = cache_folder() / "digests" / xxhash.xxh3_128_hexdigest(stamp.encode())
    with suppress(OSError, ValueError):
        if len(digest := cached.read_text()) == _DIGITS:
            return digest
    log.info("Reading %s for its digest, to tell its stored context from that of other models", path.name)
    is_old_enough_to_cache = time.time_ns() - version.ctime_ns > _CLOCK_TICK_NS
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
            if not version.is_open_as(file.fileno()):
                raise StokerError(version.describe_change())
    except OSError as error:
        raise StokerError(f"{path} cannot be read ({error.strerror}).") from None
    if is_old_enough_to_cache:
        with suppress(OSError):
            write_atomically(cached, digest)
    return digest
