"""`HybridDecodeExecutor` over a small random bank: its results, its order of calls, and a CPU that fails."""

import gc
import itertools
import os
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from stoker import EngineError
from stoker.experts.clock import MissClock
from stoker.experts.executor import HybridDecodeExecutor
from stoker.experts.idle import IdleLink
from stoker.experts.schedule import DeviceExperts, NextRouter
from stoker.kernels.cpu import start_worker
from stoker.kernels.mailbox import ANSWERED, HEARTBEAT, POSTED, SHARE
from stoker.kernels.placement import FETCHED, MISSING, SplitRule
from tests.support.backends import assert_close, open_target
from tests.support.rig import LAYOUTS, Rig

ALL_EIGHT = [[0, 1], [2, 3], [4, 5], [6, 7]]


class Spy:
    """Wraps kernels, and records the order in which their ops are called."""

    def __init__(self, kernels):
        self.kernels, self.calls = kernels, []

    def __getattr__(self, op):
        self.calls.append(op)
        return getattr(self.kernels, op)


def test_routes_are_rewritten_to_slots_in_place(machine):
    rig = Rig(*machine, SplitRule())
    routed = rig.routed([[7, 5], [5, 6], [-1, -1]])
    rig.run(1, routed)
    slot_of = rig.cache.tables.slot_of[1].tolist()
    assert sorted(slot_of[5:]) == [0, 1, 2]
    assert routed.routes.tolist() == [[slot_of[7], slot_of[5]], [slot_of[5], slot_of[6]], [-1, -1]]


@pytest.mark.parametrize("cap", [0, 1, 8])
def test_the_fetch_cap_is_respected_and_the_cpu_runs_the_other_misses(machine, cap):
    rig = Rig(*machine, SplitRule(max_fetches=cap))
    routed = rig.routed(ALL_EIGHT)
    expected = rig.expected(0, routed)
    assert_close(rig.run(0, routed), expected, 5e-3)
    assert (routed.routes >= 0).sum() == (rig.cache.tables.owners >= 0).sum() == cap
    assert rig.counters[0].tolist()[:3] == [8, 8, cap]
    assert rig.host.mailbox.control[POSTED] == (cap < 8)
    if cap < 8:
        assert torch.equal(rig.host.mailbox.routes[:4] >= 0, routed.routes.cpu() < 0)


def test_the_cpu_starts_first_and_is_joined_last_unless_overlap_is_off(machine):
    kernels, device = machine
    outputs, orders = [], []
    for overlap in (True, False):
        spy = Spy(kernels)
        rig = Rig(spy, device, SplitRule(max_fetches=1), overlap=overlap)
        spy.calls.clear()
        outputs.append(rig.run(0, rig.routed(ALL_EIGHT)))
        orders.append(spy.calls)
    assert orders[0] == ["assign", "post", "fetch", "experts", "experts", "combine"]
    assert orders[1] == ["assign", "post", "await_answer", "fetch", "experts", "experts", "combine"]
    assert torch.equal(*outputs)


def predicting(rig, ids, is_blind=False):
    return NextRouter(lambda: rig.routed(ids).routes, is_blind)


