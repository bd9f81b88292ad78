"""The compiler's helper processes, compiling for a GPU that this machine does not have."""

import time

import pytest

from stoker.formats import BF16, ExpertLayout
from stoker.kernels.tables import Shape, Tile

pytestmark = pytest.mark.slow


def test_helpers_compile_and_say_why_a_tile_cannot_run(monkeypatch, tmp_path):
    target = pytest.importorskip("triton.backends.compiler").GPUTarget("hip", "gfx1201", 32)
    from stoker.tune.compiler import TileCompiler

    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiler = TileCompiler(target, Shape(ExpertLayout(256, 256, BF16, BF16, BF16), 4, 2), 8 << 10, 1)
    fits, large = Tile(16, 16, 32, 1, 2, 4, (("waves_per_eu", 2),)), Tile(64, 64, 128, 4, 2)
    foreign = Tile(16, 16, 32, vendor=(("grf_mode", "256"),))
    try:
        compiler.start([(0, fits), (1, large), (0, foreign)])
        with pytest.raises(TimeoutError):
            compiler.failure((0, fits), time.monotonic())
        [helper] = compiler._pool._processes.values()
        helper.kill()  # no tile is at fault, so none may be blamed
        assert compiler.failure((0, fits)) is None
        assert compiler.failure((1, large)) == "too much shared memory"
        assert "grf_mode" in compiler.failure((0, foreign))
    finally:
        compiler.close()
    assert sum('"waves_per_eu": 2' in path.read_text() for path in tmp_path.glob("*/gemm.json")) == 1
