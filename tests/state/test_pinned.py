"""The RAM tier keeps payloads in pinned slabs, and a load reads them where they lie."""

import random
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from stoker.hardware.device import Device
from stoker.hardware.threads import DaemonExecutor
from stoker.kernels import kernels_for
from stoker.startup.tiers import may_pin
from stoker.state.layout import CHUNK_PAGES, CHUNK_TOKENS, KvSpec, RecurrentSpec, StateLayout
from stoker.state.offload import in_place, slabs, worker
from stoker.state.offload.codec import HEADER_BYTES, Codec
from stoker.state.offload.completion import Transfer
from stoker.state.offload.entries import block_bytes, entries_of
from stoker.state.offload.faults import Faults
from stoker.state.offload.in_place import InPlaceMover
from stoker.state.offload.mover import Mover
from stoker.state.offload.slabs import SlabAllocator
from stoker.state.offload.staging import StagingPool
from stoker.state.offload.stores.memory import MemoryStore
from stoker.state.offload.tiers import Tiers
from stoker.state.offload.worker import TransferWorker
from stoker.state.pages import extend_keys
from stoker.state.pool import page_offset
from tests.support.context import ask, start, wipe_device
from tests.support.oracles.transformers_oracle import assert_as_close_as_bf16, random_prompts

CHUNKS, SLAB_BYTES = 6, 200_000
PLAIN = StateLayout((*[KvSpec(2, 64)] * 3, RecurrentSpec(70_000)))
WITH_HEAD = StateLayout((*PLAIN.specs, KvSpec(2, 64), RecurrentSpec(100)), mtp_specs=2)


def contents(payload):
    return b"".join(payload.arrays())


@pytest.mark.parametrize("seed", range(4))
def test_random_puts_drops_and_holds_agree_with_a_dict(seed):
    rng, capacity = random.Random(seed), 20_000
    allocator = SlabAllocator(Device("cpu"), capacity, 64, 3000)
    store, expected, held, names = MemoryStore(capacity, allocator), {}, {}, [f"n{index}" for index in range(40)]
    for _ in range(600):
        name, luck = rng.choice(names), rng.random()
        if luck < 0.6:
            expected.pop(name, None)
            expected[name] = rng.randbytes(rng.choice([10, 64, 320, rng.randrange(65, 5000)]))
            store.put(name, memoryview(expected[name]))
            while sum(map(len, expected.values())) > capacity:
                del expected[next(iter(expected))]
        elif luck < 0.7:
            store.drop(name)
            expected.pop(name, None)
        elif store.get_pinned(name):
            held[rng.randrange(3)] = store.get_pinned(name), expected[name][HEADER_BYTES:]
        assert [store.get(name) for name in names] == [expected.get(name) for name in names]
        assert all(contents(payload) == original for payload, original in held.values())
        assert store.used_bytes == sum(map(len, expected.values()))
        assert allocator.pinned_bytes <= 1.01 * capacity + 64

    held.clear()
    for name in names:
        store.drop(name)
    everything = allocator.copy_of(np.zeros(allocator.pinned_bytes, np.uint8))
    assert len(everything.runs) == len({slab for slab, _, _ in everything.runs}) == 7  # no block is lost or left apart


