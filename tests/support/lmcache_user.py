"""What tests/state/test_lmcache.py runs with the interpreter that has LMCache: FUNCTION FOLDER ARGUMENTS."""

import atexit
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from stoker.errors import StokerError
from stoker.state.offload.stores.opening import open_store
from tests.support.context import ask, hits, start, state_of
from tests.support.oracles.transformers_oracle import random_prompts

STEM, FIRST, SECOND = random_prompts(384, 20, 40)
SIZES = 1, 4099, 1_000_003, 80_000_001


def blob(size):
    return memoryview(random.Random(size).randbytes(size))


def configured(folder, text):
    (folder / "lmcache.yaml").write_text(text)
    return f"lmcache:{folder}/lmcache.yaml"


def on_files(folder):
    text = f"remote_storage_plugins: [fs]\nextra_config:\n  remote_storage_plugin.fs.base_path: {folder}/entries"
    return configured(folder, text)


def save(folder, model):
    """Saves entries and closes nothing. The last entry is written as the program exits."""
    os.umask(0o022)
    store = open_store(on_files(folder), None)
    for size in SIZES[1:]:
        store.put(f"size-{size}", blob(size))
    atexit.register(store.put, "size-1", blob(1))
    llm = start(model, kv_store=on_files(folder), kv_host_memory=0)
    ask(llm, STEM + FIRST)
    torch.save((state_of(llm, STEM), repr(ask(llm, STEM + SECOND))), folder / "kept.pt")
    return llm


def restore(folder, model, redis_url):
    state, kept = torch.load(folder / "kept.pt")
    with start(model, kv_store=on_files(folder), kv_host_memory=0, num_tokens=1024) as llm:
        restored = ask(llm, STEM + SECOND)
        assert hits(llm)["lmcache"] == restored.cached_tokens == len(STEM)
        assert torch.equal(state_of(llm, STEM), state) and repr(restored) == kept
    assert os.environ["LMCACHE_TRACK_USAGE"] == "false"
    check_privacy(folder)
    check_files(folder)
    check_redis(folder, redis_url)
    check_bad_configs(folder)


def check_privacy(folder):
    """A folder that holds only our entries is closed to others. In a shared one, only our entries are."""
    assert not any(path.stat().st_mode & 0o077 for path in [folder / "entries", *folder.glob("entries/*")])
    (shared := folder / "shared").mkdir()
    for path in (shared, shared / "notes.txt", shared / "stoker-earlier.data"):
        path.touch()
        path.chmod(0o755)
    store = open_store(configured(folder, f"remote_url: fs://localhost:0{shared}"), None)
    store.put("a", blob(9))
    store.close()
    assert [path.stat().st_mode & 0o777 for path in (shared, shared / "notes.txt")] == [0o755] * 2
    assert [path.stat().st_mode & 0o777 for path in shared.glob("stoker-*")] == [0o600] * 2


def check_files(folder):
    store = open_store(configured(folder, f"remote_url: fs://localhost:0{folder}/entries"), None)
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(store.get, [f"size-{size}" for size in SIZES]))
    [file] = folder.glob("entries/*size-4099*")
    os.truncate(file, 100)
    assert store.get("size-4099") is None and not file.exists()
    check_replacing(store)
    (folder / "entries").rename(folder / "moved")
    with pytest.raises(FileNotFoundError):
        store.put("lost", blob(5))
    store.close()
    assert [each.tobytes() for each in found] == [blob(size).tobytes() for size in SIZES]


def check_redis(folder, url):
    others = "remote_serde: cachegen\nmax_local_cpu_size: 0.000001\nextra_config: {save_chunk_meta: false}"
    store = open_store(configured(folder, f"remote_url: {url}\n{others}"), None)
    check_replacing(store)
    store.close()
    store = open_store(configured(folder, f"remote_url: {url.replace('//', '//nobody:hunter2@')}"), None)
    with pytest.raises(Exception, match="invalid username-password") as caught:
        store.has(["a"])
    assert "hunter2" not in str(caught.value) + store.location
    store.close()


def check_replacing(store):
    store.put("a", blob(70_001))
    assert store.has(["b", "a"]) == [False, True] and store.get("a") == blob(70_001) and store.get("b") is None
    store.drop("a")
    assert store.has(["a"]) == [False] and store.get("a") is None
    store.put("a", blob(9))
    assert store.has(["a"]) == [True] and store.get("a") == blob(9)


def check_bad_configs(folder):
    for text in (
        "",
        "just words",
        "remote_url: [redis://:hunter2@127.0.0.1",
        "remote_url: nothing://:hunter2@127.0.0.1",
        f"remote_url: fs://{folder}/no-port",
        f"local_disk: {folder}/disk\nmax_local_disk_size: 1",
    ):
        with pytest.raises(StokerError, match=r"lmcache\.yaml") as caught:
            open_store(configured(folder, text), None)
        assert "hunter2" not in str(caught.value) and "\n" not in str(caught.value)


if __name__ == "__main__":
    left_open = {"save": save, "restore": restore}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
