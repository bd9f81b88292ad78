"""The host's records of pages: the prefix cache, sliding windows, and blocks that are lent to the expert cache."""

import random

import pytest

from stoker.kernels.ops import PAGE_TOKENS
from stoker.state import lending
from stoker.state.layout import KvSpec, StateLayout
from stoker.state.lending import LendingPages
from stoker.state.pages import PageAllocator
from stoker.state.windows import WindowPages


def test_the_least_recently_used_prefix_is_evicted_first_and_from_its_end():
    pages = PageAllocator(range(4))
    for keys in ([b"a1", b"a2"], [b"b1", b"b2"]):
        held = pages.acquire((), 2)
        for page, key in zip(held, keys, strict=True):
            pages.publish(page, key)
        pages.release(held)
    pages.acquire((), 1)
    assert [len(pages.match(keys)) for keys in ([b"a1", b"a2"], [b"b1", b"b2"])] == [1, 2]


@pytest.mark.parametrize("window", [1, 32, 40, 128])
def test_window_pages_never_run_out_and_are_not_reused_while_a_step_reads_them(window):
    rng, rows, step_tokens = random.Random(window), 4, 200
    pages = WindowPages(range(StateLayout((KvSpec(1, 64, window),)).window_pages(rows, step_tokens)), window)
    lengths, table, holds = [0] * rows, {}, {}
    for _ in range(500):
        chunks, budget = [], step_tokens
        for row in rng.sample(range(rows), rng.randint(1, rows)):
            start, count = lengths[row] * (rng.random() > 0.05), min(budget, rng.choice([1, 2, 33, 97, 200]))
            if count:
                chunks.append((row, start, start + count))
                lengths[row], budget = start + count, budget - count
        for row, start, end in chunks:
            first, added = pages.extend(row, start, end) or (0, [])
            for index, page in enumerate(added, first):
                table[row, index], holds[page] = page, (row, index)
        for row, start, end in chunks:
            pages.slide(row, end, {})
            for index in {position // PAGE_TOKENS for position in range(max(0, start - window + 1), end)}:
                assert holds[table[row, index]] == (row, index)


@pytest.mark.parametrize("seed", range(20))
def test_the_expert_cache_loses_a_lent_block_before_the_step_that_writes_to_it(seed, monkeypatch):
    monkeypatch.setattr(lending, "IDLE_STEPS", 7)
    rng, ids = random.Random(seed), range(0, 3 * random.Random(seed).randint(1, 200), 3)
    pages, held, lent, written = LendingPages(ids, evicts_idle_prefixes=True), [], frozenset(), set()
    size = lending.block_pages(len(ids))
    for number in range(400):
        if rng.random() < 0.4 and (new := pages.acquire((), rng.randint(1, len(ids) // 3 + 1))):
            held.append(new)
            written |= set(new)
            if rng.random() < 0.5:
                pages.publish(new[0], bytes([number % 256, number // 256]))
        if held and rng.random() < 0.45:
            pages.release(held.pop(rng.randrange(len(held))))
        if rng.random() < 0.5:
            before, lent = lent, lent if (change := pages.before_step(is_decode=True)) is None else change
            assert not before & lent & {page // 3 // size for page in written}, "their experts have been overwritten"
            kept = {*pages._key_of, *(page for allocation in held for page in allocation)}
            assert lent <= set(lending.lendable_blocks(len(ids))) - {page // 3 // size for page in kept}
            written.clear()
        assert pages.available + sum(map(len, held)) == len(ids)
    for allocation in held:
        pages.release(allocation)
    for _ in range(9):
        lent = lent if (change := pages.before_step(is_decode=True)) is None else change
    assert lent == set(lending.lendable_blocks(len(ids)))
