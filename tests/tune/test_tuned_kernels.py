"""The kernels with a tile table in use, and the search over Triton's kernels."""

import math

import pytest
import torch

from stoker import LLM
from stoker.formats import BF16, NVFP4, ExpertLayout
from stoker.hardware.device import Device
from stoker.kernels import kernels_for
from stoker.kernels.table_files import file_names, write_table
from stoker.kernels.table_lookup import find_table, own_folder
from stoker.kernels.tables import Blocking, Shape, Table, Tile
from stoker.tune.shapes import shapes_of
from stoker.tune.worker import TuneSetup, TuneWorker
from tests.kernels.test_matmul import check_experts
from tests.support.backends import TARGETS, open_target
from tests.support.oracles.transformers_oracle import random_prompts, scored

LAYOUT = ExpertLayout(96, 128, BF16, BF16, BF16)
GEMV, GEMM = (Tile(1, 32, 128, 2), Tile(1, 64, 64, 8)), (Tile(16, 64, 64, 4, 2, 4), Tile(32, 32, 64, 8, 4, 8))


def save(device, shape, entries):
    path = own_folder() / file_names(shape, kernels_for(Device(device), 1).target)[0]
    write_table(path, shape, Table(entries))
    return path


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("tokens", "tiles", "blocking"),
    [(2, GEMV, Blocking(1, 1, 1)), (4, GEMM, Blocking(3, 1 << 30, 2)), (190, GEMM, Blocking(192, 4096, 99))],
)
def test_tuned_experts_match_the_reference(monkeypatch, target, tokens, tiles, blocking):
    torch.manual_seed(0)
    kernels, device = open_target(target, monkeypatch)
    kernels.tables[LAYOUT] = Table({tokens: tiles if kernels.target.has_tiles else (blocking,)})
    check_experts(kernels, device.torch, LAYOUT, tokens, False, experts=2 + (tokens < 5))


def test_a_tile_and_its_vendor_keys_reach_the_launch(monkeypatch):
    gpu, launches = pytest.importorskip("stoker.kernels.gpu"), []

    def spy(*arguments, **options):
        launches.append((arguments[12:15], arguments[-1], options))

    monkeypatch.setattr(type(gpu.matmul.gemm), "__getitem__", lambda kernel, grid: spy)
    tiles = Tile(32, 64, 128, 16, 4, 8, (("grf_mode", "256"),)), Tile(16, 32, 64, 2, 2, 4, (("waves_per_eu", 2),))
    gpu.ahead._call_experts(Shape(LAYOUT, 4, 2), [tiles])
    assert launches == [
        ((64, 128, 32), 8, {"num_warps": 16, "num_stages": 4, "grf_mode": "256"}),
        ((32, 64, 16), 4, {"num_warps": 2, "num_stages": 2, "waves_per_eu": 2}),
    ]


def test_offload_matches_resident_bitwise_with_a_table(tiny_model, device):
    [shape] = shapes_of(str(tiny_model))
    save(device, shape, {1: GEMV, 3: GEMM} if device == "cuda" else {1: (Blocking(1, 1, 1),), 3: (Blocking(16),)})
    answers = []
    for options in ({"moe_backend": "resident"}, {"moe_backend": "offload", "moe_cache_size": 5}):
        with LLM(tiny_model, device=device, **options) as llm:
            assert llm._loop._engine.model_runner.ranks.kernels.tables
            answers.append(llm.generate(random_prompts(90, 20, 3), scored(20, temperature=1, seed=1)))
    assert answers[0] == answers[1]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the Triton kernels run on the GPU here")
def test_the_search_of_tiles_runs_in_the_interpreter(interpreted_worker):
    worker = TuneWorker(TuneSetup(Shape(ExpertLayout(32, 32, BF16, BF16, BF16), 2, 1), "cpu"))
    result = worker.search(4)  # at 4 tokens both the GEMV and the GEMM are searched
    assert result.error < 5e-3 and result.tried > 2 and not result.skipped
    assert len({tile.tokens == 1 for tile in result.choice}) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("fmt", [BF16, NVFP4], ids=["bf16", "nvfp4"])
@pytest.mark.parametrize("graphs", [True, False], ids=["graphs", "events"])
def test_the_search_runs_on_the_gpu(monkeypatch, fmt, graphs):
    monkeypatch.setattr(Device, "has_graphs", graphs)
    worker = TuneWorker(TuneSetup(Shape(ExpertLayout(1024, 512, fmt, fmt, fmt), 16, 4), "cuda"))
    try:
        for tokens in (1, 200):
            result = worker.search(tokens, neighbours=lambda climb: climb.nearby()[:1] if len(climb.times) == 1 else [])
            assert math.isfinite(result.default_us) and result.tuned_us > 0 and result.error < 1e-2
            assert result.tried > 1 and not any("does not run" in reason for reason in result.skipped)
    finally:
        worker.close()


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [Tile(256, 256, 256, 8, 5), Tile(16, 32, 64, vendor=(("grf_mode", "256"),))])
def test_a_table_that_this_gpu_cannot_run_is_skipped(caplog, tile):
    shape = Shape(ExpertLayout(2048, 1024, BF16, BF16, BF16), 8, 2)
    path = save("cuda", shape, {64: (tile, tile)})
    assert find_table(kernels_for(Device("cuda"), 1), shape) is None
    assert str(path) in caplog.text
