"""Every store meets the `Store` contract, and --kv-store accepts values as people type them."""

import os
import random
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from stoker.errors import StokerError
from stoker.hardware.device import Device
from stoker.state.offload.faults import Faults
from stoker.state.offload.slabs import SlabAllocator
from stoker.state.offload.stores import guard
from stoker.state.offload.stores.folder import DEFAULT_FOLDER_BYTES, SUBFOLDER, FolderStore
from stoker.state.offload.stores.memory import MemoryStore
from stoker.state.offload.stores.opening import open_store
from tests.support.stores import PATIENCE_S

WRITER = """
import os, signal, sys
from pathlib import Path
from stoker.state.offload.stores.folder import FolderStore
store = FolderStore(Path(sys.argv[1]), 100_000)
"""


def blob(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8).data


def fill(store, names):
    for name in names:
        store.put(name, blob(100))


def kept(store, names="abcdefgh"):
    return "".join(name for name, has in zip(names, store.has(names), strict=True) if has)


def files(folder):
    return {path.name: path.stat().st_size for path in (folder / SUBFOLDER).iterdir()}


def in_memory(capacity, is_pinned):
    return MemoryStore(capacity, SlabAllocator(Device("cpu"), capacity, 16, 1 << 20) if is_pinned else None)


@pytest.fixture(params=["memory", "pinned", "folder", pytest.param("valkey", marks=pytest.mark.slow)])
def store(request, tmp_path):
    if request.param in ("memory", "pinned"):
        return in_memory(1 << 30, request.param == "pinned")
    return open_store(request.getfixturevalue("valkey").url if request.param == "valkey" else str(tmp_path), None)


@pytest.fixture(params=["memory", "pinned", "folder"])
def small(request, tmp_path):
    return FolderStore(tmp_path, 400) if request.param == "folder" else in_memory(400, request.param == "pinned")


def test_a_store_puts_gets_replaces_and_drops_entries(store):
    assert (store.has([]), store.has(["a"]), store.get("a")) == ([], [False], None)
    store.touch([])
    store.touch(["a"])
    store.drop("a")
    assert store.has(["a"]) == [False]
    entries = {"a": blob(1), "0-chunk-f": blob(4099), "f" * 64: blob(3_000_001)}
    for name, entry in entries.items():
        store.put(name, entry)
    store.touch(["b", *entries])
    assert store.has(["b", *entries, "a"]) == [False, True, True, True, True]
    found = {name: store.get(name) for name in entries}
    store.put("a", blob(7))
    store.drop("f" * 64)
    assert store.get("a") == blob(7) and store.get("f" * 64) is None
    assert store.used_bytes in (None, 7 + 4099)
    store.close()
    assert found == entries


def test_readers_see_all_of_an_entry_or_none(store):
    versions = [bytes(blob(200_000 + seed, seed)) for seed in range(4)]

    def work(seed):
        for _ in range(20):
            store.put("a", memoryview(versions[seed]))
            assert bytes(store.get("a")) in versions

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def test_eviction_is_lru_and_takes_a_prefix_from_its_end(small):
    fill(small, "abcd")
    small.touch("abc")
    for name, left in zip("efgh", ["abce", "abef", "aefg", "efgh"], strict=True):
        fill(small, name)
        assert (kept(small), small.used_bytes) == (left, 400)


def test_writing_an_entry_again_evicts_nothing(small):
    fill(small, "abcdda")
    assert (kept(small), small.used_bytes) == ("abcd", 400)


def test_an_entry_above_the_cap_is_left_out(small):
    fill(small, "a")
    small.put("b", blob(401))
    assert kept(small) == "a"
    small.put("b", blob(400))
    assert kept(small) == "b"


def test_the_folder_store_evicts_the_same_entries_as_the_memory_store(tmp_path):
    stores, draw = (in_memory(5000, True), FolderStore(tmp_path, 5000)), random.Random(0)
    names = [f"n{index}" for index in range(40)]
    for _ in range(400):
        name, size, used = draw.choice(names), draw.randrange(1, 600), draw.sample(names, 3)
        for store in stores:
            store.put(name, blob(size))
            store.touch(used)
        assert stores[0].has(names) == stores[1].has(names)
        assert stores[0].used_bytes == stores[1].used_bytes == sum(files(tmp_path).values())


