"""The cache simulator, compared with the engine's cache, `functools.lru_cache` and an exhaustive search."""

import functools
import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from stoker.experts.bank import ExpertBank
from stoker.experts.cache import ExpertCache
from stoker.experts.executor import HybridDecodeExecutor
from stoker.experts.schedule import DeviceExperts
from stoker.experts.simulator import Simulator, belady, miss_rate
from stoker.experts.trace import Trace
from stoker.formats import BF16, ExpertLayout
from stoker.hardware.device import SideStream
from stoker.hardware.memory import host_bytes
from stoker.kernels.ops import Routed
from stoker.kernels.placement import COUNTERS, SplitRule
from tests.support.backends import open_target
from tests.support.traces import random_trace

LAYOUT = ExpertLayout(2, 2, BF16, BF16, BF16)


def steps_of(trace):
    return [np.flatnonzero(trace.step == step) for step in np.unique(trace.step)]


def engine_misses(trace, slots, policy, monkeypatch):
    """Runs the trace through the `offload` executor. Returns a mask of the routes that missed, and its counters."""
    (kernels, device), layers = open_target("cpu", monkeypatch), trace.experts.shape[1]
    memory = host_bytes(layers * trace.num_experts * LAYOUT.record_bytes, device)
    bank = ExpertBank([LAYOUT] * layers, trace.num_experts, memory)
    cache = ExpertCache(kernels, bank, torch.empty(bank.slot_bytes, dtype=torch.uint8), [0] * slots, policy)
    counters, placements, assign = torch.zeros(layers, COUNTERS, dtype=torch.int64), [], cache.assign
    cache.assign = lambda demand: placements.append(assign(demand)) or placements[-1]
    executor = HybridDecodeExecutor(kernels, cache, SideStream(device), SplitRule(), counters=counters)
    missed, nothing = np.zeros(trace.experts.shape, bool), DeviceExperts(lambda *_: None)
    for tokens, layer in itertools.product(steps_of(trace), range(layers)):
        routes, x = torch.from_numpy(trace.experts[tokens, layer]).int(), torch.zeros(len(tokens), 2)
        executor.run(layer, Routed(x.bfloat16(), routes, torch.ones(routes.shape), False), nothing, x, 1.0)
        while placements:
            missed[tokens, layer] |= placements.pop().fetched.numpy() >= 0
    return missed, counters.sum(0).tolist()


@pytest.mark.parametrize("policy", ["frequency", "lru"])
@pytest.mark.parametrize("batches", [[1], [1, 2, 5, 300]])
@pytest.mark.parametrize("slots", [1, 3, 4, 13, 24, 41, 80])
def test_the_simulator_misses_on_the_same_routes_as_the_engine(monkeypatch, policy, batches, slots):
    trace = random_trace(120, layers=3, experts=24, top_k=4, batches=batches)
    expected, (active, missing, *_) = engine_misses(trace, slots, policy, monkeypatch)
    simulator, cut = Simulator(3, 24, slots, policy), steps_of(trace)[50][0]
    missed = np.concatenate([simulator.run(trace[:cut]), simulator.run(trace[:0]), simulator.run(trace[cut:])])
    assert np.array_equal(missed, expected)
    assert miss_rate(trace, missed) == missing / active


def test_lru_misses_match_functools_lru_cache():
    trace, oracle = random_trace(500, layers=4, experts=16, top_k=1), functools.lru_cache(20)(lambda *_: object())
    counts = []
    for (_, layer, _), expert in np.ndenumerate(trace.experts):
        oracle(layer, expert)
        counts.append(oracle.cache_info().misses)
    assert Simulator(4, 16, 20, "lru").run(trace).cumsum().tolist() == counts


def demands(trace, slots):
    """Yields, for each wave of each layer and step, its tokens and the (layer, expert) pairs that it needs at once."""
    for tokens, layer in itertools.product(steps_of(trace), range(trace.experts.shape[1])):
        ids = trace.experts[tokens, layer]
        width = slots if ids.size > slots else trace.num_experts
        for _, wave in itertools.groupby(np.unique(ids).tolist(), lambda expert: expert // width):  # noqa: B023
            yield tokens, frozenset((layer, expert) for expert in wave)


@pytest.mark.parametrize("batches", [[1], [1, 2, 7]])
@pytest.mark.parametrize("slots", [2, 3, 10, 25])
def test_belady_evicts_what_is_needed_last(monkeypatch, batches, slots):
    monkeypatch.setattr("stoker.experts.trace._PIECE_ROUTES", 50)
    trace = random_trace(60, layers=3, experts=12, top_k=3, batches=batches)
    calls, held, expected = list(demands(trace, slots)), set(), np.zeros(trace.experts.shape, bool)
    for now, (tokens, needed) in enumerate(calls):
        for layer, expert in needed - held:
            expected[tokens, layer] |= trace.experts[tokens, layer] == expert
        next_use = {each: time for time in range(len(calls) - 1, now, -1) for each in calls[time][1]}
        others = sorted((next_use.get(each, math.inf), each) for each in held - needed)
        held = needed | {each for _, each in others[: slots - len(needed)]}
    assert np.array_equal(belady(trace, slots), expected)


@pytest.mark.parametrize("seed", range(12))
def test_no_choice_of_victims_misses_less_than_belady(seed):
    trace, slots = random_trace(8, layers=2, experts=4, top_k=2, batches=[1, 1, 2], seed=seed), 2 + seed % 4
    calls = [needed for _, needed in demands(trace, slots)]

    @functools.cache
    def fewest(now, held):
        if now == len(calls):
            return 0
        needed, others = calls[now], held - calls[now]
        choices = itertools.combinations(others, min(len(others), slots - len(needed)))
        return len(needed - held) + min(fewest(now + 1, needed.union(kept)) for kept in choices)

    assert miss_rate(trace, belady(trace, slots)) == fewest(0, frozenset()) / sum(map(len, calls))


def test_miss_rate_counts_an_expert_once_per_step():
    experts = np.array([[[0, 1]], [[0, 1]], [[1, 2]], [[2, 3]]], np.int16)
    trace = Trace(experts, np.zeros(4, np.int32), np.array([5, 9, 9, 9]), 4)
    missed = Simulator(1, 4, 4, "lru").run(trace)
    assert [miss_rate(trace, missed, first) for first in (0, 1, 4)] == [4 / 6, 2 / 4, 0]


def test_a_cache_with_no_slots_misses_everything():
    trace = random_trace(5, layers=2, experts=4, top_k=2)
    assert Simulator(2, 4, 0, "frequency").run(trace).all()
    assert belady(trace, 0).all()


def test_routing_that_would_index_past_the_tables_is_refused():
    trace = random_trace(5, layers=2, experts=4, top_k=2)
    wrong = [replace(trace, experts=trace.experts + by) for by in (-4, 4)] + [replace(trace, step=trace.step[1:])]
    for each in [*wrong, random_trace(5, layers=3, experts=4, top_k=2)]:
        with pytest.raises(ValueError, match="trace"):
            Simulator(2, 4, 3, "lru").run(each)
