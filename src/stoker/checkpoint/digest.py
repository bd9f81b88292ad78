"""What tells one model from another, wherever it lies: its config and every byte of its weights."""

import hashlib
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import xxhash

from stoker.checkpoint.locate import Location, read_json
from stoker.checkpoint.quantisation import settings_of
from stoker.hardware.host import cache_folder

log = logging.getLogger("stoker")

_READERS = 4
_DIGITS = 32


def model_identity(location: Location, random_weights: bool, random_format: str | None) -> dict[str, object]:
    """Stored context is found by this, so it depends on the files alone, and not on how a library reads them."""
    identity: dict[str, object] = {"random": (random_format or "") if random_weights else None}
    if not location.is_gguf:
        fields = read_json(location.config)
        identity |= {"config": fields, "quantisation": settings_of(location.config, fields)}
    if not random_weights:
        with ThreadPoolExecutor(_READERS) as pool:
            identity["files"] = sorted(pool.map(_file_digest, location.weight_files()))
    elif location.is_gguf:  # it may be on the hub
        identity["files"] = [location.config.name]
    return identity


def _file_digest(path: Path) -> str:
    """A file is read once, and again if it has changed."""
    stat = path.stat()
    stamp = json.dumps([str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    kept = cache_folder() / "digests" / xxhash.xxh3_128_hexdigest(stamp.encode())
    with suppress(OSError, ValueError):
        if len(digest := kept.read_text()) == _DIGITS:
            return digest
    log.info("Reading %s once more, to tell its stored context from that of other models", path.name)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    with suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(digest)
    return digest
