"""A folder on a disk that is smaller than the store's cap."""

import errno
import os
import shutil

import pytest

from stoker.state.offload.faults import Faults
from stoker.state.offload.stores.folder import SUBFOLDER, FolderStore
from stoker.state.offload.stores.guard import GuardedStore

ENTRY = memoryview(bytes(100))


class Disk:
    """A fake disk of 2,000 bytes, so a store leaves 100 free. A quota refuses writes while space still looks free."""

    def __init__(self, folder, monkeypatch):
        self.others_bytes, self.quota_bytes, self._folder = 1500, 2000, folder / SUBFOLDER
        write = FolderStore._write_once

        def write_if_it_fits(store, name, blob):
            if self.used_bytes + len(blob) > self.quota_bytes:
                raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
            write(store, name, blob)

        monkeypatch.setattr(FolderStore, "_write_once", write_if_it_fits)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: (2000, self.used_bytes, 2000 - self.used_bytes))

    @property
    def used_bytes(self):
        return self.others_bytes + sum(path.stat().st_size for path in self._folder.iterdir())

    @property
    def kept(self):
        return "".join(sorted(path.name for path in self._folder.iterdir()))


@pytest.fixture
def disk(tmp_path, monkeypatch):
    return Disk(tmp_path, monkeypatch)


def fill(store, names):
    for name in names:
        store.put(name, ENTRY)


def test_the_store_evicts_the_oldest_and_follows_the_disks_free_space(disk, tmp_path, caplog):
    store = GuardedStore(FolderStore(tmp_path, 1000), faults := Faults())
    fill(store, "abcdefgh")
    assert (disk.kept, store.capacity_bytes, store.used_bytes) == ("efgh", 400, 400)
    disk.others_bytes = 1600
    fill(store, "i")
    assert disk.kept == "ghi"
    disk.others_bytes = 0
    assert store.has(["a"]) == [False] and store.capacity_bytes == 1000
    fill(store, "jklmnopq")
    assert disk.kept == "hijklmnopq" and faults.count == 0
    assert caplog.text.count("too full for --kv-store-size") == 1
    store.close()


def test_the_store_evicts_when_a_quota_refuses_a_write(disk, tmp_path):
    disk.others_bytes, disk.quota_bytes = 0, 300
    fill(store := FolderStore(tmp_path, 1000), "abcdefgh")
    assert (disk.kept, store.used_bytes) == ("fgh", 300)
    disk.quota_bytes = 0
    with pytest.raises(OSError, match="quota"):
        fill(store, "i")
    assert (disk.kept, store.used_bytes) == ("", 0)


def test_an_entry_that_the_disk_could_never_hold_evicts_nothing(disk, tmp_path):
    fill(store := FolderStore(tmp_path, 1000), "abc")
    with pytest.raises(OSError, match="No space left"):
        store.put("d", memoryview(bytes(500)))
    assert disk.kept == "abc"
