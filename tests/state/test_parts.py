"""Unit tests of the parts of state/offload: the codec, the policy, the mover, the worker and completions."""

import random
import struct
import threading
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
import xxhash

from stoker.hardware.device import Device
from stoker.kernels import kernels_for
from stoker.state.layout import KvSpec, RecurrentSpec, StateLayout
from stoker.state.offload import policy
from stoker.state.offload.codec import HEADER_BYTES, BadEntryError, Codec, EntryInfo, EntryKind, fingerprint
from stoker.state.offload.completion import Completions, Transfer
from stoker.state.offload.faults import Faults
from stoker.state.offload.in_place import InPlaceMover
from stoker.state.offload.mover import Mover
from stoker.state.offload.policy import LoadPolicy, snapshot_positions
from stoker.state.offload.staging import InFlightLimit, StagingPool
from stoker.state.offload.stores.memory import MemoryStore
from stoker.state.offload.tiers import Tiers
from stoker.state.offload.worker import TransferWorker
from stoker.state.pages import extend_keys
from stoker.state.pool import page_offset

STATE_LAYOUT = StateLayout((KvSpec(2, 64), KvSpec(2, 64, 128), RecurrentSpec(100)))
CODEC, INFO = Codec(bytes(range(16))), EntryInfo(EntryKind.SNAPSHOT, 256, b"k" * 16, 32)


def sealed():
    entry, payload = CODEC.blank(INFO)
    payload[:] = np.arange(32)
    return CODEC.seal(INFO, entry)


def test_format_version_1_matches_the_manual():
    """Users' stores hold these names and bytes, so they must never change."""
    payload, keys = bytes(range(32)), []
    header = b"STKV" + struct.pack("<HHQQ", 1, 2, 256, 32) + bytes(range(16)) + b"k" * 16
    assert bytes(sealed()) == header + struct.pack("<Q", xxhash.xxh3_64_intdigest(payload)) + payload
    assert CODEC.name(INFO) == "0001020304050607-bundle-" + "6b" * 16
    extend_keys(keys, range(64))
    assert keys[1].hex() == "64bbdcc22d9e80a08fbd9a8664d0f9c7"
    assert fingerprint({"files": ["ab"]}, STATE_LAYOUT).hex() == "45bc58ae5c51b64891fd3776b7b16f73"


def test_an_entry_with_any_byte_changed_is_refused():
    assert CODEC.open(INFO, sealed()).tolist() == list(range(32))
    for index in range(HEADER_BYTES + 32):
        blob = bytearray(sealed())
        blob[index] ^= 0x10
        with pytest.raises(BadEntryError):
            CODEC.open(INFO, memoryview(blob))


def test_the_fingerprint_covers_the_model_the_geometry_the_type_and_the_rank():
    reshaped = StateLayout((KvSpec(4, 32), *STATE_LAYOUT.specs[1:]))
    cases = ("a", STATE_LAYOUT), ("b", STATE_LAYOUT), ("a", reshaped), ("a", STATE_LAYOUT.in_fp8())
    ranks = ("a", STATE_LAYOUT, 0, 2), ("a", STATE_LAYOUT, 1, 2)
    assert len({fingerprint(*case) for case in cases + ranks}) == 6


def test_snapshots_are_taken_at_the_end_the_fork_and_ever_sparser_turns():
    tokens = [0] * 32000
    tokens[100::700] = [9] * len(tokens[100::700])
    assert snapshot_positions(tokens, 0, 5000, {9}) == [31872, 4992, 31488, 30080, 24576, 2176]
    assert snapshot_positions(tokens, 30720, 30720, {9}) == [31872, 30720, 31488]
    assert snapshot_positions(tokens[:129], 0, 0, {9}) == [128]
    assert snapshot_positions(tokens[:128], 0, 0, {9}) == []


def test_a_prefix_is_loaded_only_if_faster_than_prefill_and_a_slow_tier_is_retried(monkeypatch):
    clock = [1000.0]
    monkeypatch.setattr(policy.time, "monotonic", lambda: clock[0])
    measured, fixed = LoadPolicy(None), LoadPolicy(500)
    assert measured.should_load("disk", 10**12, 1)
    for each in (measured, fixed):
        each.prefill.add(1000, 1.0)
        each.loads["disk"].add(10**9, 1.0)
    assert [measured.should_load("disk", 10**9, tokens) for tokens in (900, 1100)] == [False, True]
    assert [fixed.should_load("disk", 10**9, tokens) for tokens in (499, 500)] == [False, True]
    assert measured.should_load("host", 10**9, 900)
    clock[0] += 61
    assert measured.should_load("disk", 10**9, 900)
    assert [measured.patience_seconds(tokens) for tokens in (100, 50_000)] == [5, 100]


