"""The controller against a simulated machine, whose best fixed depth is found by trying them all."""

import random
from itertools import accumulate
from operator import mul

import pytest

from stoker import Sampling
from stoker.chat.tokenizer import Tokenizer
from stoker.engine.request import Request
from stoker.engine.speculation.controller import Controller
from stoker.engine.speculation.costs import StepCosts
from stoker.engine.step import Mode, ScheduledSequence, Step
from stoker.planning.speculation import Speculation

CODE, STORY, NEVER = (0.84, 0.845, 0.845), (0.59, 0.59, 0.6), (0, 0, 0)  # each depth's acceptance, given those before
HEAD_COST = 0.08


def speed_up(rates, row_cost, steps=2500, cold_steps=0, seed=0):
    """Step times vary by up to 30%, as misses make them do. A cold cache makes every row several times as slow."""
    rng, controller = random.Random(seed), Controller(Speculation(False, True, 3, {1: (2, 3, 4)}, False), StepCosts())
    request, tokens, seconds = Request([1], Sampling(), 99, Tokenizer(None, 9, set(), False)), 0, 0.0
    for step in range(steps):
        plan = controller.choose([request], [3], 8)
        sequence, depth = ScheduledSequence(0, 0, 0, 1, [1], 1), plan.drafts[0].depth if plan else 0
        accepted = next((at for at in range(depth) if rng.random() >= rates[at]), depth)
        if plan:
            sequence.query_len, sequence.drafts = plan.query_len, plan.drafts[0]
            controller.observe(request, sequence.drafts, depth, accepted)
        time = 1 + (row_cost + HEAD_COST) * depth
        misses = 3 * (1 + depth) * 0.5 ** (step / cold_steps) if cold_steps else 0
        controller.add_time(Step(Mode.DECODE, [sequence]), depth, 0.004 * (time + misses) * rng.uniform(0.7, 1.3))
        tokens, seconds = tokens + 1 + accepted, seconds + time
    return tokens / seconds


@pytest.mark.parametrize("row_cost", [0.1, 0.4, 0.9])
@pytest.mark.parametrize("rates", [CODE, STORY, NEVER], ids=["code", "story", "never"])
def test_it_comes_close_to_the_best_fixed_depth_and_is_never_much_slower_than_none(rates, row_cost):
    gains = [0, *accumulate(accumulate(rates, mul))]
    best = max((1 + gain) / (1 + (row_cost + HEAD_COST) * depth) for depth, gain in enumerate(gains))
    assert speed_up(rates, row_cost) > max(0.97, 0.94 * best)


@pytest.mark.parametrize("cold_steps", [2, 8])
def test_a_cold_cache_does_not_put_it_off_drafts_that_will_pay(cold_steps):
    best = (1 + sum(accumulate(CODE, mul))) / (1 + 3 * (0.35 + HEAD_COST))
    assert min(speed_up(CODE, 0.35, 400, cold_steps, seed) for seed in range(8)) > 0.88 * best