def test_only_the_owner_can_read_a_folder(tmp_path):
    (tmp_path / SUBFOLDER).mkdir(0o755)
    fill(FolderStore(tmp_path, 400), "a")
    assert [stat.S_IMODE((tmp_path / SUBFOLDER / name).stat().st_mode) for name in ("", "a")] == [0o700, 0o600]


def test_reopening_with_a_smaller_cap_keeps_the_latest_entries_and_the_users_own_files(tmp_path):
    (tmp_path / "a").write_text("mine")
    (tmp_path / "draft.txt").write_text("mine")
    os.utime(tmp_path / "draft.txt", (0, 0))
    tmp_path.chmod(0o755)
    store = FolderStore(tmp_path, 400)
    fill(store, "abcd")
    store.touch("a")
    assert kept(FolderStore(tmp_path, 400)) == "abcd"
    smaller = FolderStore(tmp_path, 350)
    assert kept(smaller) == "abcd"  # it evicts only to write
    fill(smaller, "e")
    assert kept(smaller) == "ade"
    store.drop("a")
    assert (tmp_path / "a").read_text() == (tmp_path / "draft.txt").read_text() == "mine"
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


def test_a_cap_above_the_default_is_remembered_when_no_size_is_given(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.state.offload.stores.folder.DEFAULT_FOLDER_BYTES", 200)
    fill(FolderStore(tmp_path, 500), "abcd")
    fill(store := open_store(str(tmp_path), None), "ef")
    assert (kept(store), store.used_bytes) == ("bcdef", 500)
    fill(FolderStore(tmp_path, 100), "g")
    assert open_store(str(tmp_path), None).capacity_bytes == 200


def test_a_folder_that_another_user_makes_is_not_used(tmp_path, monkeypatch):
    store = FolderStore(tmp_path, 400)
    fill(FolderStore(tmp_path, 400), "a")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    for use in (lambda: store.get("a"), lambda: fill(store, "b"), lambda: FolderStore(tmp_path, 400)):
        with pytest.raises((PermissionError, StokerError), match="belongs to another user"):
            use()


def test_two_stores_share_entries_and_the_cap(tmp_path):
    stores = FolderStore(tmp_path, 16_000), FolderStore(tmp_path, 16_000)
    fill(stores[0], "ab")
    stores[1].drop("b")
    assert stores[1].get("a") == blob(100) and stores[1].used_bytes >= 0
    for index in range(600):
        fill(stores[index % 2], [f"n{index}"])
        assert sum(files(tmp_path).values()) <= 16_000 + 2 * 1100


def test_two_processes_write_and_evict_at_once(tmp_path):
    work = """
print(flush=True)
input()
for index in range(1000):
    store.put(f"n{index % 7}", memoryview(bytes([index % 7]) * 40_000))
    assert store.get(f"n{index % 5}") in (None, bytes([index % 5]) * 40_000)
"""
    command = [sys.executable, "-c", WRITER + work, tmp_path]
    writers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) for _ in range(2)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
    assert [writer.wait(PATIENCE_S) for writer in writers] == [0, 0]
    assert set(files(tmp_path).values()) == {40_000}


def test_a_killed_writer_leaves_only_a_draft_which_is_deleted_once_it_is_old(tmp_path):
    # The limit stops the write half way, and its signal comes before the store can clean up.
    work = """
import resource
store.put("a", memoryview(b"old"))
signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
store.put("a", memoryview(bytes(60_000)))
"""
    assert subprocess.run([sys.executable, "-c", WRITER + work, tmp_path]).returncode == -signal.SIGKILL
    assert FolderStore(tmp_path, 100_000).get("a") == b"old"
    [draft] = files(tmp_path).keys() - {"a"}
    assert files(tmp_path)[draft] == 30_000
    for name in ("a", draft):
        os.utime(tmp_path / SUBFOLDER / name, (0, 0))
    fill(store := FolderStore(tmp_path, 100_000), "b")
    assert files(tmp_path) == {"a": 3, "b": 100} and store.used_bytes == 103


@pytest.mark.parametrize("deleted", ["store", f"store/{SUBFOLDER}"])
def test_deleting_the_folder_clears_an_open_store(tmp_path, deleted):
    store = FolderStore(tmp_path / "store", 400)
    fill(store, "abcd")
    shutil.rmtree(tmp_path / deleted)
    store.touch("ab")
    store.drop("c")
    assert (kept(store), store.get("a")) == ("", None)
    fill(store, "efgh")
    assert (kept(store), store.used_bytes) == ("efgh", 400)
    assert stat.S_IMODE(Path(store.location).stat().st_mode) == 0o700