def test_copies_and_the_clocks_stop_go_on_the_link_stream_and_the_next_layer_waits_for_its_prefetch(monkeypatch):
    kernels, device = open_target("cpu", monkeypatch)
    rig, spy = Rig(kernels, device, SplitRule()), Spy(kernels)

    events = itertools.count(1)

    class Link:
        overlaps = True

        @contextmanager
        def branch(self):
            spy.calls.append("(")
            yield
            spy.calls.append(")")

        def record_event(self):
            spy.calls.append(event := f"e{next(events)}")
            return event

        def wait_for(self, event):
            spy.calls.extend([f"wait:{event}"] if event else [])

        def join(self):
            spy.calls.append("join")

    rig.kernels = rig.cache._kernels = spy
    idle = IdleLink(decode_bytes=LAYOUTS[1].record_bytes * 7 // 5, router_prefetch=True)
    clock = MissClock(spy, rig.counters, 1)
    rule = SplitRule(max_fetches=1)
    executor = HybridDecodeExecutor(spy, rig.cache, Link(), rule, rig.host, aside=Link(), idle=idle, clock=clock)
    experts = replace(rig.callback(0), next_router=predicting(rig, [[2, 3]]))
    executor.run(0, rig.routed([[0, 1]]), experts, torch.zeros(1, 128), 1.0)
    assert " ".join(spy.calls) == (
        "assign post ( fetch e1 ) ( assign ) experts join add_clock wait:e1 experts combine ( add_clock promote ) "
        "( fetch e2 )"
    )
    executor.run(1, rig.routed([[2, 3]]), rig.callback(1), torch.zeros(1, 128), 1.0)
    assert "( fetch e2 ) assign post ( fetch e3 ) wait:e2 experts" in " ".join(spy.calls)


def test_with_overlap_the_devices_work_does_not_wait_for_the_cpu(machine):
    """The CPU's threads start only once the device has run its experts, so any earlier wait would time out."""
    rig, workers = Rig(*machine, SplitRule(max_fetches=1), patience=60.0), []
    rig.run(0, rig.routed(ALL_EIGHT))  # compiles
    rig.host.stop()

    def run(routed, slots, out):
        rig.callback(0).run(routed, slots, out)
        rig.device.synchronize()
        assert rig.host.mailbox.control[POSTED] == 2
        assert not rig.host.mailbox.failed
        workers.append(start_worker(rig.host.mailbox, rig.bank.records, LAYOUTS, 2) if workers else None)

    routed = rig.routed(ALL_EIGHT)
    expected = rig.expected(0, routed)
    assert_close(rig.run(0, routed, DeviceExperts(run)), expected, 5e-3)
    workers[1].stop()


@pytest.mark.parametrize("cap", [0, 3])
def test_inactive_routes_are_minus_one_or_slot_zero_with_weight_zero(machine, cap):
    outputs = []
    for skips in (True, False):
        rig, seen = Rig(*machine, SplitRule(max_fetches=cap)), []

        def run(routed, slots, out, rig=rig, seen=seen):
            rig.callback(0).run(routed, slots, out)
            seen.append((routed.routes.clone(), routed.weights, out.clone()))

        routed = rig.routed(ALL_EIGHT)
        outputs.append(rig.run(0, routed, DeviceExperts(run, skips_inactive=skips)))
        (slots, weights, rows), inactive = seen[-1], routed.routes < 0
        assert inactive.sum() == 8 - cap
        assert torch.equal(slots[~inactive], routed.routes[~inactive])
        assert (slots[inactive] == (-1 if skips else 0)).all()
        if not skips:
            assert (weights[inactive] == 0).all()
            assert (rows[inactive] == 0).all(), "slot 0 must hold finite numbers even before it is filled"
    assert torch.equal(*outputs)


@pytest.mark.parametrize("layer", [0, 1])
def test_the_routing_weight_applies_to_the_input_or_the_output(machine, layer):
    rig = Rig(*machine, SplitRule(max_fetches=2))
    on_output = rig.routed(ALL_EIGHT)
    on_input = replace(on_output, routes=on_output.routes.clone(), weight_on_input=True)
    expected = rig.expected(layer, on_output), rig.expected(layer, on_input)
    assert not torch.allclose(*expected, rtol=0.1)
    assert_close(rig.run(layer, on_output), expected[0], 5e-3)
    assert_close(rig.run(layer, on_input), expected[1], 5e-3)


@pytest.mark.parametrize("layer", [0, 1])
def test_a_single_miss_is_split_between_gpu_and_cpu_and_is_a_hit_next_time(machine, layer):
    rig = Rig(*machine, SplitRule(link_cost=3, cpu_cost=2, shares=True), idle=IdleLink(decode_bytes=1 << 20))
    rig.arena.memory.fill_(0xFF)  # NaN in the slices that have not arrived
    for _ in range(2):
        routed = rig.routed([[5, -1]])
        expected = rig.expected(layer, routed)
        assert_close(rig.run(layer, routed), expected, 5e-3)
        assert rig.host.mailbox.control[POSTED] == 1
    assert rig.host.mailbox.control[SHARE : SHARE + 3].tolist() == [5, 1, 3]
    assert rig.counters[layer].tolist()[:2] == [2, 1]


def run_step(rig, inputs, predictions=(None, None, None), is_blind=False):
    """Runs all three layers and checks their outputs. Returns the number of misses in each."""
    expected = [rig.expected(layer, routed) for layer, routed in enumerate(inputs)]
    outputs, before = [torch.zeros(each.x.shape, device=rig.device.torch) for each in inputs], rig.counters.clone()
    for layer, (routed, ids) in enumerate(zip(inputs, predictions, strict=True)):
        router = ids and predicting(rig, ids, is_blind)
        rig.executor.run(layer, routed, replace(rig.callback(layer), next_router=router), outputs[layer], 1.0)
    rig.executor.end_step()
    for output, wanted in zip(outputs, expected, strict=True):
        assert_close(output.cpu(), wanted, 5e-3)
    return (rig.counters - before)[:, MISSING].tolist()


def test_promotion_fills_the_cache_when_the_link_is_too_slow_to_fetch(machine):
    rig = Rig(*machine, SplitRule(link_cost=100, cpu_cost=1), idle=IdleLink(decode_bytes=134 * 1024))
    misses = [run_step(rig, [rig.routed([[3, -1]]) for _ in LAYOUTS]) for _ in range(4)]
    assert misses == [[1, 1, 1], [0, 1, 1], [0, 0, 0], [0, 0, 0]]  # layer 0's expert takes three layers to copy
    assert not rig.counters[:, FETCHED].any()


@pytest.mark.parametrize("threads", [0, 2], ids=["offload", "hybrid"])
def test_router_prefetch_gives_hits_and_a_wrong_prediction_changes_no_output(machine, threads):
    idle = IdleLink(decode_bytes=LAYOUTS[1].record_bytes, promotes=False, router_prefetch=True)
    rig = Rig(*machine, SplitRule(max_fetches=0 if threads else 8), threads=threads, idle=idle)
    assert run_step(rig, [rig.routed([[0, 1]]) for _ in LAYOUTS], [[[1, 7]], [[0, 1]], None]) == [2, 1, 2]
    assert run_step(rig, [rig.routed([[4, 5]]) for _ in LAYOUTS], [[[7, 4]], None, None]) == [2, 2, 2]


def test_under_a_replayed_trace_even_a_right_prediction_copies_nothing(machine):
    idle = IdleLink(decode_bytes=LAYOUTS[1].record_bytes, promotes=False, router_prefetch=True)
    rig = Rig(*machine, SplitRule(), threads=0, idle=idle)
    assert run_step(rig, [rig.routed([[0, 1]]) for _ in LAYOUTS], [[[0, 1]], [[0, 1]], None], is_blind=True) == [2] * 3


@pytest.mark.parametrize(("size", "tokens", "prefetched"), [(24, 64, 3), (24, 63, 0), (23, 64, 0)])
def test_layer_prefetch_needs_a_long_step_and_a_large_cache(monkeypatch, size, tokens, prefetched):
    idle = IdleLink(bytes_per_prompt_token=3 * LAYOUTS[2].record_bytes // 64)
    rig = Rig(*open_target("cpu", monkeypatch), SplitRule(), size=size, threads=0, idle=idle)
    misses = run_step(rig, [rig.routed(tokens) for _ in LAYOUTS])
    assert misses == [8, 0 if prefetched else 8, 8 - prefetched]  # layer 1's records are small


def test_counters_do_not_change_the_output(machine):
    counted = Rig(*machine, SplitRule(max_fetches=1))
    with_statistics = counted.run(0, counted.routed(3))
    plain = Rig(*machine, SplitRule(max_fetches=1), counters=None)
    assert torch.equal(plain.run(0, plain.routed(3)), with_statistics)
    assert counted.counters.any()


@pytest.mark.parametrize("threads", [0, 2], ids=["offload", "hybrid"])
@pytest.mark.parametrize("size", [2, 3])
def test_a_batch_may_route_to_more_experts_than_the_cache_holds(machine, threads, size):
    rig = Rig(*machine, SplitRule(), size=size, threads=threads)
    for layer in (0, 1, 0):
        routed = rig.routed(ALL_EIGHT)
        expected = rig.expected(layer, routed)
        assert_close(rig.run(layer, routed), expected, 5e-3)


def test_the_executor_and_its_graph_survive_a_move_of_the_cache(machine):
    rig = Rig(*machine, SplitRule(max_fetches=8))
    routed, residual = rig.routed(ALL_EIGHT), torch.zeros(4, 128, device=rig.device.torch)
    ids, expected = routed.routes.clone(), rig.expected(0, routed)
    rig.run(0, routed)

    def step():
        rig.executor.run(0, routed, rig.callback(0), residual, 1.0)
        rig.executor.end_step()

    replay = rig.kernels.capture(step)
    rig.arena.memory.fill_(0xFF)
    rig.cache.move([*rig.arena.take(3, rig.bank.slot_bytes), *[None] * 5])
    for run in (step, replay):
        routed.routes.copy_(ids)
        residual.zero_()
        run()
        assert_close(residual.cpu(), expected, 5e-3)
        assert sorted(routed.routes.flatten().tolist()) == [-1] * 5 + [0, 1, 2]
    assert (rig.arena.memory[: 8 * rig.bank.slot_bytes] == 0xFF).all(), "the old slots are no longer the cache's"


def test_the_executor_and_cache_are_freed_without_the_cycle_collector(machine):
    Rig(*machine, SplitRule())  # whatever a first compile leaves behind is not ours
    gc.collect()
    gc.disable()
    try:
        rig = Rig(*machine, SplitRule(max_fetches=1))
        rig.run(0, rig.routed(ALL_EIGHT))
        cache, executor = rig.cache, weakref.ref(rig.executor)
        others = [weakref.ref(each) for each in (rig.cache, rig.bank, rig.host, rig.arena.memory)]
        del rig
        assert executor() is None, "the cache must not point back at the executor"
        del cache
        assert [each() for each in others] == [None] * 4
    finally:
        gc.enable()


@pytest.mark.parametrize("overlap", [True, False])
def test_a_dead_worker_is_an_error_not_a_hang(machine, overlap):
    rig = Rig(*machine, SplitRule(max_fetches=0), patience=0.2, overlap=overlap)
    rig.run(0, rig.routed(2))
    rig.host.check()
    rig.host.stop()
    for _ in range(1000):  # only the first waits
        rig.run(0, rig.routed(2))
    with pytest.raises(EngineError, match="stopped answering"):
        rig.host.check()


def test_a_stalled_worker_is_an_error_even_if_it_answers_later(machine):
    rig = Rig(*machine, SplitRule(max_fetches=0), patience=0.2)
    rig.host.stop()
    rig.run(0, rig.routed(2))
    late = start_worker(rig.host.mailbox, rig.bank.records, LAYOUTS, 1)
    while rig.host.mailbox.control[ANSWERED] != 1:
        os.sched_yield()
    late.stop()
    with pytest.raises(EngineError, match="stopped answering"):
        rig.host.check()


def test_a_slow_worker_is_waited_for_while_its_heartbeat_advances(machine):
    rig = Rig(*machine, SplitRule(max_fetches=0), patience=1.0, threads=1)
    rig.run(0, rig.routed(2))
    assert rig.host.mailbox.control[HEARTBEAT] > 0
    rig.host.stop()

    def answer_late():
        for _ in range(300):
            rig.host.mailbox.control[HEARTBEAT] += 1
            time.sleep(0.01)
        return start_worker(rig.host.mailbox, rig.bank.records, LAYOUTS, 1)

    routed = rig.routed(2)
    expected = rig.expected(0, routed)
    with ThreadPoolExecutor(1) as thread:
        late = thread.submit(answer_late)
        assert_close(rig.run(0, routed), expected, 5e-3)
    late.result().stop()
    rig.host.check()


def test_more_threads_than_cores_do_not_deadlock(machine):
    rig = Rig(*machine, SplitRule(max_fetches=0), threads=8 * os.cpu_count())
    for _ in range(50):
        routed = rig.routed(4)
        expected = rig.expected(0, routed)
        assert_close(rig.run(0, routed), expected, 5e-3)
    rig.host.check()
