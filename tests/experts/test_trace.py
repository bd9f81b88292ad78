"""Writing and reading trace files: a killed writer, a full disk, other people's files, and damaged ones."""

import errno
import io
import os
import resource
import subprocess
import sys
import tracemalloc
import zipfile
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest

from stoker import StokerError
from stoker.experts.trace import read_trace
from stoker.experts.trace_writer import TraceWriter
from tests.support.traces import random_trace

TRACE = random_trace(300, layers=3, experts=8, top_k=2, batches=[1, 4])
ARRAYS = {"experts": TRACE.experts, "sequence": TRACE.sequence, "step": TRACE.step, "num_experts": 8}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.npz"


def assert_holds(path, expected):
    trace = read_trace(path)
    with np.load(path) as arrays:
        assert (arrays["num_experts"], trace.num_experts, arrays["version"]) == (8, 8, 1)
        for name, dtype in [("experts", np.int16), ("sequence", np.int32), ("step", np.int64)]:
            for found in (arrays[name], getattr(trace, name)):
                assert found.dtype == dtype
                assert np.array_equal(found, getattr(expected, name))


def test_the_file_is_readable_after_every_add_and_compact_after_close(path):
    with closing(TraceWriter(path, 3, 2, 8)) as writer:
        for start in range(0, len(TRACE), 17):
            writer.add(TRACE[start : start + 17])
            assert_holds(path, TRACE[: start + 17])
    writer.close()
    assert_holds(path, TRACE)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    assert path.stat().st_size < 24 * len(TRACE) + 2000
    assert list(path.parent.iterdir()) == [path]


