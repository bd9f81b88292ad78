import pytest

from stoker.formats import BF16, NVFP4, ExpertLayout
from stoker.kernels.tables import Blocking, Shape
from stoker.tune import spaces
from stoker.tune.spaces import DOWN, GATE_UP

OLMOE = Shape(ExpertLayout(2048, 1024, BF16, BF16, BF16), 64, 8)
A = Shape(ExpertLayout(2048, 512, NVFP4, NVFP4, NVFP4), 256, 8)
PLENTY = 1 << 30
EACH_VENDOR = pytest.mark.parametrize("vendor", ["nvidia", "amd", "intel"])


def test_intel_has_360_candidates_of_up_to_16_warps():
    tiles = spaces.GEMM_SPACES["intel"].tiles()
    assert len(set(tiles)) == 360
    assert {tile.warps for tile in tiles} == {4, 8, 16}
    assert {tile.vendor for tile in tiles} == {(("grf_mode", "256"),)}


@pytest.mark.parametrize(
    ("vendor", "keys"),
    [("nvidia", set()), ("amd", {"waves_per_eu", "matrix_instr_nonkdim", "kpack"}), ("intel", {"grf_mode"})],
)
def test_a_vendor_gets_its_own_keys_only(vendor, keys):
    tiles = spaces.gemm_tiles(vendor, OLMOE, 64, DOWN, PLENTY) + spaces.gemv_tiles(vendor, OLMOE, DOWN)
    assert {key for tile in tiles for key, _ in tile.vendor} == keys


@EACH_VENDOR
@pytest.mark.parametrize(("tokens", "largest"), [(1, 16), (32, 16), (48, 32), (128, 64), (4096, 256)])
def test_token_tiles_follow_the_tokens_that_an_expert_gets(vendor, tokens, largest):
    sizes = {tile.tokens for tile in spaces.gemm_tiles(vendor, OLMOE, tokens, DOWN, PLENTY)}
    assert (min(sizes), max(sizes)) == (16, largest)


@EACH_VENDOR
def test_tiles_beyond_shared_memory_are_pruned(vendor):
    small, every = (set(spaces.gemm_tiles(vendor, OLMOE, 4096, GATE_UP, limit)) for limit in (48 << 10, PLENTY))
    assert small and small < every
    assert all(2 * tile.cols * (tile.tokens + 2 * tile.rows) <= 48 << 10 for tile in small)


def test_tiles_are_grouped_only_if_an_expert_has_several_token_tiles():
    assert {tile.group for tile in spaces.gemm_tiles("nvidia", OLMOE, 64, DOWN, PLENTY)} == {1}
    assert {tile.group for tile in spaces.gemm_tiles("nvidia", OLMOE, 4096, DOWN, PLENTY)} == {1, 8}


@EACH_VENDOR
@pytest.mark.parametrize("shape", [A, Shape(ExpertLayout(64, 32, NVFP4, NVFP4, NVFP4), 2, 1)], ids=["a", "tiny"])
@pytest.mark.parametrize("which", [GATE_UP, DOWN])
def test_quantised_tiles_hold_whole_chunks_and_avoid_the_miscompiled_gemv(vendor, shape, which):
    assert min(tile.cols for tile in spaces.gemv_tiles(vendor, shape, which)) >= 256
    assert min(tile.cols for tile in spaces.gemm_tiles(vendor, shape, 32, which, 64 << 10)) >= 32


def test_the_cpu_space_has_fewer_threads_and_no_equivalent_blocks():
    few, many = spaces.blockings(16, 8), spaces.blockings(512, 1)
    assert Blocking() in few and Blocking() in many
    assert ({each.tokens for each in few}, {each.threads for each in few}) == ({96}, {0, 2, 4, 6})
    assert ({each.tokens for each in many}, {each.threads for each in many}) == ({16, 32, 48, 96, 192}, {0})
