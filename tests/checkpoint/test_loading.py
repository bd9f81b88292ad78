import os
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from stoker import StokerError
from stoker.checkpoint.file_version import FileVersion
from stoker.checkpoint.reads import ReadBatch
from stoker.checkpoint.safetensors import SafetensorsSource
from stoker.checkpoint.source import MatrixRef
from stoker.checkpoint.threads import run_tasks
from stoker.hardware.device import Device
from stoker.layers.moe import stacked_experts
from tests.support.models.loading import load_bank, load_dense
from tests.support.models.quantised import save


@pytest.fixture
def file(tmp_path):
    data = np.random.default_rng(0).integers(0, 256, 1 << 22, np.uint8)
    (tmp_path / "file").write_bytes(data)
    return FileVersion.of(str(tmp_path / "file"), (tmp_path / "file").stat()), data


def read_at(file, offsets, nbytes):
    (path, data), reads = file, ReadBatch()
    found = reads.add([(path, offset, "tensor") for offset in offsets], nbytes)
    reads.run()
    assert np.array_equal(found[:, 0], [data[offset : offset + nbytes] for offset in offsets])


@pytest.mark.parametrize(
    ("offsets", "calls"),
    [([300, 0, 100], 1), ([0, 1 << 20], 2), ([0, 50], 2), (range(0, 200 * 1000, 200), 2)],
    ids=["neighbours", "far_apart", "overlapping", "more_than_a_call_takes"],
)
def test_neighbouring_ranges_share_a_system_call(file, monkeypatch, offsets, calls):
    made, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: made.append(1) or preadv(*arguments))
    read_at(file, offsets, 100)
    assert len(made) == calls


def test_a_short_read_is_resumed(file, monkeypatch):
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: min(preadv(*arguments), 70))
    read_at(file, [0, 100, 250, 350], 100)


def test_columns_are_read_across_several_bands(file):
    (path, data), reads = file, ReadBatch()
    found = reads.add([(path, 4000, "tensor")], 96, 1024, 4096)
    reads.run()
    assert np.array_equal(found[0], data.reshape(1024, 4096)[:, 4000:])


@pytest.mark.parametrize("transposed", [False, True])
def test_loading_never_holds_a_whole_large_tensor(tmp_path, set_task_bytes, transposed):
    size, shape = 32 << 20, (2, 2048, 2048)
    tensors = {"in": torch.ones(shape), "out": torch.ones(2, *((1024, 2048) if transposed else (2048, 1024)))}
    folder = save(tmp_path, tensors | {"dense.weight": torch.ones(4096, 2048)}, {})
    source = SafetensorsSource(folder / "config.json", [folder / "model.safetensors"])
    set_task_bytes(1 << 18)
    tracemalloc.start()  # tracemalloc sees NumPy's buffers, which hold everything that is read
    try:
        load_dense(source, MatrixRef("dense", 4096, 2048))
        load_bank(source, stacked_experts("in", "out", 2, 2048, 1024, transposed=transposed))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < size
    assert str(folder) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("error", [StokerError, KeyboardInterrupt])
def test_an_error_or_an_interrupt_stops_the_readers(error):
    begun, never = [], threading.Event()

    def task():
        begun.append(1)
        if error is StokerError and len(begun) == 1:
            raise error
        never.wait(0.02)
        return 1

    def progress(nbytes):
        if error is KeyboardInterrupt:
            raise error

    with pytest.raises(error):
        run_tasks([task] * 1000, Device("cpu"), progress)
    assert len(begun) < 500
    assert not any(thread.name.startswith("stoker-load") for thread in threading.enumerate())


def test_loading_threads_use_one_torch_thread_and_restore_the_setting():
    before, counts = torch.get_num_threads(), []
    torch.set_num_threads(3)
    try:
        run_tasks([torch.get_num_threads] * 20, Device("cpu"), counts.append)
        with ThreadPoolExecutor() as pool:
            assert (set(counts), pool.submit(torch.get_num_threads).result()) == ({1}, 3)
    finally:
        torch.set_num_threads(before)
