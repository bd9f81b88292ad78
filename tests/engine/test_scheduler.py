"""The scheduler against a stand-in for the device, which records the token that each KV position holds."""

import hashlib
import random
from collections import Counter

import pytest

from stoker import Sampling
from stoker.chat.tokenizer import Tokenizer
from stoker.engine.group import Group, SharedPrompt
from stoker.engine.request import Request
from stoker.engine.scheduling.scheduler import Scheduler
from stoker.kernels.ops import PAGE_TOKENS
from stoker.state.pages import PageAllocator

TOKENIZER = Tokenizer(None, 50, {0}, False)


def request(prompt, max_tokens, max_len=256):
    return Request(list(prompt), Sampling(max_tokens=max_tokens), max_len, TOKENIZER)


def endless(prompt, max_len=256):
    return Request(list(prompt), Sampling(ignore_eos=True), max_len, TOKENIZER)


def next_token(history):
    return hash(tuple(history)) % 50


def expected_tokens(prompt, max_len):
    tokens = list(prompt)
    while len(tokens) < max_len and (len(tokens) == len(prompt) or tokens[-1] != 0):
        tokens.append(next_token(tokens))
    return tokens


class Driver:
    """Runs steps as the engine does, on a stand-in for the device."""

    def __init__(self, rows, pages=200, max_step_tokens=500, caches_prefixes=True):
        self.scheduler = Scheduler(PageAllocator(range(100, 100 + pages)), rows, max_step_tokens, caches_prefixes)
        self._tables, self._kv, self._last_tokens, self._pending = {}, {}, {}, {}

    def add(self, requests):
        for each in requests:
            self.scheduler.add(each)
        return requests

    def step(self):
        """Launches a step and commits the one before. Returns each request in it, with its sequence."""
        step = self.scheduler.next_step()
        batch = dict(zip(self.scheduler.requests_of(step), step.sequences, strict=True)) if step else {}
        for sequence in batch.values():
            self._forward(sequence)
        self.commit()
        if step:
            self._pending = {each: self._sample(sequence) for each, sequence in batch.items() if each.needs_token}
            self.scheduler.launched(step, dict.fromkeys(self._pending, ()))
        return batch

    def query_lens(self):
        return [(each, sequence.query_len) for each, sequence in self.step().items()]

    def run(self, steps):
        """Returns the requests of the last step."""
        return [list(self.step()) for _ in range(steps)][-1]

    def commit(self):
        sampled, self._pending = self._pending, {}
        self.scheduler.commit(sampled)
        for each, token in sampled.items():
            if not each.finished and each.add_token(token).finish_reason:
                self.scheduler.remove(each)

    def _address(self, row, position):
        return self._tables[row][position // PAGE_TOKENS], position % PAGE_TOKENS

    def _forward(self, sequence):
        row = sequence.row
        if sequence.new_pages:
            self._tables[row] = self._tables.get(row, [])[: sequence.new_pages.first] + sequence.new_pages.ids
        tokens = sequence.token_ids or [self._last_tokens[row]]
        for position, token in zip(range(sequence.start, sequence.end), tokens, strict=True):
            self._kv[self._address(row, position)] = token

    def _sample(self, sequence):
        history = [self._kv[self._address(sequence.row, position)] for position in range(sequence.end)]
        self._last_tokens[sequence.row] = next_token(history)
        return self._last_tokens[sequence.row]


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_requests_gets_its_own_answers_and_leaks_no_page(seed):
    rng = random.Random(seed)
    budget = rng.choice([3, 40, 500])
    driver = Driver(pages=rng.choice([8, 12, 60]), rows=rng.choice([1, 3, 8]), max_step_tokens=budget)
    scheduler = driver.scheduler
    stems = [rng.choices(range(1, 50), k=150) for _ in range(2)]
    prompts = [
        rng.choice(stems)[: rng.randrange(1, 150)] + rng.choices(range(50), k=rng.randrange(40)) for _ in range(30)
    ]
    requests = [request(prompt, rng.choice([1, 5, 100, None])) for prompt in prompts]
    arrivals, cancelled = list(requests), set()
    for _ in range(20000):
        if arrivals and rng.random() < 0.2:
            scheduler.add(arrivals.pop())
        if scheduler.running and rng.random() < 0.003:
            victim = rng.choice([*scheduler.running, *scheduler.waiting])
            scheduler.remove(victim)
            victim.abandon()
            cancelled.add(victim)
        if rng.random() < 0.3:  # the step has ended before the next is scheduled
            driver.commit()
        sizes = [size for _, size in driver.query_lens()]
        assert sum(sizes) <= budget
        assert sizes[: sizes.count(1)] == [1] * sizes.count(1)
        if all(each.finished for each in requests):
            break
    for prompt, each in zip(prompts, requests, strict=True):
        expected = expected_tokens(prompt, each.max_len)
        assert each.tokens == (expected[: len(each.tokens)] if each in cancelled else expected)
    assert scheduler.pages.available == scheduler.pages.total


def test_running_requests_keep_decoding_while_a_long_prompt_goes_in_chunks():
    driver, short, long = Driver(4, max_step_tokens=50), endless([1]), endless([2] * 120)
    driver.add([short])
    driver.step()
    driver.add([long])
    assert [driver.query_lens() for _ in range(4)] == [[(short, 1), (long, count)] for count in (49, 49, 22, 1)]


def test_a_short_prompt_overtakes_a_long_one_and_goes_on_decoding():
    driver = Driver(4, max_step_tokens=50)
    [long] = driver.add([endless([2] * 250)])
    driver.step()
    short, _ = driver.add([endless([1] * 20), endless([3] * 30)])
    assert [driver.query_lens() for _ in range(2)] == [[(short, 20), (long, 30)], [(short, 1), (long, 49)]]


@pytest.mark.parametrize(("others", "first_and_last"), [(0, (8192, 8192)), (1, (8191, 2048))])
def test_a_long_prompts_chunks_shrink_with_its_context_only_while_others_decode(others, first_and_last):
    driver = Driver(4, pages=4000, max_step_tokens=8192, caches_prefixes=False)
    driver.add([endless([1]) for _ in range(others)])
    driver.step()
    [long], sizes = driver.add([endless([2] * 110_000, max_len=120_000)]), []
    while long.num_computed < 100_000:
        sizes.append(driver.step()[long].query_len)
    assert (sizes[0], sizes[-1]) == pytest.approx(first_and_last, rel=0.02)


def test_prompts_that_arrive_together_share_their_prefix():
    driver = Driver(4)
    driver.add([endless([3] * 70) for _ in range(3)])
    assert [sequence.start for sequence in driver.step().values()] == [0, 64, 64]


def choices(count, prompt, max_tokens=100, **settings):
    """Returns the requests that the server makes for one prompt with `n=count`."""
    shared = SharedPrompt(prompt, Group(), set())
    return [Request(shared, Sampling(max_tokens=max_tokens, **settings), 256, TOKENIZER) for _ in range(count)]


def test_a_lone_group_uses_every_row_and_yields_one_to_a_short_request():
    driver = Driver(rows=8)
    many = driver.add(choices(16, [1, 2]))
    assert driver.run(3) == many[:8]
    [short] = driver.add(choices(1, [3], max_tokens=4))
    assert short in driver.run(1)
    driver.run(4)
    assert short.finished and driver.scheduler.preemptions == 1
    assert driver.run(1) == many[:8]


def test_groups_reach_equal_shares_and_then_preempt_no_more():
    driver = Driver(rows=8)
    for token in (1, 2, 3):
        driver.add(choices(16, [token]))
        batch = driver.run(6)
    assert sorted(Counter(each.group for each in batch).values()) == [2, 3, 3]
    preemptions = driver.scheduler.preemptions
    assert driver.run(50) == batch and driver.scheduler.preemptions == preemptions


def test_a_group_that_holds_every_page_gives_some_up():
    driver = Driver(rows=8, pages=4)
    many = driver.add(choices(16, [1]))
    assert driver.run(3) == many[:4]
    [short] = driver.add(choices(1, [3] * 40, max_tokens=4))
    assert short in driver.run(2)


def test_with_one_row_a_request_waits_for_one_choice_and_not_for_all():
    driver = Driver(rows=1)
    many = driver.add(choices(16, [1], max_tokens=5))
    driver.run(1)
    [short] = driver.add(choices(1, [3], max_tokens=4))
    driver.run(10)
    assert short.finished and [each.finished for each in many] == [True] + [False] * 15


def test_single_requests_never_preempt_each_other_for_a_row():
    driver = Driver(rows=2)
    singles = driver.add([choices(1, [token])[0] for token in (1, 2, 3)])
    assert driver.run(20) == singles[:2] and not driver.scheduler.preemptions


@pytest.mark.parametrize(("rows", "pages"), [(1, 200), (8, 2)], ids=["row", "pages"])
def test_a_paused_request_keeps_its_row_and_pages_only_until_another_needs_them(rows, pages):
    driver = Driver(rows, pages)
    [paused] = driver.add(choices(1, [1] * 40, max_tokens=20))
    driver.run(3)
    paused.group.is_paused = True
    assert not driver.run(3) and not driver.scheduler.busy and driver.scheduler.running == [paused]
    [other] = driver.add(choices(1, [2] * 40, max_tokens=4))
    assert driver.run(1) == [other]
    driver.run(10)
    assert other.finished and len(paused.tokens) == 43 and not driver.scheduler.busy
    paused.group.is_paused = False
    driver.run(20)
    assert paused.finished


@pytest.mark.parametrize("seed", range(10))
def test_any_mix_of_groups_and_pauses_gets_its_own_answers(seed):
    rng = random.Random(seed)
    driver = Driver(rng.choice([1, 3, 8]), rng.choice([8, 12, 60]))
    groups = [
        choices(rng.choice([1, 1, 2, 9]), rng.choices(range(50), k=rng.randrange(1, 100)), rng.choice([1, 5, 70]))
        for _ in range(12)
    ]
    arrivals, requests = list(groups), [each for group in groups for each in group]
    for _ in range(20000):
        if arrivals and rng.random() < 0.1:
            driver.add(arrivals.pop())
        rng.choice(groups)[0].group.is_paused = rng.random() < 0.3
        driver.run(1)
        if all(each.finished for each in requests):
            break
    for each in requests:
        expected = list(each.prompt)
        while len(expected) < each.max_len:
            expected.append(next_token(expected))
        assert each.tokens == expected
    assert driver.scheduler.pages.available == driver.scheduler.pages.total and not driver.scheduler.waiting


def test_choices_hash_their_prompt_once_and_copy_it_only_when_they_run(monkeypatch):
    hashed, blake2b = [], hashlib.blake2b
    monkeypatch.setattr(hashlib, "blake2b", lambda data, **keywords: hashed.append(data) or blake2b(data, **keywords))
    driver = Driver(rows=4)
    many = driver.add(choices(16, [1] * 3 * PAGE_TOKENS))
    driver.run(3)
    assert len(hashed) == 3
    assert [each.tokens is each.prompt for each in many] == [False] * 4 + [True] * 12