def test_the_in_flight_limit_refuses_without_waiting():
    limit = InFlightLimit(2)
    assert [limit.take() for _ in range(3)] == [True, True, False]
    limit.give_back()
    assert (limit.take(), limit.refusals) == (True, 1)


def on_threads(count, work):
    threads = [threading.Thread(target=work, args=(index,)) for index in range(count)]
    for thread in threads:
        thread.start()
    return threads


@pytest.mark.parametrize("buffer_bytes", [4096, 1 << 20])
def test_more_threads_than_staging_buffers_move_segments_of_any_size(device, buffer_bytes):
    device, rng, share = Device(device), random.Random(0), 1 << 18
    source = torch.randint(256, (4 * share,), dtype=torch.uint8)
    memory, back = torch.zeros_like(source, device=device.torch), np.zeros(len(source), np.uint8)
    mover = Mover(device, kernels_for(device, 1), memory, StagingPool(device, 2, buffer_bytes))
    cuts = [0, *sorted(rng.sample(range(16, share // 2, 16), 700)), share]
    enter = device.new_stream()

    def move(index):
        enter()
        ranges = [(index * share + start, index * share + end) for start, end in pairwise(cuts)]
        runs = [ranges[first : first + 7] for first in range(0, len(ranges), 7)]
        mover.to_device(
            ([(start, end - start) for start, end in run], np.concatenate([source[start:end] for start, end in run]))
            for run in (run[::-1] for run in runs)
        )
        mover.to_host(([(start, end - start) for start, end in run], back[run[0][0] : run[-1][1]]) for run in runs)

    for thread in on_threads(4, move):
        thread.join()
    assert torch.equal(memory.cpu(), source)
    assert (back == source.numpy()).all()


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_large_snapshot_is_uploaded_in_parallel_only_after_its_checksum_passes(is_damaged):
    device, state_layout, keys, jobs = Device("cpu"), StateLayout((KvSpec(2, 64), RecurrentSpec(5 << 20))), [], []
    extend_keys(keys, range(128))
    pages, recurrent_start = (
        [index * state_layout.page_bytes // page_offset(1) for index in (2, 0, 3, 1)],
        4 * state_layout.page_bytes,
    )
    memory = torch.randint(256, (recurrent_start + state_layout.recurrent_bytes,), dtype=torch.uint8)
    source, snapshots, store = (
        memory.clone(),
        {128: [(recurrent_start, state_layout.recurrent_bytes)]},
        MemoryStore(1 << 30),
    )
    mover = Mover(device, kernels_for(device, 1), memory, StagingPool(device, 1))
    worker = TransferWorker(state_layout, Tiers(CODEC, store, None, Faults()))
    assert worker.save(Transfer(False, keys, pages, snapshots), mover)
    store.get(CODEC.name(EntryInfo(EntryKind.SNAPSHOT, 128, keys[-1], 0)))[-1] ^= is_damaged
    memory.zero_()

    def parallel_map(work, items):
        jobs.append([work(item) for item in list(items)[::-1]])
        return jobs[-1]

    in_place = InPlaceMover(device, kernels_for(device, 1), memory)
    assert worker.load(Transfer(True, keys, pages, snapshots), in_place, mover, parallel_map) != is_damaged
    worker.tiers.close()
    if is_damaged:
        assert not memory[recurrent_start:].any()
    else:
        assert torch.equal(memory, source) and len(jobs[-1]) == 3  # 20 MiB


def test_each_transfer_reported_from_many_threads_is_taken_exactly_once():
    completions, seen = Completions(), []
    transfers = [replace(Transfer(bool(index % 2), (), (), {}), reached=index) for index in range(40_000)]

    def report(first):
        for transfer in transfers[first::8]:
            completions.report(transfer, transfer.reached % 3 > 0)

    threads = on_threads(8, report)
    while len(seen) < len(transfers):
        assert completions.wait(60)
        for kind, ended in vars(completions.take()).items():
            seen += [(transfer.reached, kind) for transfer in ended]
    for thread in threads:
        thread.join()
    kinds = ("failed_saves", "saved"), ("failed_loads", "loaded")
    assert sorted(seen) == [(index, kinds[index % 2][index % 3 > 0]) for index in range(len(transfers))]
    assert not any(vars(completions.take()).values())