def test_slabs_are_pinned_as_the_store_fills_reused_when_it_is_full_and_freed_when_it_closes(device):
    allocator = SlabAllocator(Device(device), 1 << 20, 4096, 1 << 18)
    store, entry, pinned_bytes = MemoryStore(1 << 20, allocator), random.Random(0).randbytes(HEADER_BYTES + 65536), []
    for name in map(str, range(40)):
        store.put(name, memoryview(entry))
        pinned_bytes.append(allocator.pinned_bytes)
        assert store.get_pinned(name)
    assert pinned_bytes == [min(4, index // 4 + 1) << 18 for index in range(40)]
    payload = store.get_pinned("39")
    slab = weakref.ref(payload.runs[0][0])
    assert device == "cpu" or slab().memory.is_pinned()
    store.close()
    store.put("a", memoryview(bytes(len(entry))))
    assert contents(payload) == entry[HEADER_BYTES:]
    del payload
    assert slab() is None


class Rig:
    """An arena of random bytes whose prefix has been saved from some pages, and is loaded to others."""

    def __init__(self, device, state_layout):
        self.device, self.layout, self.keys = Device(device), state_layout, []
        extend_keys(self.keys, range(CHUNKS * CHUNK_TOKENS))
        self.row = len(self.keys) * state_layout.page_bytes
        generator = torch.Generator().manual_seed(0)
        self.source = torch.randint(256, (self.row + state_layout.recurrent_bytes,), generator=generator).byte()
        self.memory, kernels = self.source.clone().to(self.device.torch), kernels_for(self.device, 1)
        self.kernels = SimpleNamespace(scatter=kernels.scatter)  # so that a test can watch the launches in place
        self.mover = Mover(self.device, kernels, self.memory, StagingPool(self.device, 1))
        self.in_place = InPlaceMover(self.device, self.kernels, self.memory)
        self.store = MemoryStore(1 << 22, SlabAllocator(self.device, 1 << 22, block_bytes(state_layout), SLAB_BYTES))
        self.tiers = Tiers(Codec(bytes(16), bytes(range(16))), self.store, None, Faults())
        self.worker = TransferWorker(state_layout, self.tiers)
        saved = self.transfer(False, range(len(self.keys)))
        assert self.worker.save(saved, self.mover)
        self.names = [self.tiers.codec.name(entry.info) for entry in entries_of(saved, state_layout)]
        self.order = [*range(8), *random.Random(0).sample(range(8, len(self.keys)), len(self.keys) - 8)]
        self.loading, self.was_staged = self.transfer(True, self.order), False
        self.memory.fill_(255)
        self.device.synchronize()

    def transfer(self, is_load, order):
        pages = [index * self.layout.page_bytes // page_offset(1) for index in order]
        return Transfer(is_load, self.keys, pages, {CHUNKS * CHUNK_TOKENS: [(self.row, self.layout.recurrent_bytes)]})

    def load(self):
        def parallel_map(work, items):
            self.was_staged = True
            return map(work, items)

        thread = DaemonExecutor("test", 1, self.device.new_stream())
        try:
            return thread.submit(self.worker.load, self.loading, self.in_place, self.mover, parallel_map).result()
        finally:
            thread.shutdown()
            self.tiers.close()

    def before_each_launch(self, action):
        scatter = self.kernels.scatter
        self.kernels.scatter = lambda *arguments: (action(), scatter(*arguments))

    def pages(self):
        """Returns the prefix's pages in order, as they were loaded and as they were saved."""
        loaded, saved = (memory[: self.row].view(len(self.keys), -1) for memory in (self.memory.cpu(), self.source))
        return loaded[self.order], saved

    def has_arrived(self):
        return torch.equal(*self.pages()) and torch.equal(self.memory[self.row :].cpu(), self.source[self.row :])


@pytest.mark.parametrize("state_layout", [PLAIN, WITH_HEAD])
@pytest.mark.parametrize("table_extents", [3, in_place.TABLE_EXTENTS])
def test_a_pinned_prefix_is_loaded_in_place(device, monkeypatch, state_layout, table_extents):
    monkeypatch.setattr(in_place, "TABLE_EXTENTS", table_extents)
    monkeypatch.setattr(worker, "IN_PLACE_BATCH_BYTES", 500_000)
    rig = Rig(device, state_layout)
    assert rig.load() and rig.has_arrived() and not rig.was_staged
    assert rig.loading.reached == CHUNKS * CHUNK_TOKENS
    assert rig.tiers.read_bytes == rig.tiers.written_bytes


def test_a_load_takes_one_launch_for_each_slab():
    rig, launches = Rig("cpu", PLAIN), []
    used = {slab for name in rig.names for slab, _, _ in rig.store.get_pinned(name).runs}
    rig.before_each_launch(lambda: launches.append(None))
    assert rig.load() and len(launches) == len(used)


def test_resident_pages_are_left_alone(device):
    rig = Rig(device, WITH_HEAD)
    rig.loading.resident_pages = resident = CHUNK_PAGES + 3
    assert rig.load()
    loaded, saved = rig.pages()
    assert (loaded[:resident] == 255).all() and torch.equal(loaded[resident:], saved[resident:])


def test_entries_that_are_evicted_during_a_load_still_arrive(device):
    rig = Rig(device, WITH_HEAD)

    def replace_everything():
        for index in range(30):
            rig.store.put(f"other-{index}", memoryview(bytes(HEADER_BYTES + 196_608)))
        assert not any(rig.store.has(rig.names))

    rig.before_each_launch(replace_everything)
    assert rig.load() and rig.has_arrived()


def test_a_load_that_fails_holds_its_payloads_until_the_device_is_done(monkeypatch):
    rig, while_waiting = Rig("cpu", PLAIN), []
    originals = [contents(rig.store.get_pinned(name)) for name in rig.names]
    views = [rig.store.get_pinned(name).arrays() for name in rig.names]
    monkeypatch.setattr(worker, "IN_PLACE_BATCH_BYTES", 1)
    failures = iter([False] * 3 + [True])

    def launch():
        if next(failures):
            raise RuntimeError("no launch")

    def wait(event):
        for index in range(30):
            rig.store.put(f"other-{index}", memoryview(bytes(HEADER_BYTES + 196_608)))
        while_waiting.extend(b"".join(arrays) for arrays in views)

    rig.before_each_launch(launch)
    monkeypatch.setattr(rig.device, "sleep_until", wait)
    with pytest.raises(RuntimeError, match="no launch"):
        rig.load()
    assert while_waiting[:4] == originals[:4] and while_waiting[4:] != originals[4:]


def test_a_cancelled_load_stops_after_its_batch(device, monkeypatch):
    monkeypatch.setattr(worker, "IN_PLACE_BATCH_BYTES", 2 * CHUNK_PAGES * PLAIN.page_bytes)
    rig = Rig(device, PLAIN)
    rig.before_each_launch(lambda: setattr(rig.loading, "deadline", 0))
    assert not rig.load()
    loaded, saved = rig.pages()
    assert (rig.loading.reached, rig.tiers.faults.count) == (2 * CHUNK_TOKENS, 0)
    assert torch.equal(loaded[:8], saved[:8]) and (loaded[8:] == 255).all()


def test_a_missing_chunk_ends_the_prefix_and_a_heads_missing_chunk_becomes_zeros(device):
    rig = Rig(device, WITH_HEAD)
    rig.store.drop(rig.names[3])
    rig.store.drop(rig.names[CHUNKS + 1])  # the head's first, which follows the model's chunks and snapshot
    assert not rig.load() and rig.loading.reached == 3 * CHUNK_TOKENS
    loaded, saved = rig.pages()
    saved[:CHUNK_PAGES, PLAIN.page_bytes :] = 0
    assert torch.equal(loaded[: 3 * CHUNK_PAGES], saved[: 3 * CHUNK_PAGES])


@pytest.mark.parametrize("allowed", [0, 3])
def test_what_the_driver_refuses_to_pin_is_staged_and_it_is_not_asked_again(device, monkeypatch, allowed):
    attempts = []

    def pin(count, device, lengths, pin=slabs.partly_pinned_bytes):
        attempts.append(count)
        return pin(count, device, lengths if len(attempts) <= allowed else [])

    monkeypatch.setattr(slabs, "partly_pinned_bytes", pin)
    rig = Rig(device, PLAIN)
    assert sum(bool(rig.store.get_pinned(name)) for name in rig.names) == allowed
    assert rig.load() and rig.has_arrived() and rig.was_staged
    assert (len(attempts), rig.tiers.faults.count) == (allowed + 1, 0)


@pytest.mark.parametrize(
    ("is_cuda", "is_wsl", "pinned_layers", "expected"),
    [(True, False, 2, True), (True, True, 2, False), (True, False, 1, False), (False, False, 2, False)],
)
def test_nothing_is_pinned_where_pinned_memory_is_scarce(is_cuda, is_wsl, pinned_layers, expected):
    gpu, machine = SimpleNamespace(is_gpu=True, is_cuda=is_cuda), SimpleNamespace(is_wsl=is_wsl)
    assert may_pin(gpu, machine, SimpleNamespace(pinned_layers=pinned_layers, layouts=[None] * 2)) == expected


def test_an_engine_resumes_from_ram_without_staging(hybrid, device, monkeypatch):
    [prompt] = random_prompts(400)
    monkeypatch.delattr(Mover, "to_device")
    with start(hybrid, device, kv_host_memory="64MiB") as llm:
        ask(llm, prompt)
        wipe_device(llm)
        output = ask(llm, prompt)
        assert (output.cached_tokens, llm.status()["kv_faults"]) == (384, 0)
    assert_as_close_as_bf16(hybrid, [prompt], [output])
