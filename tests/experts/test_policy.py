"""The cache's placement rules and policies, compared with plain Python and with `functools.lru_cache`."""

import functools
import math
import random

import pytest
import torch

from stoker.experts.bank import ExpertBank
from stoker.experts.cache import ExpertCache
from stoker.experts.policy import HALF_LIFE_TOKENS
from stoker.formats import BF16, ExpertLayout
from stoker.hardware.memory import host_bytes
from stoker.kernels.placement import COPY_UNIT, COUNTERS, FETCHED_SLICES, PAIRS, Demand, SplitRule
from tests.support.backends import open_target
from tests.support.oracles.reference_schedule import ReferenceCache

LAYOUT = ExpertLayout(16, 16, BF16, BF16, BF16)  # six COPY_UNITs


class Tables:
    """An `ExpertCache` of which only the tables are used. All its slots share one piece of memory."""

    def __init__(self, kernels, device, layers, experts, size, policy):
        bank = ExpertBank([LAYOUT] * layers, experts, host_bytes(layers * experts * LAYOUT.record_bytes, device))
        memory = torch.empty(LAYOUT.record_bytes, dtype=torch.uint8, device=device.torch)
        self.cache = ExpertCache(kernels, bank, memory, [0] * size, policy)
        self.counters = memory.new_zeros(layers, COUNTERS, dtype=torch.int64)

    def assign(self, layer, ids, rule=None, scored_tokens=None, slices=1, idle_bytes=0, is_prefetch=False):
        routes, all_ids = self.counters.new_tensor(ids, dtype=torch.int32), range(self.cache.bank.experts)
        rule = (rule or SplitRule()).tensor(routes.device)
        scoring = 0 if is_prefetch else scored_tokens or len(ids), self.counters[layer]
        return self.cache.assign(
            Demand(layer, routes, routes, all_ids, rule, slices, *scoring, idle_bytes, is_prefetch)
        )

    @property
    def misses(self):
        return int(self.counters[:, 1].sum())


def skewed_ids(rng, tokens, experts, top_k):
    return [sorted(range(experts), key=lambda e: rng.expovariate(1 / (1 + e)))[-top_k:] for _ in range(tokens)]


@pytest.mark.parametrize("name", ["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("policy", ["frequency", "lru"])
@pytest.mark.parametrize(("layers", "experts", "size"), [(3, 40, 5), (3, 40, 50), (12, 256, 2100)])
def test_assign_matches_the_reference_cache_on_every_target(name, monkeypatch, policy, layers, experts, size):
    rng, tables = random.Random(0), Tables(*open_target(name, monkeypatch), layers, experts, size, policy)
    reference = ReferenceCache(layers, size, policy)
    for call in range(8 if name == "interpreter" and size > 100 else 60):
        ids = skewed_ids(rng, rng.choice([1, 1, 2, 9, 300]), experts, 4) + [[-1] * 4] * rng.randrange(2)
        rule = rng.choice(
            [
                SplitRule(),
                SplitRule(max_fetches=1),
                SplitRule(3, 20, 7, 2, 9),
                SplitRule(99, 9, 7),
                SplitRule(99, 900, 7, 2),
            ]
        )
        scored_tokens, slices = rng.choice([None, 3]), rng.choice([1, 6])
        layer, record, idle = call % layers, LAYOUT.record_bytes, rng.choice([0, 1, 2, 9]) * COPY_UNIT
        if call % 4 == 3:
            predicted = skewed_ids(rng, 3, experts, 4)
            transfers = tables.assign(layer, predicted, idle_bytes=3 * record, is_prefetch=True).transfers.tolist()
            copies = reference.assign(layer, predicted, None, idle=3 * record, record=record, is_prefetch=True)[1]
            assert transfers[PAIRS:][: 2 * transfers[FETCHED_SLICES]] == [number for copy in copies for number in copy]
        placement = tables.assign(layer, ids, rule, scored_tokens, slices, idle)
        slots, copies, shared = reference.assign(layer, ids, rule, scored_tokens, slices, idle, record)

        fetched = dict(copies)
        hits = {expert: slot for expert, slot in slots.items() if expert not in fetched}
        on_host = {expert: expert for expert in range(experts) if expert not in slots or expert in shared}
        for found, expected in [(placement.hits, hits), (placement.fetched, fetched), (placement.host, on_host)]:
            assert found.tolist() == [[expected.get(expert, -1) for expert in row] for row in ids]
        transfers = placement.transfers.tolist()
        assert transfers[PAIRS:][: 2 * len(copies)] == [number for copy in copies for number in copy]
        assert transfers[FETCHED_SLICES] == sum(shared.get(expert, slices) for expert, _ in copies)
        for expert, count in shared.items():
            assert placement.device_share.tolist()[:3] == [slots[expert], 0, count]
            assert placement.host_share.tolist()[:3] == [expert, count, slices]
    reference.assert_matches(tables.cache.tables, tables.counters)


def test_lru_misses_match_functools_lru_cache(monkeypatch):
    rng, tables = random.Random(1), Tables(*open_target("cpu", monkeypatch), 4, 16, 20, "lru")
    oracle = functools.lru_cache(20)(lambda layer, expert: None)
    for call in range(2000):
        [[expert]] = ids = skewed_ids(rng, 1, 16, 1)
        tables.assign(call % 4, ids)
        oracle(call % 4, expert)
        assert tables.misses == oracle.cache_info().misses


def test_a_frequency_score_is_the_logarithm_of_the_decayed_count(monkeypatch):
    layers, rng = 24, random.Random(2)
    tables, counts = Tables(*open_target("cpu", monkeypatch), layers, 8, 30, "frequency"), [0.0] * 8
    for _ in range(100):
        ids = skewed_ids(rng, 2, 8, 3)
        for layer in range(layers):
            tables.assign(layer, ids)
        counts = [
            count * 0.5 ** (1 / HALF_LIFE_TOKENS) + sum(e in row for row in ids) for e, count in enumerate(counts)
        ]
    logs = (tables.cache.tables.scores[-1] - tables.cache.tables.clock) / (HALF_LIFE_TOKENS * layers)
    assert logs.tolist()[3:] == pytest.approx([math.log2(count) for count in counts[3:]], abs=0.03)


def test_frequency_keeps_hits_where_lru_misses_everything(monkeypatch):
    misses = {}
    for policy in ("lru", "frequency"):
        tables = Tables(*open_target("cpu", monkeypatch), 6, 16, 10, policy)
        for token in range(100):
            for layer in range(6):
                tables.assign(layer, [[0, 1 + token % 15]])
        misses[policy] = tables.misses
    assert misses["lru"] == 1200
    assert misses["frequency"] < 700


def test_a_long_prompt_leaves_the_hot_experts_cached(monkeypatch):
    rng, tables = random.Random(3), Tables(*open_target("cpu", monkeypatch), 6, 64, 96, "frequency")
    for _ in range(40):
        for layer in range(6):
            tables.assign(layer, [[0, 1]])
    for layer in range(6):
        tables.assign(layer, [rng.sample(range(64), 2) for _ in range(2000)], scored_tokens=24)
    assert (tables.cache.tables.slot_of[:, :2] >= 0).all()
