"""From the text of --kv-store to a store."""

from pathlib import Path

from stoker.errors import StokerError
from stoker.state.offload.stores.base import Store
from stoker.state.offload.stores.folder import FolderStore
from stoker.state.offload.stores.lmcache import LmcacheStore
from stoker.state.offload.stores.valkey import SCHEMES, ValkeyStore

DEFAULT_FOLDER_BYTES = 32 << 30


def open_store(where: str, capacity_bytes: int | None) -> Store:
    where = where.strip()
    scheme, _, rest = where.partition(":")
    scheme = scheme.lower()
    if scheme != "lmcache" and scheme not in SCHEMES and not rest.startswith("//"):
        if rest.rstrip("/").isdigit():
            raise StokerError(f"--kv-store {where} could be a server or a folder. Write valkey://{where} or ./{where}.")
        return FolderStore(Path(where).expanduser(), capacity_bytes or DEFAULT_FOLDER_BYTES)
    if scheme != "lmcache" and scheme not in SCHEMES:
        raise StokerError(f"--kv-store takes a folder, lmcache:CONFIG, or a URL with one of {', '.join(SCHEMES)}.")
    if capacity_bytes:
        raise StokerError("--kv-store-size limits a folder. Valkey has its maxmemory, and LMCache its config.")
    return LmcacheStore(Path(rest).expanduser()) if scheme == "lmcache" else ValkeyStore(f"{scheme}:{rest}")
