"""The search against made-up costs, where the best answer is known."""

import math

import pytest

from stoker.formats import BF16, ExpertLayout
from stoker.kernels.tables import Shape, Tile
from stoker.tune import spaces
from stoker.tune.search import HillClimb, KernelSpace, search

OLMOE = Shape(ExpertLayout(2048, 1024, BF16, BF16, BF16), 64, 8)
DEFAULT = Tile(64, 64, 64), Tile(64, 128, 64, 8)
BEST = Tile(128, 128, 64, 8, 4, 8), Tile(256, 64, 128, 8, 2)


class Bowl:
    """An `Evaluator` whose costs rise with the distance from `best`."""

    def __init__(self, best=BEST, broken=lambda tile: False):
        self.best, self.broken, self.seen = best, broken, set()

    def cost(self, tile, best):
        axes = "tokens", "rows", "cols", "warps", "stages", "group"
        distance = sum(abs(math.log2(getattr(tile, axis) / getattr(best, axis))) for axis in axes)
        return math.inf if self.broken(tile) else 1 + 0.1 * distance + 0.1 * (tile.vendor != best.vendor)

    def screen(self, choices, deadline):
        self.seen.update(choices)
        return self.compare(choices)

    def compare(self, choices):
        return [sum(map(self.cost, choice, self.best)) for choice in choices]


def gemm(*seeds, vendor="nvidia"):
    return KernelSpace(
        [spaces.gemm_tiles(vendor, OLMOE, 4096, which, 227 << 10) for which in range(2)], [DEFAULT, *seeds]
    )


def test_hill_climbing_finds_the_brute_force_winner_with_a_quarter_of_the_trials():
    climbing, brute = Bowl(), Bowl()
    found = search(climbing, DEFAULT, [gemm()], math.inf)
    assert found == search(brute, DEFAULT, [gemm()], math.inf, HillClimb.untried)
    assert (found.choice, found.seconds) == (BEST, 2) and found.default_seconds > 2
    assert len(climbing.seen) < len(brute.seen) / 4


def test_seeding_with_a_nearby_winner_shortens_the_search():
    cold, seeded = Bowl(), Bowl()
    assert search(cold, DEFAULT, [gemm()], math.inf) == search(seeded, DEFAULT, [gemm(BEST)], math.inf)
    assert len(seeded.seen) < len(cold.seen)


def test_two_axes_move_together_if_neither_can_move_alone():
    best = Tile(64, 128, 64, 8), DEFAULT[1]
    evaluator = Bowl(best, lambda tile: (tile.rows >= 128) != (tile.warps == 8))
    assert search(evaluator, DEFAULT, [gemm()], math.inf).choice == best


@pytest.mark.parametrize("vendor", ["amd", "intel"])
def test_the_search_enters_the_space_from_a_default_outside_it(vendor):
    keys = {"amd": (("kpack", 1), ("matrix_instr_nonkdim", 16), ("waves_per_eu", 1)), "intel": (("grf_mode", "256"),)}
    best = (Tile(64, 64, 32, 4, 2 if vendor == "amd" else 4, 1, keys[vendor]),) * 2
    assert search(Bowl(best), DEFAULT, [gemm(vendor=vendor)], math.inf).choice == best


def test_a_gain_within_the_noise_keeps_the_default():
    evaluator = Bowl()
    evaluator.cost = lambda tile, best: 1 if tile in DEFAULT else 0.999
    assert search(evaluator, DEFAULT, [gemm()], math.inf).choice == DEFAULT


def test_a_default_that_cannot_run_is_replaced():
    found = search(Bowl(broken=lambda tile: tile in DEFAULT), DEFAULT, [gemm()], math.inf)
    assert (found.choice, found.default_seconds) == (BEST, math.inf)
    assert search(Bowl(broken=lambda tile: True), DEFAULT, [gemm()], math.inf) is None


def test_a_hopeless_kernel_is_not_searched():
    evaluator, gemv = Bowl(DEFAULT), (Tile(1, 2, 2048), Tile(1, 8, 1024))
    slow = KernelSpace([spaces.gemv_tiles("nvidia", OLMOE, which) for which in range(2)], [gemv])
    assert search(evaluator, gemv, [slow, gemm()], math.inf).choice == DEFAULT
    assert {choice for choice in evaluator.seen if choice[0].tokens == 1} == {gemv}


def test_past_the_deadline_only_the_seeds_are_timed():
    evaluator = Bowl()
    assert search(evaluator, DEFAULT, [gemm(BEST)], 0).choice == BEST
    assert evaluator.seen == {DEFAULT, BEST}
