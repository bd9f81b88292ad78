"""Opens the store that --kv-store names."""

import re
from pathlib import Path

from stoker.errors import StokerError
from stoker.state.offload.stores.base import Store
from stoker.state.offload.stores.folder import FolderStore
from stoker.state.offload.stores.lmcache import LmcacheStore
from stoker.state.offload.stores.valkey import SCHEMES, ValkeyStore

_ADDRESS = re.compile(r"([^/]*|[^/]*:.*@[^/]*):\d+(/\d*)?")  # as in a URL without its scheme


def open_store(where: str, capacity_bytes: int | None) -> Store:
    where = where.strip()
    scheme, _, rest = where.partition(":")
    scheme = scheme.lower()
    if scheme != "lmcache" and scheme not in SCHEMES and not rest.startswith("//"):
        if _ADDRESS.fullmatch(where):
            raise StokerError("--kv-store could be a server or a folder. Start it with valkey:// or with ./ instead.")
        return FolderStore(_path(where), capacity_bytes)
    if scheme != "lmcache" and scheme not in SCHEMES:
        raise StokerError(f"--kv-store takes a folder, lmcache:CONFIG, or a URL with one of {', '.join(SCHEMES)}.")
    if capacity_bytes:
        raise StokerError("--kv-store-size limits a folder. Valkey has its maxmemory, and LMCache its config.")
    return LmcacheStore(_path(rest.strip())) if scheme == "lmcache" else ValkeyStore(f"{scheme}:{rest}")


def _path(text: str) -> Path:
    if not text:
        raise StokerError("--kv-store lacks a path, as in ~/.cache/stoker or lmcache:config.yaml.")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise StokerError(f"--kv-store cannot find the home folder in {text}.") from None