def test_a_killed_writer_leaves_what_it_had_added(path):
    script = """
import itertools, sys
import numpy as np
from stoker.experts.trace import Trace
from stoker.experts.trace_writer import TraceWriter
writer = TraceWriter(sys.argv[1], 1, 1, 8)
for step in itertools.count():
    writer.add(Trace(np.full((1, 1, 1), step % 8), np.zeros(1), np.full(1, step), 8))
    if step == 1500:
        print(flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", script, path], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
    trace = read_trace(path)
    assert len(trace) > 1500
    assert np.array_equal(trace.step, np.arange(len(trace)))
    with np.load(path) as arrays:
        assert np.array_equal(arrays["experts"].ravel(), trace.step % 8)


@pytest.mark.parametrize("writes", range(6))
def test_an_add_that_fails_after_any_write_keeps_the_earlier_tokens(path, monkeypatch, writes):
    class Failing(io.FileIO):
        left = writes

        def write(self, data):
            self.left -= 1
            if self.left < 0:
                raise OSError(errno.EIO, "Input/output error")
            return super().write(data)

    writer = TraceWriter(path, 3, 2, 8)
    writer.add(TRACE[:20])
    writer.add(TRACE[20:30])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(Path, "open", lambda self, mode: Failing(self, mode))
        writer.add(TRACE[100:110])
    assert np.array_equal(read_trace(path).step, TRACE.step[:30])
    writer.add(TRACE[30:35])
    assert_holds(path, TRACE[:35])


def test_a_full_disk_raises_and_keeps_the_earlier_tokens(path):
    writer, limits = TraceWriter(path, 3, 2, 8), resource.getrlimit(resource.RLIMIT_FSIZE)
    writer.add(TRACE[:20])
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            writer.add(TRACE[20:])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_holds(path, TRACE[:20])
    assert list(path.parent.iterdir()) == [path]
    writer.add(TRACE[20:])
    writer.close()
    assert_holds(path, TRACE)


def test_the_writer_uses_bounded_memory_and_writes_a_linear_number_of_bytes(path):
    def written_bytes():
        return int(Path("/proc/self/io").read_text().split()[3])

    piece, before = random_trace(256, layers=40, experts=8, top_k=8), written_bytes()
    tracemalloc.start()
    try:
        with closing(TraceWriter(path, 40, 8, 8)) as writer:
            for _ in range(200):
                writer.add(piece)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 8
    assert written_bytes() - before < 6 * path.stat().st_size


def test_an_earlier_trace_is_kept_until_the_first_token_is_written(path):
    np.savez(path, experts=TRACE.experts[:5])
    with closing(TraceWriter(path, 3, 2, 8)) as writer:
        writer.add(TRACE[:0])
    assert len(read_trace(path)) == 5
    (link := path.with_name("link")).symlink_to(path)
    with closing(TraceWriter(link, 3, 2, 8)) as writer:
        writer.add(TRACE)
    assert_holds(path, TRACE)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_text("my notes"),
        lambda path: np.savez(path, weights=np.ones(3)),
        lambda path: np.savez(path, experts=np.ones((2, 3, 2))),
        lambda path: np.savez(path, **ARRAYS, labels=np.ones(3)),
        lambda path: np.savez(path, **ARRAYS, version=2),
    ],
    ids=["text", "other_arrays", "weights_of_experts", "a_trace_and_more", "a_later_version"],
)
def test_a_file_that_holds_anything_but_a_trace_is_not_replaced(path, write):
    write(path)
    before = path.read_bytes()
    with pytest.raises(StokerError, match="would be lost"):
        TraceWriter(path, 3, 2, 8)
    assert path.read_bytes() == before


@pytest.mark.parametrize("tokens", [0, 20])
def test_a_file_that_replaces_the_trace_during_the_run_is_left_alone(path, tokens):
    writer = TraceWriter(path, 3, 2, 8)
    writer.add(TRACE[:tokens])
    path.write_text("my notes")
    with pytest.raises(FileExistsError):
        writer.add(TRACE[20:21])
    with suppress(FileExistsError):
        writer.close()
    assert path.read_text() == "my notes"


def test_an_empty_file_becomes_a_private_trace_and_no_other_file_changes(path):
    path.touch(0o644)
    (neighbour := path.with_name(f"{path.name}.tmp")).write_text("mine")
    with closing(TraceWriter(path, 3, 2, 8)) as writer:
        writer.add(TRACE)
    assert_holds(path, TRACE)
    assert neighbour.read_text() == "mine" and path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("name", [".", "pipe", "pipe/trace.npz", "missing/trace.npz", "x" * 300])
def test_an_unwritable_path_is_refused_at_once(tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(StokerError, match=f"Cannot write a trace to {tmp_path / name}"):
        TraceWriter(tmp_path / name, 3, 2, 8)


def test_a_file_with_only_the_experts_array_is_a_trace(path):
    np.savez_compressed(path, experts=np.asfortranarray(TRACE.experts.astype(">u4")))
    trace = read_trace(path)
    assert np.array_equal(trace.experts, TRACE.experts)
    assert (trace.step.tolist(), trace.sequence.any(), trace.num_experts) == (list(range(len(TRACE))), False, 8)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"experts": None}, "'experts' is missing"),
        ({"experts": TRACE.experts[:0]}, "'experts' is empty"),
        ({"experts": TRACE.experts[0]}, "tokens, layers, top-k"),
        ({"experts": TRACE.experts / 2}, "not float64"),
        ({"experts": TRACE.experts.astype(object)}, "'experts' holds pickled objects"),
        ({"experts": TRACE.experts - 1}, "ids from -1 to 6"),
        ({"experts": TRACE.experts + 1}, "ids from 1 to 8, outside 0 to 7"),
        ({"experts": TRACE.experts.astype(int) + 65536, "num_experts": None}, "outside 0 to 1023"),
        ({"experts": TRACE.experts // 2}, "same expert twice"),
        ({"experts": np.zeros((1, 5000, 1), int)}, "5000 layers"),
        ({"num_experts": 10**12}, "'num_experts' must be from 1 to 1024"),
        ({"num_experts": [8, 8]}, "'num_experts' must be integers"),
        ({"sequence": TRACE.sequence[1:]}, f"'sequence' has {len(TRACE) - 1} tokens"),
        ({"step": np.arange(5000)}, "'step' has 5000 tokens"),
        ({"step": TRACE.step[::-1]}, "'step' decreases"),
        ({"version": 2, "experts": None}, "format version 2"),
    ],
)
def test_malformed_arrays_are_refused_by_name(path, changes, named):
    np.savez(path, **{name: array for name, array in (ARRAYS | changes).items() if array is not None})
    with pytest.raises(StokerError, match=f"{path}.*{named}"):
        read_trace(path)


def test_an_absurd_shape_is_refused_before_it_is_allocated(path):
    with zipfile.ZipFile(path, "w") as archive, archive.open("experts.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<i2", "fortran_order": False, "shape": (10**15, 4, 2)})
    with pytest.raises(StokerError, match=r"'experts' declares the shape \[1000000000000000, 4, 2\], but holds 0"):
        read_trace(path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_cut_or_damaged_file_is_refused_or_reads_the_same(path, save):
    save(path, experts=TRACE.experts)
    whole = path.read_bytes()
    for at in [*range(200), *range(len(whole) - 100, len(whole))]:
        path.write_bytes(whole[:at])
        with pytest.raises(StokerError, match="cannot be read as a trace"):
            read_trace(path)
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x0C]) + whole[at + 1 :])
        try:
            assert np.array_equal(read_trace(path).experts, TRACE.experts)
        except StokerError as error:
            assert str(path) in str(error)