@pytest.mark.slow
def test_a_stopped_server_costs_one_warning_and_is_used_again_later(valkey, caplog, monkeypatch):
    clock, faults = SimpleNamespace(monotonic=lambda: 0), Faults()
    monkeypatch.setattr(guard, "time", clock)
    store = guard.GuardedStore(open_store(valkey.url, None), faults)
    fill(store, "a")
    valkey.stop()
    assert (kept(store), store.get("a")) == ("", None)
    valkey.start()
    with pytest.raises(guard.StoreError):
        fill(store, "b")
    clock.monotonic = lambda: guard.REST_SECONDS
    fill(store, "b")
    assert kept(store) == "b" and store.get("b") == blob(100)
    store.close()
    assert faults.count == len(caplog.records) == 1 and valkey.url in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("form", ["valkey://:{}@{}/1", "REDIS://default:{}@{}/", "valkey://{1}?password={0}"])
def test_a_password_is_used_and_never_shown(valkey, caplog, form):
    valkey.stop()
    valkey.start("--requirepass", "hunter/2")
    right, wrong = (
        guard.GuardedStore(open_store(form.format(password, f"127.0.0.1:{valkey.port}"), None), Faults())
        for password in ("hunter%2F2", "hunter3")
    )
    fill(right, "a")
    assert (kept(right), kept(wrong)) == ("a", "")
    valkey.stop()
    assert kept(right) == ""
    right.close()
    wrong.close()
    assert len(caplog.records) == 2 and "hunter" not in caplog.text + right.location + wrong.location


@pytest.mark.parametrize(
    ("typed", "folder"),
    [("~/kv", "home/kv"), (" kv/ ", "kv"), ("my kv/a", "my kv/a"), ("./host:6379", "host:6379"), ("a:b", "a:b")],
)
def test_folder_paths_are_accepted_as_people_type_them(tmp_path, monkeypatch, typed, folder):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    store = open_store(typed, None)
    assert (store.location, store.capacity_bytes) == (str(tmp_path / folder / SUBFOLDER), DEFAULT_FOLDER_BYTES)
    assert open_store(typed, 5).capacity_bytes == 5


@pytest.mark.parametrize(
    ("typed", "location"),
    [
        (" Valkey://127.0.0.1:6379/ ", "valkey://127.0.0.1:6379/"),
        ("REDISS://me:hunter@2@localhost/3", "rediss://localhost/3"),
        ("valkey://[::1]:6379", "valkey://[::1]:6379"),
        ("unix://:hunter2@/no/such.sock?db=1", "unix:///no/such.sock"),
    ],
)
def test_urls_are_accepted_as_people_type_them(typed, location):
    assert open_store(typed, None).location == location  # which does not connect


@pytest.mark.parametrize(
    ("typed", "size", "advice"),
    [
        ("localhost:6379", None, "valkey://"),
        ("localhost:6379/0", None, "valkey://"),
        ("[::1]:6379", None, "valkey://"),
        (":hunter/2@localhost:6379", None, "valkey://"),
        ("http://:hunter2@localhost:6379", None, "takes a folder"),
        ("valkey:localhost", None, "not a valid URL"),
        ("valkey://:hunter2@localhost:port", None, "not a valid URL"),
        ("valkey://localhost:99999", None, "not a valid URL"),
        ("valkey://localhost/first", None, "not a valid URL"),
        *[(f"valkey://:12{character}hunter@localhost", None, "percent-encoded") for character in "/?#"],
        ("valkey://:hunter2@localhost", 5, "limits a folder"),
        ("lmcache:file", 5, "limits a folder"),
        ("lmcache:", None, "lacks a path"),
        (" ", None, "lacks a path"),
        ("~no-such-user/kv", None, "home folder"),
        ("file", None, "Not a directory"),
    ],
)
def test_a_bad_kv_store_value_gets_advice_and_creates_no_folder(tmp_path, monkeypatch, typed, size, advice):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    with pytest.raises(StokerError, match=advice) as caught:
        open_store(typed, size)
    assert "hunter" not in str(caught.value) and list(tmp_path.iterdir()) == [tmp_path / "file"]
